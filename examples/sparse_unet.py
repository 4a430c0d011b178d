"""Trains a small sparse U-Net to tell the voxels of a ball from those of a slanted floor, by their shape alone."""

import argparse

import torch
from torch import Tensor, nn

from kiln.conv import SparseTensor, StridedConv3d, SubmanifoldConv3d, TransposedConv3d, Voxels


class Block(nn.Module):
    def __init__(self, conv: SubmanifoldConv3d | StridedConv3d | TransposedConv3d) -> None:
        super().__init__()
        self.conv, self.norm = conv, nn.BatchNorm1d(len(conv.weight))

    def forward(self, x: SparseTensor) -> SparseTensor:
        y: SparseTensor = self.conv(x)
        return y.with_features(self.norm(y.features).relu())


class UNet(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.encode = Block(SubmanifoldConv3d(1, width))
        self.coarse = nn.Sequential(
            Block(StridedConv3d(width, 2 * width)),
            Block(SubmanifoldConv3d(2 * width, 2 * width)),
            Block(TransposedConv3d(2 * width, width)),
        )
        self.decode = Block(SubmanifoldConv3d(2 * width, width))  # on the encoder's map
        self.classify = nn.Linear(width, classes)

    def forward(self, coords: Tensor) -> Tensor:
        x = self.encode(SparseTensor(torch.ones_like(coords[:, :1], dtype=torch.float32), Voxels(coords)))
        x = x.with_features(torch.cat([x.features, self.coarse(x).features], 1))
        logits: Tensor = self.classify(self.decode(x).features)
        return logits


def scene(points: int) -> tuple[Tensor, Tensor]:
    """Distinct voxels, and their classes."""
    radius = (points / 30) ** 0.5
    ball = radius * nn.functional.normalize(torch.randn(points, 3), dim=1) + torch.tensor([0, 0, 2 * radius + 2])
    floor = radius * (4 * torch.rand(points, 3) - 2)
    floor[:, 2] = floor[:, :2] @ (0.2 * torch.rand(2))
    parts = [part.floor().int().unique(dim=0) for part in (ball, floor)]
    return torch.cat(parts), torch.cat([torch.full((len(part),), label) for label, part in enumerate(parts)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device(options.device)
    net = UNet(width=16, classes=2)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for step in range(options.steps):
        coords, labels = scene(options.points)
        with torch.autocast("cuda", torch.bfloat16, enabled=coords.is_cuda):
            logits = net(coords)
            loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss:.4f}, {(logits.argmax(1) == labels).float().mean():.0%} of {len(labels)} right")


if __name__ == "__main__":
    main()
