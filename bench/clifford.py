"""Times the Clifford layers forward and forward plus backward, against flash-clifford and torch.compile as recorded.

Needs a GPU and PyTorch. Every result is first compared with a float64 one from PyTorch. A case is
OP:ALGEBRA:BxF:DTYPE, and f32 multiplies matrices in tf32. The op fc_layer is a fully connected layer.
lgatr:linear:ExPxF and lgatr:bilinear:ExPxF compare L-GATr's layers with the originals, on events, particles and
features, which needs the lgatr package.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import lorentz
import torch
from command import Parser, start
from launches import Launch, relative_error
from multivectors import Algebra
from results import record
from roofline import floor
from timing import Work, cold_medians

import kiln

SIGNATURES = {"cl2": (2, 0, 0), "cl3": (3, 0, 0), "pga": (3, 0, 1), "spacetime": (1, 3, 0), "conformal": (4, 1, 0)}
DTYPES = {"f32": (torch.float32, 1.5e-3), "f16": (torch.float16, 1.5e-3), "bf16": (torch.bfloat16, 1e-2)}

# Microseconds forward and forward plus backward, and megabytes of scratch, on an H100 80GB HBM3.
FLASH_CLIFFORD = {
    "product:cl2:4096x512:f32": (82, 272, 63),
    "product:cl2:8192x1024:f32": (317, 986, 227),
    "product:cl3:4096x512:f32": (207, 637, 126),
    "product:cl3:8192x1024:f32": (796, 2368, 315),
    "fc_product:cl2:4096x512:f32": (291, 807, 367),
    "fc_product:cl2:8192x1024:f32": (1440, 4162, 1468),
    "fc_product:cl3:4096x512:f32": (822, 2199, 1154),
    "fc_product:cl3:8192x1024:f32": (4272, 11962, 4614),
    "layer:cl3:4096x512:f32": (345, 1091, 264),
    "layer:cl3:8192x1024:f32": (1494, 4436, 869),
}
# The same two times under torch.compile in PyTorch 2.11, which --compile takes afresh.
TORCH_COMPILE = {
    "product:cl2:4096x512:f32": (59, 445),
    "product:cl2:8192x1024:f32": (196, 1760),
    "product:cl3:4096x512:f32": (116, 1141),
    "product:cl3:8192x1024:f32": (453, 12363),
    "fc_product:cl2:4096x512:f32": (343, 1488),
    "fc_product:cl2:8192x1024:f32": (1502, 5658),
    "fc_product:cl3:4096x512:f32": (1125, 4521),
    "fc_product:cl3:8192x1024:f32": (4850, 16307),
    "layer:cl3:4096x512:f32": (241, 1591),
    "layer:cl3:8192x1024:f32": (1031, 14261),
}
OTHERS = [
    f"{op}:{algebra}:4096x512:{dtype}"
    for op in ("product", "fc_product", "layer")
    for algebra, dtype in (("cl3", "bf16"), ("pga", "f32"), ("spacetime", "f32"))
]
NARROW = [
    f"{op}:{algebra}:{size}:f32"
    for op in ("layer", "fc_layer")
    for algebra in ("cl3", "pga", "spacetime")
    for size in ("100000x16", "50000x32", "20000x96")
]
LGATR = [f"lgatr:{kind}:{size}" for kind in ("linear", "bilinear") for size in ("512x64x16", "512x64x32", "256x80x64")]
LGATR_SCALARS = 32
GROUPS = {"wide": [*FLASH_CLIFFORD, *OTHERS], "narrow": NARROW, "lgatr": LGATR}


class Case:
    def __init__(self, name: str) -> None:
        self.op, algebra, size, self.dtype = name.split(":")
        self.connected, self.op = self.op.startswith("fc_"), self.op.replace("fc_layer", "layer")
        self.algebra, (rows, features) = Algebra(*SIGNATURES[algebra]), map(int, size.split("x"))
        self.settings = "p={} q={} r={} tf32=true".format(*SIGNATURES[algebra])
        blades, paths, square = len(self.algebra.blades), len(self.algebra.paths), (features, features)
        self.inputs = {"x": self.noise(blades, rows, features)}
        if self.op == "layer":
            self.inputs |= {"linear_weight": self.noise(self.algebra.grades, *square) * features**-0.5}
            self.inputs |= {"linear_bias": self.noise(features)}
        else:
            self.inputs["y"] = self.noise(blades, rows, features)
        self.inputs["weight"] = (
            self.noise(paths, *square) * features**-0.5 if self.connected else self.noise(features, paths)
        )
        self.grad_output = self.noise(blades, rows, features)
        self.formula = self.algebra.layer if self.op == "layer" else self.algebra.product

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda").to(DTYPES[self.dtype][0])

    def floors(self) -> tuple[float, float]:
        blades, rows, features = self.grad_output.shape
        matrices = self.connected * len(self.algebra.planes) + (self.op == "layer") * blades
        flops, tensor, dtype = 2 * matrices * rows * features**2, self.grad_output.nbytes, self.grad_output.dtype
        forward, both = (2, 5) if self.op == "layer" else (3, 8)
        return floor(forward * tensor, flops, dtype), floor(both * tensor, 3 * flops, dtype)

    def plans(self, keep_hidden: bool) -> tuple[Launch, Launch]:
        output, saved = torch.empty_like(self.grad_output), {}
        if self.connected:
            saved = {"output": output, "scale": torch.empty(output.shape[1], self.algebra.grades, device="cuda")}
        elif self.op == "layer" and keep_hidden:
            saved = {"hidden": torch.empty_like(output)}
        forward = Launch(f"clifford.{self.op} {self.settings}", **self.inputs, **{"output": output, **saved})
        forward()
        grads = {f"grad_{name}": torch.empty_like(tensor) for name, tensor in self.inputs.items()}
        problem = f"clifford.{self.op}_backward {self.settings}"
        backward = Launch(problem, **self.inputs, **saved, grad_output=self.grad_output, **grads)
        backward()
        return forward, backward

    def error(self, forward: Launch, backward: Launch) -> float:
        inputs = {name: tensor.double().requires_grad_() for name, tensor in self.inputs.items()}
        output, whole = self.formula(**inputs), self.grad_output.clone()
        # Near a null cone, rounding flips the side that a square is on, and the gradient with it. So the quarter of
        # the rows that come nearest get none. In a wide layer every row is near, but each flip counts for less.
        has_cones = {1, -1} <= {*self.algebra.squares}
        if has_cones:
            self.grad_output[:, self.algebra.distance_from_null(output).argsort()[: output.shape[1] // 4]] = 0
            backward()
        grads = torch.autograd.grad(output, list(inputs.values()), self.grad_output.double())
        self.grad_output.copy_(whole)
        errors = [relative_error(backward.tensors[f"grad_{n}"], grad) for n, grad in zip(inputs, grads, strict=True)]
        error = relative_error(forward.tensors["output"], output.detach())
        slack = 10 if has_cones else 1
        allowed = 2e-5 if (self.op, self.dtype) == ("product", "f32") else DTYPES[self.dtype][1]
        if not (error <= allowed and all(e <= slack * allowed for e in errors)):
            raise SystemExit(f"wrong: relative errors of {error} and {errors}")
        return max(error, *errors)

    def compiled(self) -> dict[str, Work]:
        torch.compiler.reset()
        formula = torch.compile(self.formula, dynamic=False, fullgraph=True)
        inputs = {name: tensor.clone().requires_grad_() for name, tensor in self.inputs.items()}
        return {
            "compile_forward": lambda: formula(**self.inputs),
            "compile_both": lambda: torch.autograd.grad(formula(**inputs), list(inputs.values()), self.grad_output),
        }


def in_turn(forward: Launch, backward: Launch) -> None:
    forward()
    backward()


def measure(name: str, options: argparse.Namespace) -> list[float]:
    """Prints a case's figures, and returns its speed-ups over flash-clifford."""
    case = Case(name)
    forward, backward = case.plans(options.keep_hidden)
    error = case.error(forward, backward)
    peers = case.compiled() if options.compile and name in FLASH_CLIFFORD else {}
    times = cold_medians({"forward": forward, "both": partial(in_turn, forward, backward)})
    times |= cold_medians(peers, flushes=8)  # autograd takes milliseconds to launch it all
    kept = sum(forward.tensors[saved].nbytes for saved in ("scale", "hidden") if saved in forward.tensors)
    scratch = (kept + max(forward.workspace, backward.workspace)) / 1e6
    line = f"{name}: {times['forward']:.1f} / {times['both']:.1f} us, floor {{:.0f}} / {{:.0f}}".format(*case.floors())
    if peers:
        line += f", torch.compile {times['compile_forward']:.0f} / {times['compile_both']:.0f}"
    flash = FLASH_CLIFFORD.get(name)
    ratios = [flash[0] / times["forward"], flash[1] / times["both"]] if flash else []
    if flash:
        line += f", {ratios[0]:.2f} / {ratios[1]:.2f} times flash-clifford in {scratch / flash[2]:.0%} of its scratch"
    print(f"{line}, scratch {scratch:.0f} MB, error {error:.1e}\n  {forward.config}\n  {backward.config}", flush=True)
    for i, way in enumerate(("forward", "both")):
        others = {"torch.compile": times[f"compile_{way}"]} if peers else {}
        others |= {"torch.compile (recorded on an H100)": TORCH_COMPILE[name][i]} if flash and not peers else {}
        others |= {"flash-clifford (recorded on an H100)": flash[i]} if flash else {}
        record("clifford", f"{name} {way}", times[way], others, case.floors()[i])
    return ratios


