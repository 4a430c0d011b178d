"""The least time for some work, at the rates that a copy and cuBLAS reach on this card."""

from functools import cache

import torch
from timing import cold_medians

SIDE = 8192


@cache
def bytes_per_us() -> float:
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * int(source.nbytes) / cold_medians({"copy": lambda: target.copy_(source)}, rounds=1)["copy"]


@cache
def flops_per_us(dtype: torch.dtype) -> float:
    """Of the tensor cores, which take f32 as tf32."""
    a, b, product = torch.randn(3, SIDE, SIDE, dtype=dtype, device="cuda")
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    time = cold_medians({"product": lambda: torch.mm(a, b.T, out=product)}, rounds=1)["product"]
    torch.set_float32_matmul_precision(precision)
    return 2 * SIDE**3 / time


def floor(moved: float, flops: float = 0, dtype: torch.dtype = torch.bfloat16) -> float:
    """In microseconds."""
    return max(moved / bytes_per_us(), flops / flops_per_us(dtype) if flops else 0)
