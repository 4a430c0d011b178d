"""Times the host's side of a call from Python: kiln.run, and a PyTorch function with and without autograd.

Needs the installed package. With `--device cpu`, the times include the reference's loop, which is tiny here.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import kiln

ROUNDS, CALLS = 101, 100


def microseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    with torch.device(parser.parse_args().device):
        spikes, weight, post = torch.ones(8), torch.ones(1), torch.empty(8)
        indices, learnt = torch.zeros(8, 4, dtype=torch.int32), torch.ones(1, requires_grad=True)
    kiln.configure(mode="nearest", database="", validate=False)
    calls: dict[str, Callable[[], object]] = {
        "kiln.run": lambda: kiln.run("event.scatter", spikes=spikes, weight=weight, indices=indices, post=post),
        "kiln.event.scatter": lambda: kiln.event.scatter(spikes, weight, indices, 8),
        "  with autograd": lambda: kiln.event.scatter(spikes, learnt, indices, 8),
    }
    for name, work in calls.items():
        print(f"{name}: {microseconds(work):.1f} us")


if __name__ == "__main__":
    main()
