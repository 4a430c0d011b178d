"""Compares the winner that the default mode ends with and that of an exhaustive search, for a problem of each family.

Needs a GPU. The default mode has first met a smaller size, whose winner may mislead it.
"""

import argparse
import tempfile
from pathlib import Path

from search import report, retimed

# With the size that comes first, and the one that is judged.
PROBLEMS = {
    "gemm N=4608 K=3584 dtype=f16": ("M=500", "M=1800"),
    "conv.backward_weight Ci=40 with=schedule,grad_bias": ("N=60000", "N=220000"),
    "clifford.linear_backward p=3 F=192 tf32=true with=grad_x,grad_weight": ("B=800", "B=3000"),
    "gdn2.forward H=16 dtype=bf16 with=initial_state,final_state": ("B=1 T=8192", "B=8 T=2048"),
    "event.scatter n_conn=250 shared=true": ("n_pre=60000", "n_pre=250000"),
    "fuse fn=softmax inputs=x:bf16[B,1024]": ("B=4000", "B=16000"),
}


def compare(kiln: Path, earlier: str, problem: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report(kiln, "bench", earlier, database=f"{folder}/kiln.db")
        settled = report(kiln, "bench", problem, database=f"{folder}/kiln.db")["config"]
    best = report(kiln, "tune", problem, "--effort", "exhaustive")
    times = retimed(kiln, problem, [settled, best["config"]])
    least = times[best["config"]]
    print(f"| `{problem}` | {best['tried']} | {least:.1f} | {times[settled] / least - 1:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", type=Path, default=Path("build/kiln"))
    kiln = parser.parse_args().kiln

    print("| Problem | Configs | Best, µs | The default mode's loss |\n|---|---|---|---|")
    for problem, (earlier, judged) in PROBLEMS.items():
        compare(kiln, f"{problem} {earlier}", f"{problem} {judged}")


if __name__ == "__main__":
    main()
