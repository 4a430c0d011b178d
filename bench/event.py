"""Times event.scatter and event.gather with and without a layout, and event.prepare, beside cuSPARSE. Then ragged
rows against fixed ones, plasticity, and a network with no table.

Needs a GPU and PyTorch. A time is a step's share of a graph that goes through 32 inputs, on a table of random targets.
They are unsorted, except for a layout with a weight for each synapse. Every result is first compared with float64 from
PyTorch.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from command import Parser, start
from launches import Launch, new_output, relative_error
from results import record
from roofline import floor
from timing import cold_medians, replayed_medians

from kiln import event

STEPS = 32

Step = Callable[[torch.Tensor], object]


class Case(NamedTuple):
    op: str
    neurons: int
    connections: int
    rate: float  # 1 is graded spikes from every neuron
    best: tuple[float, float]  # of the peers on an H100 80GB HBM3, in microseconds: shared and per-synapse weights


CASES = {
    "small": Case("scatter", 4000, 80, 0.005, (2.8, 2.8)),
    "quiet": Case("scatter", 100_000, 1000, 0.01, (20.2, 22.0)),
    "busy": Case("scatter", 100_000, 1000, 0.1, (140.3, 148.2)),
    "million": Case("scatter", 1_000_000, 100, 0.01, (19.5, 26.8)),
    "dense": Case("scatter", 20_000, 2000, 0.05, (44.4, 45.6)),
    "graded": Case("scatter", 100_000, 1000, 1, (717.4, 717.2)),
    "gather": Case("gather", 100_000, 1000, 1, (661.4, 721.7)),
}


def run_steps(step: Step, inputs: torch.Tensor) -> None:
    for x in inputs:
        step(x)


def on_spikes(plan: Launch) -> Step:
    return lambda x: plan(spikes=x)


class Network:
    def __init__(self, case: Case) -> None:
        self.case, n = case, case.neurons
        self.indices = torch.randint(n, (n, case.connections), dtype=torch.int32)
        self.inputs = torch.rand(STEPS, n) < case.rate if case.rate < 1 else torch.rand(STEPS, n)
        self.output = torch.empty(n)

    def prepare(self) -> torch.Tensor:
        problem = f"event.prepare n_post={self.case.neurons}"
        layout = new_output(problem, "layout", indices=self.indices)
        time = cold_medians({"prepare": Launch(problem, indices=self.indices, layout=layout)}, 1)["prepare"]
        print(f"  prepare: {time:.0f} us, for {layout.nbytes / self.indices.nbytes:.0%} of the table's bytes")
        return layout

    def exact(self, weight: torch.Tensor) -> torch.Tensor:
        x = self.inputs[-1].double()
        if self.case.op == "gather":
            return (weight * x[self.indices]).sum(1)
        amounts = (x[:, None] * weight).expand(self.indices.shape)
        return torch.zeros_like(x).index_add_(0, self.indices.flatten(), amounts.flatten())

    def least_bytes(self, weight: torch.Tensor) -> float:
        """Of a step that reads the plain table. A layout has fewer."""
        return self.case.rate * (self.indices.nbytes + weight.nbytes) + self.inputs[0].nbytes + self.output.nbytes

    def sorted_rows(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """The same synapses in ascending rows, with their layout."""
        indices, order = self.indices.sort()
        layout = event.prepare(indices, self.case.neurons)
        return {"weight": weight.gather(1, order), "indices": indices, "layout": layout}

    def step(self, more: str = "", /, **tensors: torch.Tensor) -> tuple[Step, Launch]:
        source, result = ("post", "pre") if self.case.op == "gather" else ("spikes", "post")
        settings = f"rate={self.case.rate} binary={self.case.rate < 1}" if self.case.op == "scatter" else ""
        tensors = {source: self.inputs[0], "indices": self.indices, result: self.output} | tensors
        plan = Launch(f"event.{'csr_' * ('offsets' in tensors)}{self.case.op} {settings} {more}", **tensors)
        return lambda x: plan(**{source: x}), plan

    def cusparse(self, weight: torch.Tensor) -> Step:
        """Its product by rows, which for a scatter takes the table transposed beforehand."""
        n, targets = self.case.neurons, self.indices.flatten()
        sources = torch.arange(n, dtype=torch.int32).repeat_interleave(self.case.connections)
        rows, columns = (sources, targets) if self.case.op == "gather" else (targets, sources)
        values = weight.expand(self.indices.shape).flatten()
        wide = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, (n, n)).coalesce().to_sparse_csr()
        matrix = torch.sparse_csr_tensor(wide.crow_indices().int(), wide.col_indices().int(), wide.values(), (n, n))
        return lambda x: torch.addmv(self.output, matrix, x, beta=0, out=self.output)

    def times(self, steps: dict[str, Step], exact: torch.Tensor) -> dict[str, float]:
        works = {
            name: partial(run_steps, step, self.inputs.float() if name == "cuSPARSE" else self.inputs)
            for name, step in steps.items()
        }
        for name, work in works.items():
            self.output.fill_(torch.nan)
            work()
            if not (error := relative_error(self.output, exact)) <= 1e-5:
                raise SystemExit(f"{name} is wrong: a relative error of {error:.2g}")
        return {name: time / STEPS for name, time in replayed_medians(works).items()}


def measure(name: str) -> list[tuple[float, float]]:
    """Prints a case's figures, and returns its speed-ups with a layout and without."""
    print(f"{name}:")
    case, ratios = CASES[name], []
    network = Network(case)
    ways: dict[str, dict[str, torch.Tensor]] = {"plain": {}, "layout": {"layout": network.prepare()}}
    weights = {"shared": torch.rand(1), "per synapse": torch.rand(network.indices.shape)}
    for (kind, weight), best in zip(weights.items(), case.best, strict=True):
        planned = {how: network.step(weight=weight, **extra) for how, extra in ways.items()}
        if case.op == "scatter" and weight.dim() > 1:
            planned["layout"] = network.step("ascending=true", **network.sorted_rows(weight))
        steps = {how: step for how, (step, _) in planned.items()} | {"cuSPARSE": network.cusparse(weight)}
        times = network.times(steps, network.exact(weight))
        print(f"  {kind}: cuSPARSE {times['cuSPARSE']:.1f} us, the best peer as recorded {best}")
        for how, (_, plan) in planned.items():
            print(f"    {how}: {times[how]:.1f} us, {best / times[how]:.2f} times", end=", ")
            print(f"scratch {plan.workspace >> 20} MiB, {plan.config}", flush=True)
        time = times["layout"]
        peers = {"cuSPARSE": times["cuSPARSE"], "best peer (recorded on an H100)": best}
        record("event", f"{name}, {kind}", time, peers, floor(network.least_bytes(weight)))
        ratios.append((best / time, best / times["plain"]))
    return ratios


