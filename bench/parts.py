"""The commands behind docs/performance.md, in parts that can run on their own."""

import sys
from importlib.util import find_spec
from pathlib import Path

Command = list[str | Path]

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
NEURONS = "--neurons", "400000"


def commands(build: Path, scans: Path | None, scratch: Path) -> dict[str, list[Command]]:
    """The command, the C benchmarks and the examples lie in `build`."""
    kiln, shipped = build / "kiln", scratch / "shipped.db"
    start: Command = [build / "bench_start", shipped]
    scenes: Command = ["--scans", scans] if scans else []
    fla: Command = ["--fla"] if find_spec("fla") else []
    spconv = ["spconv.pytorch"] if find_spec("spconv") else []
    coba_in_jax: list[Command] = [[sys.executable, EXAMPLES / "coba.py", *NEURONS]] if find_spec("jax") else []
    raster: Command = ["--svg", scratch / "raster.svg"]

    def script(name: str, *words: str | Path) -> Command:
        return [sys.executable, Path(__file__).with_name(f"{name}.py"), *words]

    return {
        "conv": [script("conv", *scenes)],
        "clifford": [script("clifford", "wide")],
        "narrow": [script("clifford", "narrow")],
        "lgatr": [script("clifford", "lgatr")] if find_spec("lgatr") else [],
        "gdn2": [script("gdn2", *fla)],
        "delta_rules": [script("delta_rules", "--profile")],
        "event": [script("event")],
        "networks": [
            [build / "microcircuit", "--ms", "1000", *raster],
            [build / "coba", *NEURONS, *raster],
            *coba_in_jax,
        ],
        "gemm": [script("gemm")],
        "fuse": [script("fuse", *scenes)],
        "training": [script("fuse_training")],
        "scaling": [script("conv_scaling", *scenes)],
        "variants": [
            script("conv", "lidar_c128", "--alone", "--unscheduled", *scenes),
            script("clifford", "layer:cl3:4096x512:f32", "--keep-hidden"),
        ],
        "steps": [script("steps", layers, *scenes) for layers in ("kiln.conv", "kiln.spconv", "linear", *spconv)],
        "model": [script("unet", *scenes)],
        "graphs": [script("graphs", *scenes)],
        "model_on_purpose": [script("unet", "--on-purpose", *scenes)],
        "host": [
            [build / "bench_host", scratch / "new.db"],
            [kiln, "tune", "conv.forward", "N=100000", "Ci=128", "--effort", "quick"],
            [kiln, "db", "export", shipped, "--binaries"],
            start,
            start,
            start,
        ],
        "python": [script("python_call")],
        "search": [script("search", "--kiln", kiln)],
        "settled": [script("settled", "--kiln", kiln)],
        "database": [[build / "bench_lookup", scratch / f"lookup{i}.db"] for i in range(3)],
    }


# Narrow layers have no peer, and the variants are cases that a chart already has.
UNCHARTED = {"narrow", "variants"}
