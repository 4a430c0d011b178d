"""A 3x3x3 submanifold convolution of random features: its map, its three passes and their exact results."""

import torch
from launches import Launch, new_output, relative_error
from scenes import Voxels

TAPS = 27
RESULTS = {"forward": "output", "backward_input": "grad_input", "backward_weight": "grad_weight"}
TOLERANCE = {torch.float16: 6e-4, torch.float32: 1e-3}


class Layer:
    def __init__(self, voxels: Voxels, channels: int, dtype: torch.dtype) -> None:
        coords = torch.from_numpy(voxels).contiguous().cuda()
        self.neighbor = torch.empty(len(coords), TAPS, dtype=torch.int32, device="cuda")
        self.mapping = Launch("conv.neighbors", coords=coords, neighbor=self.neighbor)
        self.mapping()
        self.schedule = new_output("conv.schedule", "schedule", neighbor=self.neighbor)
        self.scheduling = Launch("conv.schedule", neighbor=self.neighbor, schedule=self.schedule)
        self.scheduling()

        self.input = torch.randn(len(coords), channels, dtype=dtype, device="cuda")
        self.grad_output = torch.randn_like(self.input)
        self.weight = torch.randn(channels, TAPS, channels, dtype=dtype, device="cuda") / (TAPS * channels) ** 0.5
        self.bias = torch.randn(channels, dtype=dtype, device="cuda")

    def build(self) -> None:
        self.mapping()
        self.scheduling()

    def arguments(self, name: str, scheduled: bool = True) -> dict[str, torch.Tensor]:
        """The tensors of a pass, with a new result that is all NaN."""
        tensors = {
            "forward": {"input": self.input, "weight": self.weight, "bias": self.bias},
            "backward_input": {"grad_output": self.grad_output, "weight": self.weight},
            "backward_weight": {"grad_output": self.grad_output, "input": self.input},
        }[name]
        tensors[RESULTS[name]] = torch.full_like(self.weight if name == "backward_weight" else self.input, torch.nan)
        return {**tensors, "neighbor": self.neighbor, **({"schedule": self.schedule} if scheduled else {})}

    def least_work(self) -> tuple[int, int]:
        """The bytes and the FLOPs of any pass."""
        pairs, channels = int((self.neighbor >= 0).sum()), self.input.shape[1]
        return 2 * self.input.nbytes + self.weight.nbytes + self.neighbor.nbytes, 2 * pairs * channels**2

    def exact(self, name: str) -> torch.Tensor:
        result = torch.zeros_like(self.weight if name == "backward_weight" else self.input, dtype=torch.float64)
        for tap in range(TAPS):
            outputs = (self.neighbor[:, tap] >= 0).nonzero()[:, 0]
            inputs, weight = self.neighbor[outputs, tap].long(), self.weight[:, tap].double()
            if name == "forward":
                result.index_add_(0, outputs, self.input[inputs].double() @ weight.T)
            elif name == "backward_input":
                result.index_add_(0, inputs, self.grad_output[outputs].double() @ weight)
            else:
                result[:, tap] = self.grad_output[outputs].double().T @ self.input[inputs].double()
        return result.add_(self.bias) if name == "forward" else result


def check(plan: Launch, name: str, exact: torch.Tensor) -> float:
    """Launches a pass, and stops the benchmark unless it is right. Returns its error."""
    plan()
    got = plan.tensors[RESULTS[name]]
    error = relative_error(got, exact)
    if not error <= TOLERANCE[got.dtype]:
        raise SystemExit(f"conv.{name} with {plan.config}: relative error {error:.2g}")
    return error
