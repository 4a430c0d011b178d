"""A whole model from an empty database: its first step, those after it, and how near its kernels come to the best.

The model is a residual U-Net of 60 sparse convolutions, trained in f16 autocast on frames of varying size.
"""

import math
import random
import time
from functools import partial

import scenes
import torch
from command import Parser, start
from networks import CLASSES, INPUTS, WIDTHS, unet
from timing import busy_ms, gpu_events, seconds
from torch import Tensor, nn

import kiln
from kiln.conv import SparseTensor, Voxels

FEWEST_VOXELS, MOST_VOXELS = 60_000, 250_000
UNSHIPPED = [width * 5 // 4 for width in WIDTHS]  # whose products have no pretuned winners
WARMING = 60  # steps, which meet nearly every bucket


class Training:
    def __init__(self, widths: list[int], coords: Tensor) -> None:
        self.net = unet(widths, fused=False).cuda()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=1e-3, momentum=0.9, fused=True)
        self.coords, self.features = coords, torch.randn(len(coords), INPUTS, device="cuda")
        self.labels = torch.randint(CLASSES, (len(coords),), device="cuda")

    def step(self, voxels: int) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            y = self.net(SparseTensor(self.features[:voxels], Voxels(self.coords[:voxels])))
        nn.functional.cross_entropy(y.features.float(), self.labels[:voxels]).backward()
        self.optimizer.step()

    def times(self, frames: list[int]) -> list[float]:
        return [seconds(partial(self.step, voxels)) for voxels in frames]

    def kernel_time(self, voxels: int) -> float:
        """Milliseconds of a step in Kiln's kernels, whose names are plain. The least of five has no slice."""
        steps = (gpu_events(partial(self.step, voxels)) for _ in range(5))
        return min(busy_ms(event for event in events if event.name.isidentifier()) for events in steps)


def train(training: Training, frames: list[int], minutes: float) -> None:
    def report() -> None:
        passed = time.perf_counter() - began
        print(f"after {passed:.0f} s: {training.kernel_time(frames[0]):.2f} ms in Kiln's kernels", flush=True)

    began = time.perf_counter()
    print(f"first step: {training.times(frames[:1])[0]:.1f} s, {kiln.stats().compiled} sources")
    time_steps(training, frames[1:])
    report()
    while time.perf_counter() < began + 60 * minutes:
        training.step(random.choice(frames))
    report()


def tune_on_purpose(training: Training, frames: list[int]) -> None:
    """The first frame's winners then serve all, with no tuning beside the steps."""
    taken = seconds(lambda: kiln.tune(partial(training.step, frames[0]), progress=lambda _: None))
    print(f"kiln.tune(step): {taken:.0f} s, {kiln.stats()}")
    kiln.configure(mode="nearest")
    training.times(frames[:WARMING])
    time_steps(training, frames[1:])
    print(f"{training.kernel_time(frames[0]):.2f} ms in Kiln's kernels")


def time_steps(training: Training, frames: list[int]) -> None:
    times = training.times(frames)
    print(f"{len(times)} steps: {sum(times):.1f} s, the longest {max(times):.2f} s", flush=True)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_scans()
    parser.add_argument("--widths", type=int, nargs=9, default=UNSHIPPED)
    parser.add_argument("--steps", type=int, default=500, help="that are timed, after the first")
    parser.add_argument("--minutes", type=float, default=2, help="of training in all; 0 stops after those steps")
    parser.add_argument("--on-purpose", action="store_true", help="tune first, by kiln.tune(step), for comparison")
    options = parser.parse_args()

    start()
    random.seed(0)
    coords = torch.from_numpy(scenes.load("lidar_x2", options.scans)[:MOST_VOXELS]).cuda()
    training = Training(options.widths, coords)
    sizes = [
        round(FEWEST_VOXELS * math.pow(len(coords) / FEWEST_VOXELS, random.random())) for _ in range(options.steps)
    ]
    frames = [len(coords) // 2, *sizes]
    if options.on_purpose:
        tune_on_purpose(training, frames)
    else:
        train(training, frames, options.minutes)


if __name__ == "__main__":
    main()
