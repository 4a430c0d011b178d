"""How the benchmarks time GPU work."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch
from torch.autograd.profiler_util import FunctionEvent

Work = Callable[[], object]


def by_events(work: Work) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(1e3 * start.elapsed_time(stop))


def cold_medians(
    contenders: Mapping[str, Work], rounds: int = 5, samples: int = 10, flushes: int = 1, clean: bool = False
) -> dict[str, float]:
    """Microseconds by CUDA events, in interleaved rounds.

    Overwriting a large buffer before each sample empties L2, and lasts long enough to hide the
    host's time to launch: about a third of a millisecond for each of the `flushes`. It leaves L2 dirty,
    unless `clean` has the buffer read instead.
    """
    flush = torch.zeros(1 << 28, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            for _ in range(samples):
                for _ in range(flushes):
                    flush.sum() if clean else flush.zero_()
                times[name].append(by_events(work))
    return {name: statistics.median(taken) for name, taken in times.items()}


def replayed_medians(contenders: Mapping[str, Work], rounds: int = 15) -> dict[str, float]:
    """Microseconds for each as a captured graph, in interleaved rounds. An untimed replay first hides the launch."""
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, work in contenders.items():
        with torch.cuda.graph(graphs[name]):
            work()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, graph in graphs.items():
            graph.replay()
            times[name].append(by_events(graph.replay))
    return {name: statistics.median(taken) for name, taken in times.items()}


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def gpu_events(work: Work) -> list[FunctionEvent]:
    """The kernels and copies of one run, by the profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(work)
    return [event for event in profile.events() or () if event.device_type.name == "CUDA"]


def busy_ms(events: Iterable[FunctionEvent]) -> float:
    """The time in which any of them runs. A kernel may start before the one that it waits for has ended."""
    busy, reached = 0.0, -math.inf
    for begin, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        busy += max(end - max(begin, reached), 0)
        reached = max(end, reached)
    return busy / 1e3
