"""Times forward plus backward of a transformer's fused blocks beside torch.compile, and a sum of a whole array.

Needs a GPU and PyTorch. Kiln runs through its public functions, in the default mode once it has settled. Every
gradient is first compared with torch.compile's. L2 is cold for each step.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from command import Parser, start
from roofline import floor
from timing import cold_medians
from torch import Tensor
from torch.nn import functional

import kiln
from kiln import fuse

TOKENS, WIDTH, HIDDEN, VOCABULARY, SIDE = (4, 4096), 4096, 14336, 128256, 8192
Function = Callable[..., Tensor | tuple[Tensor, ...]]


class Block(NamedTuple):
    own: Function
    plain: Function
    shapes: list[tuple[int, ...]]


def expression(parameters: str, body: str) -> Function:
    names = parameters.split(", ")
    return lambda *x: fuse.apply(f"function({parameters}) return {body} end", **dict(zip(names, x, strict=True)))


def swiglu(x: Tensor, up: Tensor, down: Tensor) -> Tensor | tuple[Tensor, ...]:
    halves = f"local gate, up = split(acc, -1, {{{HIDDEN}, {HIDDEN}}})"
    hidden = fuse.gemm(x, up, epilogue=f"function(acc) {halves} return silu(gate) * up end")
    assert isinstance(hidden, Tensor)
    return fuse.gemm(hidden, down)


def plain_swiglu(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gate, value = functional.linear(x, up).chunk(2, -1)
    return functional.linear(functional.silu(gate) * value, down)


def blocks() -> dict[str, Block]:
    rows, vector = (*TOKENS, WIDTH), (WIDTH,)
    target = torch.randint(VOCABULARY, (*TOKENS, 1))
    loss = expression("x, target", "mean(cast(logsumexp(x, -1, true) - take_along_axis(x, target, -1), 'f32'))")
    return {
        "rms_norm": Block(
            expression("x, skip, w", "rms_norm(x + skip, w, 1e-6), x + skip"),
            lambda x, skip, w: (functional.rms_norm(x + skip, vector, w, 1e-6), x + skip),
            [rows, rows, vector],
        ),
        "layer_norm": Block(
            expression("x, w, bias", "layer_norm(x, w, bias, 1e-6)"),
            lambda x, w, bias: functional.layer_norm(x, vector, w, bias, 1e-6),
            [rows, vector, vector],
        ),
        "gated_norm": Block(
            expression("x, gate, w", "rms_norm(x, w, 1e-6) * silu(gate)"),
            lambda x, gate, w: functional.rms_norm(x, vector, w, 1e-6) * functional.silu(gate),
            [rows, rows, vector],
        ),
        "linear": Block(
            lambda x, w, bias: fuse.gemm(x, w, epilogue="function(acc, bias) return gelu(acc + bias) end", bias=bias),
            lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
            [rows, (HIDDEN, WIDTH), (HIDDEN,)],
        ),
        "swiglu": Block(swiglu, plain_swiglu, [rows, (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]),
        "cross_entropy": Block(
            lambda x: loss(x, target),
            lambda x: functional.cross_entropy(x.flatten(0, 1).float(), target.flatten()),
            [(*TOKENS, VOCABULARY)],
        ),
    }


def leaves_of(block: Block) -> list[Tensor]:
    scales = [shape[1] ** -0.5 if len(shape) == 2 else 1 for shape in block.shapes]
    return [
        (torch.randn(shape, dtype=torch.bfloat16) * scale).requires_grad_()
        for shape, scale in zip(block.shapes, scales, strict=True)
    ]


def speed_up(name: str, block: Block) -> float:
    leaves = leaves_of(block)
    results = block.plain(*leaves)
    given = [torch.randn_like(y) for y in ([results] if isinstance(results, Tensor) else results)]
    del results

    def step(function: Function) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*leaves), leaves, given)

    steps = {"Kiln": partial(step, block.own), "compiled": partial(step, torch.compile(block.plain))}
    steps["Kiln"]()
    kiln.wait()
    for got, wanted in zip(*[run() for run in steps.values()], strict=True):
        if not (got - wanted).float().norm() <= 2e-2 * wanted.float().norm():
            raise SystemExit(f"{name}: the gradients differ from torch.compile's")
    times = cold_medians(steps, flushes=3)
    ratio = times["compiled"] / times["Kiln"]
    print(f"{name}: {times['Kiln']:.0f} us, torch.compile {times['compiled']:.0f} us, {ratio:.2f}x", flush=True)
    return ratio


def whole_sum() -> None:
    """After the usual flush, reading the array also makes L2 write its dirty lines back. Both times are given."""
    x = torch.randn(SIDE, SIDE, dtype=torch.bfloat16)
    own, least = partial(fuse.apply, "reduce_sum", x=x), floor(x.nbytes, 0, x.dtype)
    own()
    kiln.wait()
    for clean in False, True:
        times = cold_medians({"Kiln": own, "PyTorch": x.sum}, clean=clean)
        print(
            f"sum with a {'clean' if clean else 'dirty'} L2: {times['Kiln']:.1f} us, "
            f"{least / times['Kiln']:.0%} of a copy's rate, PyTorch {times['PyTorch']:.1f} us"
        )


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases([*blocks(), "sum"])
    cases = parser.parse_args().cases
    torch.set_default_device("cuda")
    start()
    if ratios := [speed_up(name, block) for name, block in blocks().items() if name in cases]:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    if "sum" in cases:
        whole_sum()


if __name__ == "__main__":
    main()
