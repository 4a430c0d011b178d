"""The Clifford ops in plain PyTorch: in float64 a check, and under torch.compile a peer."""

from collections import defaultdict
from itertools import combinations

import torch

Term = tuple[int, int, int]  # a sign, and the blades of x and y


class Algebra:
    def __init__(self, p: int, q: int, r: int) -> None:
        self.squares = [0] * r + [1] * p + [-1] * q
        self.grades = len(self.squares) + 1
        self.blades = [blade for grade in range(self.grades) for blade in combinations(range(self.grades - 1), grade)]
        planes: dict[tuple[tuple[int, int, int], int], list[Term]] = defaultdict(list)
        for i, left in enumerate(self.blades):
            for j, right in enumerate(self.blades):
                result = tuple(sorted({*left} ^ {*right}))
                sign = (-1) ** sum(a > b for a in left for b in right) * self.metric({*left} & {*right})
                if sign:
                    planes[(len(left), len(result), len(right)), self.blades.index(result)].append((sign, i, j))
        self.paths = sorted({path for path, _ in planes})
        self.planes = [(self.paths.index(path), k, terms) for (path, k), terms in planes.items()]
        self.by_grade = [[k for k, blade in enumerate(self.blades) if len(blade) == g] for g in range(self.grades)]
        self.metrics = [self.metric({*blade}) for blade in self.blades]

    def metric(self, vectors: set[int]) -> int:
        product = 1
        for vector in vectors:
            product *= self.squares[vector]
        return product

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        y = [blade @ weight[len(vectors)] for blade, vectors in zip(x.unbind(), self.blades, strict=True)]
        return torch.stack([y[0] + bias, *y[1:]])

    def product(self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        xs, ys = ((v * (0.5 + 0.5 * torch.erf(v[0] * 0.5**0.5))).unbind() for v in (x, y))
        weights = weight.unbind(0 if weight.dim() == 3 else 1)
        parts: list[list[torch.Tensor]] = [[] for _ in self.blades]
        for path, k, terms in self.planes:
            plane = total([sign * xs[i] * ys[j] for sign, i, j in terms])
            parts[k].append(plane @ weights[path] if weight.dim() == 3 else plane * weights[path])
        z = [total(part) for part in parts]
        for own in self.by_grade:
            if squares := [self.metrics[k] * z[k] * z[k] for k in own if self.metrics[k]]:
                scale = torch.rsqrt(total(squares).abs().mean(-1, keepdim=True) + 1e-6)
                for k in own:
                    z[k] = z[k] * scale
        return torch.stack(z)

    def distance_from_null(self, z: torch.Tensor) -> torch.Tensor:
        """For each row, the least share of its terms that a grade's square keeps after they have cancelled."""
        shares = [
            total([self.metrics[k] * z[k] ** 2 for k in own]).abs() / total([z[k] ** 2 for k in own])
            for own in self.by_grade
        ]
        return torch.stack(shares).amin((0, 2))

    def layer(
        self, x: torch.Tensor, linear_weight: torch.Tensor, linear_bias: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        return self.product(x, self.linear(x, linear_weight, linear_bias), weight)


def total(terms: list[torch.Tensor]) -> torch.Tensor:
    return sum(terms[1:], terms[0])
