"""The commands behind docs/performance.md, in parts that can run on their own."""

import importlib.util
import sys
from pathlib import Path

Command = list[str | Path]

GDN2_CASES = "B=1 T=8192 H=16", "B=8 T=2048 H=16"
GDN2_OPS = "forward with=initial_state,final_state", "backward with=initial_state,grad_final_state,grad_initial_state"
LAYERS = "layer:cl3:4096x512:f32", "layer:cl3:8192x1024:f32"


def commands(build: Path, scans: Path | None, scratch: Path) -> dict[str, list[Command]]:
    """The command and the C benchmarks lie in `build`."""
    kiln, shipped = build / "kiln", scratch / "shipped.db"
    start: Command = [build / "bench_start", shipped]
    scenes: Command = ["--scans", scans] if scans else []
    fla: Command = ["--fla"] if importlib.util.find_spec("fla") else []
    spconv = ["spconv.pytorch"] if importlib.util.find_spec("spconv") else []
    lgatr: Command = ["--lgatr"] if importlib.util.find_spec("lgatr") else []

    def script(name: str, *words: str | Path) -> Command:
        return [sys.executable, Path(__file__).with_name(f"{name}.py"), *words]

    def tune(problem: str, effort: str = "normal") -> Command:
        return [kiln, "tune", *problem.split(), "--effort", effort]

    return {
        "conv": [script("conv", *scenes)],
        "clifford": [script("clifford", "--compile", "--narrow", *lgatr)],
        "gdn2": [
            *(tune(f"gdn2.{op} {case} dtype=bf16") for case in GDN2_CASES for op in GDN2_OPS),
            tune("gdn2.step B=128 pool=256 T=1 H=16 dtype=bf16 with=slots", "exhaustive"),
            script("gdn2", *fla),
        ],
        "delta_rules": [script("delta_rules", "--profile")],
        "event": [script("event")],
        "gemm": [script("gemm")],
        "fuse": [script("fuse", *scenes)],
        "training": [script("fuse_training")],
        "scaling": [script("conv_scaling", *scenes)],
        "variants": [
            script("conv", "lidar_c128", "--alone", "--unscheduled", *scenes),
            script("clifford", *LAYERS, "--keep-hidden"),
            *(tune(f"clifford.{op} B=4096 F=512 dtype=f32") for op in ("linear", "fc_product")),
            *(tune(f"gdn2.{GDN2_OPS[0]} {case} dtype=bf16 config=strategy=scan", "quick") for case in GDN2_CASES),
        ],
        "steps": [script("steps", layers, *scenes) for layers in ("kiln.conv", "kiln.spconv", "linear", *spconv)],
        "model": [script("unet", *scenes)],
        "graphs": [script("graphs", *scenes)],
        "model_on_purpose": [script("unet", "--on-purpose", *scenes)],
        "host": [
            [build / "bench_host", scratch / "new.db"],
            tune("conv.forward N=100000 Ci=128", "quick"),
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


# These time cases of the families again in other ways, which would count twice in a chart.
UNCHARTED = {"variants"}
