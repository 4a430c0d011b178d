"""Runs every benchmark that has a peer, and writes results.json, headline.svg and a chart for each family.

Needs a GPU and PyTorch. ocnn and fla-core are timed if they are installed. A benchmark that fails spoils no other.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import charts
import results


def write(folder: Path, card: str, found: list[results.Result], failed: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"card": card, "failed": failed, "results": found}, indent=1))
    (folder / "headline.svg").write_text(charts.headline(card, found), encoding="utf-8")
    for family in {result["family"] for result in found}:
        own = [result for result in found if result["family"] == family]
        (folder / f"{family}.svg").write_text(charts.of_family(family, card, own), encoding="utf-8")


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--library", default="build/libkiln.so")
    parser.add_argument("--scans", help="an .npz of real scenes; without it they are made up")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")

    scans = ["--scans", options.scans] if options.scans else []
    fla = ["--fla"] if importlib.util.find_spec("fla") else []
    benchmarks = {"conv": scans, "clifford": ["--compile"], "gdn2": fla, "event": [], "fuse": scans}
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(scratch) / "results"
        for name, more in benchmarks.items():
            command = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), "--library", options.library, *more]
            if subprocess.run(command, env={**os.environ, results.VARIABLE: str(lines)}, check=False).returncode:
                failed.append(name)
            write(options.folder, torch.cuda.get_device_name(), results.read(lines), failed)
    if failed:
        raise SystemExit(f"these failed, so their figures are incomplete: {', '.join(failed)}")


if __name__ == "__main__":
    main()
