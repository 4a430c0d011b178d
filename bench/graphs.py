"""Whole networks with the fused norms, on one sweep, with their maps made afresh: eager, and as one CUDA graph.

Training is in f16 autocast with SGD. Inference is in f16, and folded. In a graph, each level has a tenth more rows than
the sweep needs.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import networks
import scenes
import torch
from command import Parser, start
from timing import replayed_medians, seconds
from torch import Tensor, nn

import kiln
from kiln.conv import SparseTensor, Voxels, fold

ROOM = 1.1


def segmentation_loss(y: SparseTensor) -> Tensor:
    """Made-up labels, which leave out the padding."""
    coords = y.voxels.coords.long()
    labels = torch.where(coords[:, 0] < 0, -1, coords[:, 3] % networks.CLASSES)
    scores = y.features.float().log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -(scores * (labels >= 0)).sum() / (labels >= 0).sum()


def detection_loss(y: SparseTensor) -> Tensor:
    return y.to_dense().square().mean(dtype=torch.float32)


Loss = Callable[[SparseTensor], Tensor]

CASES: dict[str, tuple[Callable[[], nn.Module], Loss]] = {
    "unet": (partial(networks.unet, networks.WIDTHS, fused=True), segmentation_loss),
    "backbone": (networks.backbone, detection_loss),
}


class Steps:
    def __init__(self, net: nn.Module, loss: Loss, coords: Tensor) -> None:
        self.net, self.loss, self.folded = net, loss, fold(copy.deepcopy(net).half())
        self.optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9, fused=True)
        self.coords, self.shape = coords, (coords[:, 1:].amax(0) + 1).tolist()
        self.features = torch.randn(len(coords), networks.INPUTS, device=coords.device).half()

    def frame(self, capacities: list[int] | None) -> SparseTensor:
        return SparseTensor(self.features, Voxels(self.coords, shape=self.shape, capacities=capacities))

    def train(self, capacities: list[int] | None) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self.coords.device.type, torch.float16):
            y = self.net(self.frame(capacities))
        self.loss(y).backward()
        self.optimizer.step()

    def infer(self, capacities: list[int] | None) -> SparseTensor:
        y: SparseTensor = self.folded(self.frame(capacities))
        return y

    def capacities(self) -> list[int]:
        rows: dict[int, int] = {}  # by depth
        hook = nn.modules.module.register_module_forward_hook(
            lambda _, __, y: rows.update({len(y.finer): len(y.voxels.coords)})
        )
        with hook:
            self.infer(None)
        return [round(ROOM * rows[depth]) for depth in range(1, len(rows))]

    def map_memory(self) -> float:
        """MiB that a frame holds after its inference."""
        before, frame = torch.cuda.memory_allocated(), self.frame(None)
        self.folded(frame)
        return (torch.cuda.memory_allocated() - before) / 2**20


def measure(case: str, coords: Tensor, tuning: float) -> None:
    make, loss = CASES[case]
    steps = Steps(make().cuda(), loss, coords)
    works = {"training": steps.train, "inference": steps.infer}
    for name, work in works.items():
        print(f"{case}: the first step of {name} takes {seconds(partial(work, None)):.1f} s", flush=True)
    began, capacities = time.perf_counter(), steps.capacities()
    for work in works.values():
        work(capacities)
    report = kiln.wait(effort="quick", seconds=tuning)
    print(f"{case}: the first padded steps and their tuning take {time.perf_counter() - began:.0f} s")
    print(f"{case}: capacities {capacities}, {len(report['problems'])} keys, maps of {steps.map_memory():.0f} MiB")
    kiln.configure(mode="nearest")  # so that no tuning goes on beside the timing
    for name, work in works.items():
        work(capacities)
        eager = 1e3 * statistics.median(seconds(partial(work, None)) for _ in range(30))
        graph = replayed_medians({name: partial(work, capacities)})[name] / 1e3
        print(f"  {name}: eager {eager:.2f} ms, graph {graph:.2f} ms", flush=True)
    kiln.synchronize()
    kiln.configure()


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases(CASES)
    parser.add_scans()
    parser.add_argument("--seconds", type=float, default=180, help="of tuning for each network, at most")
    options = parser.parse_args()

    start("with real scans" if options.scans else "with made-up scenes")
    coords = torch.from_numpy(scenes.load("lidar", options.scans)).cuda()
    for case in options.cases:
        measure(case, coords - coords.amin(0), options.seconds)


if __name__ == "__main__":
    main()