def power_law_offsets(rows: int, synapses: int) -> torch.Tensor:
    """Of Pareto lengths with the exponent 1.5, whose variance is unbounded, up to a hundred times the mean."""
    ends = ((1 - torch.rand(rows, dtype=torch.float64)) ** (-1 / 1.5)).clamp(max=300).cumsum(0)
    return torch.cat([ends.new_zeros(1), ends / ends[-1] * synapses]).int()


def measure_ragged(name: str) -> None:
    """A case's synapses in rows of other lengths. Times are scaled to the same number of active synapses."""
    case = CASES[name]
    network = Network(case)
    offsets, indices = power_law_offsets(case.neurons, network.indices.numel()), network.indices.flatten()
    lengths, x = offsets.diff(), network.inputs[-1].double()
    sources, active = torch.repeat_interleave(lengths), (network.inputs != 0).double().sum(0)
    share = float(active @ lengths.double() / active.sum()) / case.connections
    for kind, weight in {"shared": torch.rand(1), "per synapse": torch.rand(network.indices.shape)}.items():
        fixed = network.times({"fixed": network.step(weight=weight)[0]}, network.exact(weight))["fixed"]
        step, plan = network.step(weight=weight.flatten(), indices=indices, offsets=offsets)
        ends = (sources, indices) if case.op == "gather" else (indices, sources)
        exact = torch.zeros_like(x).index_add_(0, ends[0], weight.flatten() * x[ends[1]])
        ragged = network.times({"ragged": step}, exact)["ragged"]
        print(f"ragged {name}, {kind}: {ragged:.1f} us, {ragged / share / fixed:.2f} times fixed rows', {plan.config}")


def measure_plasticity(name: str = "quiet") -> None:
    case = CASES[name]
    network = Network(case)
    indices, counts = network.indices, network.inputs.sum(0)
    tensors = {"trace": torch.rand(case.neurons), "weight": torch.empty(indices.shape), "indices": indices}
    for side, more in {"pre": {}, "post": event.transpose(indices, case.neurons)._asdict()}.items():
        trace, weight = tensors["trace"].double(), tensors["weight"].zero_()
        plan = Launch(f"event.stdp_{side} rate={case.rate}", spikes=network.inputs[0], **tensors, **more)
        work = partial(run_steps, on_spikes(plan), network.inputs)
        work()
        exact = counts[:, None] * trace[indices] if side == "pre" else trace[:, None] * counts[indices]
        if not (error := relative_error(weight, exact)) <= 1e-5:
            raise SystemExit(f"event.stdp_{side} is wrong: a relative error of {error:.2g}")
        print(f"stdp_{side}: {replayed_medians({side: work})[side] / STEPS:.1f} us, {plan.config}")


def measure_without_table(neurons: int = 1_000_000, connections: int = 10_000, rate: float = 0.001) -> None:
    """The table would take 40 GB, so the result is checked by its sum. The peak includes tuning."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    inputs, post = torch.stack([torch.rand(neurons) < rate for _ in range(STEPS)]), torch.empty(neurons)
    problem = f"event.random_scatter n_conn={connections} rate={rate}"
    plan = Launch(problem, spikes=inputs[0], weight=torch.ones(1), post=post)
    time = replayed_medians({"drawn": partial(run_steps, on_spikes(plan), inputs)})["drawn"] / STEPS
    if post.double().sum() != inputs[-1].sum() * connections:
        raise SystemExit("event.random_scatter is wrong: its hits do not add up")
    free, total = torch.cuda.mem_get_info()
    print(f"no table: {time:.0f} us a step, scratch {plan.workspace >> 20} MiB, {plan.config}")
    print(f"  PyTorch's peak {torch.cuda.max_memory_allocated() >> 20} MiB, the card {total - free >> 20} MiB in use")


WHOLE_BRAIN: dict[str, Callable[[], None]] = {
    "no_table": measure_without_table,
    **{f"ragged_{name}": partial(measure_ragged, name) for name in ("quiet", "million", "gather")},
    "plasticity": measure_plasticity,
}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases(CASES | WHOLE_BRAIN)
    options = parser.parse_args()

    torch.set_default_device("cuda")
    start()
    for name in filter(options.cases.__contains__, WHOLE_BRAIN):
        WHOLE_BRAIN[name]()
    ratios = [ratio for name in options.cases if name in CASES for ratio in measure(name)]
    if not ratios:
        return
    for how, column in zip(("with", "without"), zip(*ratios, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{how} layouts: {mean:.2f} times the best peer as recorded, and at worst {min(column):.2f}")


if __name__ == "__main__":
    main()
