"""The figures of a run. The benchmarks add to them, and bench/all.py keeps them."""

import json
import os
from pathlib import Path
from typing import TypedDict

VARIABLE = "KILN_BENCH_RESULTS"


class Result(TypedDict):
    """Times in microseconds. The name of a peer that was not timed in this run says so."""

    family: str
    case: str
    kiln: float
    peers: dict[str, float]
    floor: float


def record(family: str, case: str, kiln: float, peers: dict[str, float], floor: float) -> None:
    """Appends a line to the file that $KILN_BENCH_RESULTS names, if it is set."""
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            print(json.dumps(Result(family=family, case=case, kiln=kiln, peers=peers, floor=floor)), file=file)


def read(path: Path) -> list[Result]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
