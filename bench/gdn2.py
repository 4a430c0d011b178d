"""Times Gated DeltaNet-2 forward, forward plus backward and decoding, and with --fla flash-linear-attention too.

Needs a GPU and PyTorch. Two heads of every result are first compared with float64 from PyTorch. A case is BxTxH.
"""

import statistics

import torch
from command import Parser, start
from delta_rule import gdn2
from launches import Launch, relative_error
from results import record
from roofline import floor
from timing import Work, cold_medians

WIDTH = 128

# On an H100 80GB HBM3: microseconds forward and forward plus backward, and MiB of scratch.
FLA = {"1x8192x16": (735, 3552, 832), "8x2048x16": (1173, 6276, 1664)}

Tensors = dict[str, torch.Tensor]


def make_inputs(rows: int, tokens: int, heads: int) -> Tensors:
    def noise() -> torch.Tensor:
        return torch.randn(rows, tokens, heads, WIDTH, device="cuda")

    halves = {name: torch.nn.functional.normalize(noise(), dim=-1) for name in ("query", "key")}
    halves |= {"value": noise(), "erase": noise().sigmoid(), "write": noise().sigmoid()}
    return {name: x.bfloat16() for name, x in halves.items()} | {
        "log_decay": -noise().sigmoid() * torch.logspace(-3, 0, WIDTH, device="cuda"),
        "initial_state": torch.randn(rows, heads, WIDTH, WIDTH, device="cuda"),
    }


def last_heads(tensors: Tensors) -> Tensors:
    return {name: (x[-1] if "state" in name else x[-1].transpose(0, 1))[-2:].double() for name, x in tensors.items()}


def checked(found: Tensors, exact: Tensors, allowed: float) -> float:
    errors = {name: relative_error(got, exact[name].detach()) for name, got in last_heads(found).items()}
    if not all(error <= allowed for error in errors.values()):
        raise SystemExit(f"wrong: relative errors of {errors}")
    return max(errors.values())


class Training:
    def __init__(self, name: str) -> None:
        self.inputs = make_inputs(*map(int, name.split("x")))
        like = {"output": self.inputs["value"], "final_state": self.inputs["initial_state"]}
        self.results = {name: torch.full_like(x, torch.nan) for name, x in like.items()}
        self.given = {f"grad_{name}": torch.randn_like(x) for name, x in like.items()}
        self.grads = {f"grad_{name}": torch.full_like(x, torch.nan) for name, x in self.inputs.items()}
        self.forward = Launch("gdn2.forward", **self.inputs, **self.results)
        self.backward = Launch("gdn2.backward", **self.inputs, **self.given, **self.grads)

    def both(self) -> None:
        self.forward()
        self.backward()

    def errors(self) -> tuple[float, float]:
        self.both()
        inputs = {name: x.requires_grad_() for name, x in last_heads(self.inputs).items()}
        results = gdn2(inputs)
        grads = torch.autograd.grad(results, list(inputs.values()), list(last_heads(self.given).values()))
        exact = dict(zip(self.results | self.grads, results + grads, strict=True))
        return checked(self.results, exact, 6e-3), checked(self.grads, exact, 1e-2)

    def fla(self) -> dict[str, Work]:
        from fla.ops.gdn2 import chunk_gdn2

        def run(x: Tensors) -> tuple[torch.Tensor, ...]:
            six = (x[name] for name in ("query", "key", "value", "log_decay", "erase", "write"))
            return tuple(chunk_gdn2(*six, initial_state=x["initial_state"], output_final_state=True))

        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}

        def both() -> tuple[torch.Tensor, ...]:
            return tuple(torch.autograd.grad(run(leaves), list(leaves.values()), list(self.given.values())))

        checked(dict(zip(self.grads, both(), strict=True)), last_heads(self.grads), 2e-2)
        return {"fla_forward": lambda: run(self.inputs), "fla_both": both}


def train(name: str, with_fla: bool) -> list[tuple[float, float]]:
    """Prints a case's figures, and returns its speed-ups over FLA if they are known."""
    case = Training(name)
    errors = case.errors()
    times = cold_medians({"forward": case.forward, "both": case.both})
    if with_fla:
        times |= cold_medians(case.fla(), flushes=30)  # autograd takes milliseconds to launch it all
    print(f"{name}: {times['forward']:.0f} / {times['both']:.0f} us, errors {errors[0]:.4f} / {errors[1]:.4f}")
    print(f"  scratch {case.forward.workspace >> 20} / {case.backward.workspace >> 20} MiB")
    print(f"  {case.forward.config}\n  {case.backward.config}", flush=True)
    if name in FLA:
        print("  FLA as recorded {} / {} us in {} MiB".format(*FLA[name]))
    if with_fla:
        print(f"  FLA in this run {times['fla_forward']:.0f} / {times['fla_both']:.0f} us", flush=True)
    moved = 0
    for i, (way, plan) in enumerate({"forward": case.forward, "both": case.backward}.items()):
        moved += plan.tensor_bytes()
        others = {"FLA": times[f"fla_{way}"]} if with_fla else {}
        others |= {"FLA (recorded on an H100)": FLA[name][i]} if name in FLA else {}
        record("gdn2", f"{name} {way}", times[way], others, floor(moved))
    peer = (times["fla_forward"], times["fla_both"]) if with_fla else FLA.get(name)
    return [(peer[0] / times["forward"], peer[1] / times["both"])] if peer else []


def decode(rows: int, heads: int) -> None:
    inputs = make_inputs(rows, 1, heads)
    output, final_state = gdn2(last_heads(inputs))
    slots, pool = torch.randperm(2 * rows, device="cuda")[:rows], inputs.pop("initial_state").repeat(2, 1, 1, 1)
    pool[slots] = pool[:rows].clone()
    step = Launch("gdn2.step", **inputs, state=pool, slots=slots.int(), output=torch.empty_like(inputs["value"]))
    step()
    checked({"output": step.tensors["output"]}, {"output": output}, 6e-3)
    checked({"state": pool[slots]}, {"state": final_state}, 2e-5)
    times = cold_medians({"step": step, "copy": lambda: pool[:rows].copy_(pool[rows:])})
    print(f"step {rows}x1x{heads}: {times['step']:.1f} us, a copy of its states {times['copy']:.1f}\n  {step.config}")
    record("gdn2", f"step {rows}x1x{heads}", times["step"], {}, times["copy"])


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(FLA))
    parser.add_argument("--fla", action="store_true", help="time fla-core too, which takes minutes to start")
    options = parser.parse_args()

    start()
    decode(128, 16)
    ratios = [ratio for name in options.cases for ratio in train(name, options.fla)]
    if ratios:
        forward, both = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"{forward:.2f} / {both:.2f} times FLA {'in this run' if options.fla else 'as recorded'}")


if __name__ == "__main__":
    main()
