"""Times gemm beside cuBLAS, on products from real models.

Needs a GPU and PyTorch. Every result is first compared with float64 from PyTorch. L2 is cold for each launch.
"""

import statistics
from functools import partial
from typing import NamedTuple

import torch
from command import Parser, start
from launches import checked
from results import record
from roofline import floor
from timing import cold_medians

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "tf32": torch.float32}


class Case(NamedTuple):
    m: int
    n: int
    k: int
    b_layout: str = "nk"
    unit: str = "bf16"
    batch: tuple[int, ...] = ()


CASES = {
    # Decoding: Llama 3 8B and 70B, Llama 2 7B
    "decode_out": Case(1, 4096, 4096),
    "decode_qkv": Case(8, 6144, 4096),
    "decode_gate_up": Case(16, 28672, 4096),
    "decode_down": Case(32, 4096, 14336),
    "decode_70b": Case(64, 8192, 8192, unit="f16"),
    "decode_kn": Case(16, 11008, 4096, "kn", "f16"),
    # Prefill and training: the same, BERT and ViT-B
    "prefill_out": Case(4096, 4096, 4096),
    "prefill_70b": Case(8192, 8192, 8192),
    "prefill_qkv": Case(2048, 6144, 4096),
    "prefill_down": Case(512, 4096, 14336),
    "prefill_short": Case(256, 4096, 4096),
    "prefill_kn": Case(2048, 4096, 11008, "kn"),
    "bert_large": Case(1024, 1024, 1024, unit="f16"),
    "bert_up": Case(8192, 3072, 768, "kn", "f16"),
    "vit_down": Case(12608, 768, 3072),
    # Narrow N: LoRA, a mixture of experts' router, and the gradient of a small weight
    "lora": Case(16384, 64, 4096),
    "router": Case(4096, 256, 7168),
    "weight_gradient": Case(256, 256, 65536),
    # Batches: attention's two products, and experts
    "scores": Case(2048, 2048, 128, batch=(32,)),
    "values": Case(512, 64, 512, "kn", "f16", (192,)),
    "experts": Case(256, 14336, 4096, batch=(8,)),
    # Odd sizes: GPT-2's vocabulary, Whisper's frames, and rows that TMA cannot address
    "vocabulary": Case(4096, 50257, 768, unit="f16"),
    "whisper_down": Case(1500, 1280, 5120, unit="f16"),
    "unaligned": Case(2047, 1023, 4095),
    # tf32
    "tf32_square": Case(4096, 4096, 4096, unit="tf32"),
    "tf32_kn": Case(8192, 1024, 1024, "kn", "tf32"),
    "tf32_decode": Case(64, 4096, 4096, unit="tf32"),
}


def measure(name: str) -> float:
    """Prints a case's figures, and returns its speed as a share of cuBLAS's."""
    m, n, k, b_layout, unit, batch = CASES[name]
    problem = f"gemm b_layout={b_layout} tf32={unit == 'tf32'}"
    a = torch.randn(*batch, m, k, dtype=DTYPES[unit])
    b = torch.randn(*batch, *((n, k) if b_layout == "nk" else (k, n)), dtype=a.dtype)
    right = b.mT if b_layout == "nk" else b
    plan = checked(problem, a.double() @ right.double(), a=a, b=b)
    times = cold_medians({"Kiln": plan, "cuBLAS": partial(torch.matmul, a, right, out=plan.tensors["output"])})
    flops, share = 2 * a.numel() * n, times["cuBLAS"] / times["Kiln"]
    record("gemm", name, times["Kiln"], {"cuBLAS": times["cuBLAS"]}, floor(plan.tensor_bytes(), flops, a.dtype))
    print(f"{name}: {times['Kiln']:.1f} us, {1e-6 * flops / times['Kiln']:.0f} TFLOP/s, {share:.2f} times", end=" ")
    print(f"cuBLAS at {times['cuBLAS']:.1f} us, {plan.config}", flush=True)
    return share


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases(CASES)
    options = parser.parse_args()

    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")
    start()
    shares = [measure(name) for name in options.cases]
    print(f"{statistics.geometric_mean(shares):.3f} times cuBLAS by geometric mean, and at worst {min(shares):.3f}")


if __name__ == "__main__":
    main()
