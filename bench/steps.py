"""The U-Net on one sweep in eager PyTorch, maps included: the first step, then steps of training and of inference.

Training is in f16 autocast with SGD and a loss scale, and inference in f16. Kiln has its default mode and no database
but the pretuned one, and nothing waits for tuning. The layers are `kiln.conv`'s, those of a module with spconv's
interface, or `linear`: nn.Linear on 256 rows, which leaves only PyTorch's own work on the host.
"""

import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import networks
import scenes
import torch
from command import Parser, start
from timing import Work, busy_ms, gpu_events, seconds
from torch import Tensor, nn

import kiln
from kiln.conv import SparseTensor, StridedConv3d, SubmanifoldConv3d, TransposedConv3d, Voxels

Convolution = SubmanifoldConv3d | StridedConv3d | TransposedConv3d
Frame = Callable[[Tensor], Any]  # the network's input, from its features

LEVELS = len(networks.BLOCKS)


class Dense(nn.Module):
    def __init__(self, layer: Convolution, depth: int) -> None:
        super().__init__()
        self.linear = nn.Linear(layer.in_channels, layer.out_channels, bias=layer.bias is not None)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features(self.linear(x.features))


def by_spconv(spconv: ModuleType, layer: Convolution, depth: int) -> nn.Module:
    """The layers of a depth share their maps."""
    shape, bias = (layer.in_channels, layer.out_channels, layer.kernel_size), layer.bias is not None
    if isinstance(layer, SubmanifoldConv3d):
        theirs: nn.Module = spconv.SubMConv3d(*shape, bias=bias, indice_key=f"{layer.kernel_size} at {depth}")
    elif isinstance(layer, StridedConv3d):
        theirs = spconv.SparseConv3d(*shape, layer.stride, bias=bias, indice_key=f"into {depth}")
    else:
        theirs = spconv.SparseInverseConv3d(*shape, bias=bias, indice_key=f"into {depth}")
    return theirs


def swapped(net: nn.Module, swap: Callable[[Convolution, int], nn.Module]) -> nn.Module:
    for name, layer in list(net.named_modules()):
        if isinstance(layer, Convolution):
            net.set_submodule(name, swap(layer, name.count("detour")))
    return net


def model(layers: str, coords: Tensor) -> tuple[nn.Module, Frame]:
    net = networks.unet(networks.WIDTHS, fused=False)
    if layers == "kiln.conv":
        return net, lambda features: SparseTensor(features, Voxels(coords))
    if layers == "linear":
        return swapped(net, Dense), partial(SparseTensor, voxels=Voxels(coords))
    spconv = import_module(layers)
    spconv.SparseConvTensor.with_features = spconv.SparseConvTensor.replace_feature
    grid = ((coords[:, 1:].amax(0) // 2**LEVELS + 1) * 2**LEVELS).tolist()  # so that no stride drops a voxel
    return swapped(net, partial(by_spconv, spconv)), lambda features: spconv.SparseConvTensor(features, coords, grid, 1)


def measure(name: str, step: Work) -> None:
    first, usual = seconds(step), statistics.median(seconds(step) for _ in range(50))
    launches = gpu_events(step)
    busy = f"GPU busy for {busy_ms(launches):.1f} ms in {len(launches)} launches"
    print(f"{name}: first {first:.1f} s, then {1e3 * usual:.1f} ms, {busy}", flush=True)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("layers", choices=("kiln.conv", "kiln.spconv", "spconv.pytorch", "linear"))
    parser.add_scans()
    options = parser.parse_args()

    start(options.layers)
    kiln.configure(database="")
    coords = torch.from_numpy(scenes.load("lidar", options.scans)[: 256 if options.layers == "linear" else None]).cuda()
    net, frame = model(options.layers, coords - coords.amin(0))
    features = torch.randn(len(coords), networks.INPUTS, device=coords.device)
    labels = torch.randint(networks.CLASSES, (len(coords),), device=coords.device)
    optimizer = torch.optim.SGD(net.cuda().parameters(), lr=1e-3, momentum=0.9, fused=True)
    scaler = torch.GradScaler(init_scale=256)

    def train() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(net(frame(features)).features, labels)
        torch.autograd.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update()

    @torch.no_grad()
    def infer() -> Tensor:
        scores: Tensor = net(frame(features)).features
        return scores

    measure("training", train)
    net.eval().half()
    features = features.half()
    measure("inference", infer)
    print(f"the scores' mean size is {infer().float().abs().mean():.3f}, and {kiln.stats()}")


if __name__ == "__main__":
    main()
