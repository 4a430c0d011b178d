"""Compares the quick and normal searches with an exhaustive one: what each finds, and how long it takes.

Needs a GPU. Each search starts with no database, so it pays for all its compiles. The winners are then timed
again, in turns, so that no search is judged by its own samples.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PROBLEMS = [
    "conv.forward N=250000 Ci=64 with=bias,schedule",
    "conv.forward N=125000 Ci=128 with=bias,schedule",
    "conv.forward N=10000 Ci=256 with=bias,schedule",
    "conv.forward N=60000 Ci=32 Co=64",
    "conv.backward_input M=30000 Ci=96 dtype=bf16 with=schedule",
    "conv.backward_weight N=125000 Ci=128 with=schedule",
]
EFFORTS = "quick", "normal", "exhaustive"
TURNS = 3


def report(kiln: Path, *words: str, database: str = "") -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([str(kiln), *words, "--json", "--db", database])))


def retimed(kiln: Path, problem: str, configs: Iterable[str]) -> dict[str, float]:
    """The microseconds of each config, timed in turns."""
    samples: dict[str, list[float]] = {config: [] for config in configs}
    for _ in range(TURNS if len(samples) > 1 else 1):
        for config, times in samples.items():
            times.append(report(kiln, "bench", problem, "--config", config, "--repeat", "100")["microseconds"])
    return {config: statistics.median(times) for config, times in samples.items()}


def compare(kiln: Path, problem: str) -> dict[str, Any]:
    searches = {}
    for effort in EFFORTS:
        start = time.monotonic()
        searches[effort] = report(kiln, "tune", problem, "--effort", effort)
        searches[effort]["seconds"] = time.monotonic() - start
    times = retimed(kiln, problem, (search["config"] for search in searches.values()))
    for search in searches.values():
        search["retimed"] = times[search["config"]]
    return searches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--kiln", type=Path, default=Path("build/kiln"))
    parser.add_argument("--save", type=Path, help="a file for every trial, as JSON lines")
    options = parser.parse_args()

    print("| Problem | Best, µs | " + " | ".join(f"`{effort}`: configs, time, loss" for effort in EFFORTS) + " |")
    print("|---" * (2 + len(EFFORTS)) + "|")
    for problem in options.problems:
        searches = compare(options.kiln, problem)
        best = min(search["retimed"] for search in searches.values())
        cells = (f"{s['tried']}, {s['seconds']:.1f} s, {s['retimed'] / best - 1:.1%}" for s in searches.values())
        print(f"| `{problem}` | {best:.1f} | " + " | ".join(cells) + " |", flush=True)
        if options.save:
            with options.save.open("a") as file:
                print(json.dumps(searches), file=file)


if __name__ == "__main__":
    main()
