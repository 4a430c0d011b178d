"""Times conv.neighbors and conv.forward, and ocnn's forward pass if ocnn is installed.

Needs a GPU and PyTorch. Every result is first compared with a float64 one from PyTorch.
Both libraries start with empty caches, unless KILN_DB or their like is set.
"""

import argparse
import importlib.util
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import scenes
import torch
from libkiln import Kiln, Plan

CASES = {
    "lidar_x2_c32": ("lidar_x2", 32, torch.float16),
    "room_x10_c64": ("room_x10", 64, torch.float16),
    "lidar_c128": ("lidar", 128, torch.float16),
    "sphere512_c64": ("sphere512", 64, torch.float16),
    "sphere256_c256": ("sphere256", 256, torch.float16),
    "lidar_stride8_c512": ("lidar_stride8", 512, torch.float16),
    "room_x10_c64_tf32": ("room_x10", 64, torch.float32),
}
TOLERANCE = {torch.float16: 6e-4, torch.float32: 1e-3}
TAPS, ROUNDS, SAMPLES = 27, 5, 10


def cold_medians(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Microseconds by CUDA events, in interleaved rounds.

    Overwriting a large buffer before each sample empties L2, and lasts long enough to hide the
    host's time to launch.
    """
    flush = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            for _ in range(SAMPLES):
                start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                flush.zero_()
                start.record()
                work()
                stop.record()
                stop.synchronize()
                times[name].append(1e3 * start.elapsed_time(stop))
    return {name: statistics.median(samples) for name, samples in times.items()}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def exact(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    rows = torch.nn.functional.pad(tensors["input"].double(), (0, 0, 0, 1))  # -1 picks the zeros
    result = tensors["bias"].double()
    for tap in range(TAPS):
        result = result + rows[tensors["neighbor"][:, tap].long()] @ tensors["weight"][:, tap].double().T
    return result


def make_inputs(kiln: Kiln, case: str, scans: Path | None) -> tuple[dict[str, torch.Tensor], Plan]:
    scene, channels, dtype = CASES[case]
    coords = torch.from_numpy(scenes.load(scene, scans)).contiguous().cuda()
    neighbor = torch.empty(len(coords), TAPS, dtype=torch.int32, device="cuda")
    mapping = Plan(kiln, "conv.neighbors", coords=coords, neighbor=neighbor)
    mapping()
    return {
        "input": torch.randn(len(coords), channels, dtype=dtype, device="cuda"),
        "weight": torch.randn(channels, TAPS, channels, dtype=dtype, device="cuda") / (TAPS * channels) ** 0.5,
        "bias": torch.randn(channels, dtype=dtype, device="cuda"),
        "neighbor": neighbor,
    }, mapping


def measure(kiln: Kiln, case: str, scans: Path | None, with_ocnn: bool) -> dict[str, float | str]:
    tensors, mapping = make_inputs(kiln, case, scans)
    output = torch.full_like(tensors["input"], float("nan"))
    first = {"kiln_first_s": seconds(lambda: kiln.run("conv.forward tf32=true", output=output, **tensors))}
    forward = Plan(kiln, "conv.forward tf32=true", output=output, **tensors)
    contenders: dict[str, Callable[[], object]] = {"map": mapping, "kiln": forward}
    results = {"kiln": output}
    if with_ocnn:
        peer = importlib.import_module("ocnn.nn.kernels").conv_fwd_implicit_gemm_splitk
        contenders["ocnn"] = lambda: peer(*tensors.values())
        first["ocnn_first_s"] = seconds(contenders["ocnn"])
        results["ocnn"] = peer(*tensors.values())

    wanted = exact(tensors)
    errors = {f"{name}_error": float((got - wanted).norm() / wanted.norm()) for name, got in results.items()}
    if not errors["kiln_error"] <= TOLERANCE[output.dtype]:
        raise SystemExit(f"{case}: relative error {errors['kiln_error']:.2g}")
    return {
        "case": case,
        "voxels": len(output),
        "neighbours": float((tensors["neighbor"] >= 0).sum() / len(output)),
        **{f"{name}_us": median for name, median in cold_medians(contenders).items()},
        **first,
        **errors,
        "workspace_mb": forward.bytes.value / 1e6,
        "config": forward.config,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--library", type=Path, default=Path("build/libkiln.so"))
    parser.add_argument("--scans", type=Path, help="an .npz of real scenes; without it they are made up")
    parser.add_argument("--alone", action="store_true", help="leave ocnn out")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    with_ocnn = not options.alone and importlib.util.find_spec("ocnn") is not None

    caches = tempfile.TemporaryDirectory()
    for variable in "KILN_DB", "TRITON_CACHE_DIR", "OCNN_AUTOTUNE_CACHE_PATH":
        os.environ.setdefault(variable, f"{caches.name}/{variable}")
    torch.manual_seed(0)
    kiln = Kiln(options.library)
    print(torch.cuda.get_device_name(), "with real scans" if options.scans else "with made-up scenes")
    rows = []
    for case in options.cases:
        rows.append(measure(kiln, case, options.scans, with_ocnn))
        print(*(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in rows[-1].items()), flush=True)
    if with_ocnn:
        ratios = [float(row["ocnn_us"]) / float(row["kiln_us"]) for row in rows]
        print(f"Kiln is {statistics.geometric_mean(ratios):.3f} times as fast as ocnn, by geometric mean")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
