"""Times the three passes of sparse convolution, and ocnn's if ocnn is installed.

Needs a GPU and PyTorch. Every result is first compared with a float64 one from PyTorch.
Both libraries start with empty caches, unless KILN_DB or their like is set.
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable

import scenes
import torch
from command import Parser, start
from launches import Launch, relative_error
from layer import RESULTS, Layer, check
from results import record
from roofline import floor
from timing import Work, cold_medians, seconds

import kiln

CASES = {
    "lidar_x2_c32": ("lidar_x2", 32, torch.float16),
    "room_x10_c64": ("room_x10", 64, torch.float16),
    "lidar_c128": ("lidar", 128, torch.float16),
    "sphere512_c64": ("sphere512", 64, torch.float16),
    "sphere256_c256": ("sphere256", 256, torch.float16),
    "lidar_stride8_c512": ("lidar_stride8", 512, torch.float16),
    "room_x10_c64_tf32": ("room_x10", 64, torch.float32),
}

# Microseconds for each pass, of the fastest of ocnn and FlexGEMM on an H100 80GB HBM3, on the real scans.
BEST_PEER = {
    "lidar_x2_c32": (78, 74, 74),
    "room_x10_c64": (169, 170, 158),
    "lidar_c128": (172, 165, 158),
    "sphere512_c64": (528, 540, 714),
    "sphere256_c256": (1153, 1222, 1267),
    "lidar_stride8_c512": (305, 327, 181),
    "room_x10_c64_tf32": (303, 505, 382),
}


def ocnn_pass(layer: Layer, name: str) -> Callable[[], torch.Tensor]:
    kernels = importlib.import_module("ocnn.nn.kernels")
    tensors = layer.input, layer.weight, layer.bias, layer.neighbor
    if name == "forward":
        return lambda: kernels.conv_fwd_implicit_gemm_splitk(*tensors)
    wanted = [name == "backward_input", name == "backward_weight", False]
    return lambda: kernels.conv_bwd_implicit_gemm_splitk(layer.grad_output, *tensors, wanted)[wanted.index(True)]


def measure(layer: Layer, name: str, options: argparse.Namespace) -> dict[str, float | str]:
    problem, exact, tensors = f"conv.{name} tf32=true", layer.exact(name), layer.arguments(name)
    figures = {"first_call_s": seconds(lambda: kiln.run(problem, stream=None, **tensors))}
    plans = {"kiln": Launch(problem, **layer.arguments(name))}
    if options.unscheduled:
        plans["unscheduled"] = Launch(problem, **layer.arguments(name, scheduled=False))
    figures |= {f"{who}_error": check(plan, name, exact) for who, plan in plans.items()}
    contenders: dict[str, Work] = dict(plans)
    if not options.alone:
        contenders["ocnn"] = peer = ocnn_pass(layer, name)
        figures["ocnn_error"] = relative_error(peer(), exact)
    return {
        **{f"{who}_us": median for who, median in cold_medians(contenders).items()},
        **figures,
        "workspace_mb": plans["kiln"].workspace / 1e6,
        "config": plans["kiln"].config,
    }


def show(label: str, figures: dict[str, float | str]) -> None:
    print(label, *(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in figures.items()), flush=True)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_cases(CASES)
    parser.add_scans()
    parser.add_argument("--alone", action="store_true", help="leave ocnn out")
    parser.add_argument("--unscheduled", action="store_true", help="also time each pass with no schedule")
    options = parser.parse_args()
    options.alone |= importlib.util.find_spec("ocnn") is None

    caches = tempfile.TemporaryDirectory()
    for variable in "KILN_DB", "TRITON_CACHE_DIR", "OCNN_AUTOTUNE_CACHE_PATH":
        os.environ.setdefault(variable, f"{caches.name}/{variable}")
    start("with real scans" if options.scans else "with made-up scenes")
    ratios: dict[str, list[float]] = defaultdict(list)
    for case in options.cases:
        scene, channels, dtype = CASES[case]
        layer = Layer(scenes.load(scene, options.scans), channels, dtype)
        sizes: dict[str, float | str] = {
            "voxels": str(len(layer.input)),
            "neighbours": float((layer.neighbor >= 0).sum() / len(layer.input)),
            "schedule_mb": len(layer.schedule) / 1e6,
        }
        tables: dict[str, Work] = {"map_us": layer.mapping, "schedule_us": layer.scheduling, "both_us": layer.build}
        show(case, {**sizes, **cold_medians(tables)})
        for name, best in zip(RESULTS, BEST_PEER[case], strict=True):
            figures = measure(layer, name, options)
            show(f"  {name}", figures)
            time, peers = float(figures["kiln_us"]), {} if options.alone else {"ocnn": float(figures["ocnn_us"])}
            if options.scans or scene.startswith("sphere"):
                peers["best peer (recorded on an H100)"] = best
            for peer, theirs in peers.items():
                ratios[peer].append(theirs / time)
            record("conv", f"{case} {name}", time, peers, floor(*layer.least_work(), dtype))
    for peer, found in ratios.items():
        print(f"{peer}: Kiln is {statistics.geometric_mean(found):.2f} times as fast, by geometric mean")


if __name__ == "__main__":
    main()