def measure_lgatr(case: str) -> list[float]:
    """Prints a layer's figures, and returns its speed-ups over the original. Both are under torch.compile."""
    kind, size = case.split(":")
    shape = [*map(int, size.split("x"))]
    name, theirs = f"lgatr:{case}", lorentz.original(kind, shape[2], LGATR_SCALARS).cuda()
    x = torch.randn(*shape, 16, device="cuda", requires_grad=True)
    scalars, grad = torch.randn(*shape[:2], LGATR_SCALARS, device="cuda"), torch.randn_like(x)
    leaves, works, found = [x, *theirs.parameters()], dict[str, Work](), []
    ways: dict[str, Callable[..., torch.Tensor]] = {"kiln": partial(getattr(lorentz, kind), theirs)}
    ways["original"] = lambda *given: theirs(*given)[0]

    def both(layer: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        y = layer(x, scalars)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    torch.compiler.reset()
    for who, way in ways.items():
        layer = torch.compile(way, dynamic=False)
        works |= {f"{who} forward": partial(torch.no_grad()(layer), x, scalars), f"{who} both": partial(both, layer)}
        works[f"{who} forward"]()
        found.append(both(layer))
    kiln.wait()
    errors = [relative_error(ours, original) for ours, original in zip(*found, strict=True)]
    if not (errors[0] <= 3e-3 and all(error <= 3e-2 for error in errors)):  # both are in tf32, and near a null cone
        raise SystemExit(f"{name} is wrong: relative errors of {errors}")
    times, ratios = cold_medians(works, flushes=8), []
    for passes, tensors in ("forward", 2), ("both", 5):
        ours, original = times[f"kiln {passes}"], times[f"original {passes}"]
        ratios.append(original / ours)
        print(f"{name} {passes}: {ours:.1f} us, {ratios[-1]:.2f} times the original under torch.compile", flush=True)
        record("lgatr", f"{case} {passes}", ours, {"torch.compile": original}, floor(tensors * x.nbytes, 0, x.dtype))
    return ratios


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("cases", nargs="*", default=["wide"], help=f"or groups of them: {', '.join(GROUPS)}")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which takes minutes to start")
    parser.add_argument("--keep-hidden", action="store_true", help="have a layer save linear(x) for its backward op")
    options = parser.parse_args()

    torch.backends.cuda.matmul.allow_tf32 = True
    start()
    ratios: dict[str, list[float]] = defaultdict(list)
    for name in (case for word in options.cases for case in GROUPS.get(word, [word])):
        group, rest = name.split(":", 1)
        if group == "lgatr":
            ratios["L-GATr's layers, over the originals"] += measure_lgatr(rest)
        else:
            ratios[f"{group}, over flash-clifford"] += measure(name, options)
    for label, found in ratios.items():
        if found:
            print(f"{label}: {statistics.geometric_mean(found):.2f} times, by geometric mean")


if __name__ == "__main__":
    main()
