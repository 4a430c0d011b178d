"""Runs whole models, and prints the problems that they pose, for tunedb/pretuned/workload.txt.

Needs a GPU and PyTorch. With --tune they are also tuned into the user's database, several at a time.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import fuse_training
import graphs
import networks
import scenes
import torch
from command import Parser
from timing import Work
from torch import Tensor, nn

import kiln
from kiln import clifford, gdn2
from kiln.conv import SparseTensor, Voxels

HEAD = 128  # channels
SEQUENCES = (1, 2048), (1, 8192), (4, 4096)  # batch and tokens
DECODED = 1, 8, 32  # rows
SIGNATURES = (3, 0, 0), (3, 0, 1), (1, 3, 0)
NARROW = (100_000, 16), (50_000, 32), (20_000, 96)  # rows and features

Model = Callable[[Path | None], Iterator[Work]]  # gives its steps, on any real scans


def train(function: Callable[..., Any], *inputs: object) -> None:
    results = function(*inputs)
    results = [y for y in ([results] if isinstance(results, Tensor) else results) if y is not None]
    torch.autograd.backward(results, [torch.randn_like(y) for y in results])


def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def sweeps(name: str, scans: Path | None) -> Tensor:
    coords = torch.as_tensor(scenes.load(name, scans))
    return coords - coords.amin(0)


def unet(scans: Path | None) -> Iterator[Work]:
    """As it would be written for spconv, with PyTorch's norms, on one sweep and on two."""
    net = networks.unet(networks.WIDTHS, fused=False)
    half = copy.deepcopy(net).half().eval()

    def run(model: nn.Module, coords: Tensor) -> Tensor:
        with torch.autocast(coords.device.type, torch.float16):
            y: SparseTensor = model(SparseTensor(torch.randn(len(coords), networks.INPUTS), Voxels(coords)))
        return y.features

    for coords in sweeps("lidar", scans), sweeps("lidar_x2", scans):
        yield partial(train, run, net, coords)
        yield from (partial(torch.no_grad()(run), model, coords) for model in (net, half))


def fused(case: str, scans: Path | None) -> Iterator[Work]:
    """With the fused norms, and folded for inference."""
    make, loss = graphs.CASES[case]
    steps = graphs.Steps(make(), loss, sweeps("lidar", scans))
    yield from (partial(step, None) for step in (steps.train, steps.infer))


def delta_rule(chunked: Callable[..., Any], recurrent: Callable[..., Any], decays: tuple[int, ...]) -> Iterator[Work]:
    """As transformers calls it for 32 heads: to train, to prefill and to decode."""

    def operands(*tokens: int) -> list[Tensor]:
        g, beta = -torch.rand(*tokens, 32, *decays), torch.rand(*tokens, 32, dtype=torch.bfloat16)
        return [*(leaf(*tokens, 32, HEAD) for _ in range(3)), g.requires_grad_(), beta.requires_grad_()]

    def call(function: Callable[..., Any], *tensors: Tensor, **options: object) -> object:
        return function(*tensors[:3], g=tensors[3], beta=tensors[4], use_qk_l2norm_in_kernel=True, **options)

    serve = partial(torch.no_grad()(call), output_final_state=True)
    for tokens in SEQUENCES:
        yield partial(train, call, chunked, *operands(*tokens))
        yield partial(serve, chunked, *operands(*tokens))
    for rows in DECODED:
        yield partial(serve, recurrent, *operands(rows, 1), initial_state=torch.randn(rows, 32, HEAD, HEAD))


def narrow_clifford(scans: Path | None) -> Iterator[Work]:
    for signature, (rows, features), connected in product(SIGNATURES, NARROW, (False, True)):
        layer = clifford.Layer(features, features if connected else None, signature=signature)
        yield partial(train, layer, leaf(2 ** sum(signature), rows, features, dtype=torch.float32))


def transformer_blocks(scans: Path | None) -> Iterator[Work]:
    for block in fuse_training.blocks().values():
        yield partial(train, block.own, *fuse_training.leaves_of(block))


MODELS: dict[str, Model] = {
    "unet": unet,
    "fused_unet": partial(fused, "unet"),
    "detector": partial(fused, "backbone"),
    "qwen3.5": lambda _: delta_rule(gdn2.chunk_gated_delta_rule, gdn2.fused_recurrent_gated_delta_rule, ()),
    "kimi_linear": lambda _: delta_rule(gdn2.chunk_kda, gdn2.fused_recurrent_kda, (HEAD,)),
    "narrow_clifford": narrow_clifford,
    "transformer_blocks": transformer_blocks,
}


def problems(model: Model, scans: Path | None, tune: bool) -> dict[str, str]:
    """By their keys. An op with no knobs has nothing to tune."""
    kiln.configure()
    for step in model(scans):
        step()
    report = kiln.wait(progress=lambda _: not tune)
    return {row["key"]: row["problem"] for row in report["problems"] if row["config"]}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases(MODELS)
    parser.add_scans()
    parser.add_argument("--tune", action="store_true", help="at the normal effort; run it again to resume")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")
    known: dict[str, str] = {}
    for name in options.cases:
        found = problems(MODELS[name], options.scans, options.tune)
        print(f"\n# {name}", *sorted(found[key] for key in found if key not in known), sep="\n", flush=True)
        known |= found


if __name__ == "__main__":
    main()
