"""A convolution in a folded model, which launches nothing until its epilogue is complete.

The epilogue reads a norm's own tensors, so nothing is baked in that could go stale.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kiln._errors import InputError
from kiln._pytorch import hollow, is_autocast_on, map_only, write_count
from kiln._torch_op import TorchOp, autocast


class Run(NamedTuple):
    """One call of a folded model."""

    deferred: list[ref["Deferred"]]
    before_launch: Callable[[str, dict[str, Any]], None]  # is given the problem and the arguments


current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)

MOST_STEPS = 6  # of an epilogue, so that a loop of sums does not make one without end

ACTIVATIONS = {"relu": "relu(y)", "leaky_relu": "select(gt(y, 0), y, y * @1)", "gelu": "gelu(y)", "silu": "silu(y)"}


def is_folding() -> bool:
    """Not in an inference mode that the model itself enters, where writes go uncounted."""
    if is_dynamo_compiling() or current_run.get() is None:
        return False
    return not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def versions_of(operands: Iterable[object]) -> list[tuple[Tensor, int]]:
    """These tell of an extension's writes. An inference tensor has none, and is read-only while a folded model runs."""
    return [(x, write_count(x)) for x in operands if isinstance(x, Tensor) and not x.is_inference()]


def is_lent(x: object) -> bool:
    """Whether its memory may be NumPy's too, whose writes nothing sees."""
    return isinstance(x, Tensor) and x.is_cpu and not x.untyped_storage().resizable()


class Recipe(NamedTuple):
    """A call of conv.forward. Each step gives `y` a new value, and `@n` in it is its nth operand."""

    op: TorchOp
    arguments: dict[str, Any]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    versions: list[tuple[Tensor, int]]
    steps: tuple[tuple[str, tuple[object, ...]], ...] = ()

    def then(self, step: str, operands: tuple[object, ...]) -> "Recipe":
        return Recipe(*self[:5], self.versions + versions_of(operands), (*self.steps, (step, operands)))

    def fused(self) -> dict[str, Any]:
        arguments, steps, statements = dict(self.arguments), self.steps, ""
        if (padding := arguments["out_coords"]) is not None and arguments["bias"] is not None:
            steps = ("y + select(lt(@1, 0), 0, @2)", (padding[:, :1], arguments.pop("bias"))), *steps
        if "neighbor" in arguments:  # whose padding rows read nothing as it is
            del arguments["out_coords"]
        for letter, (step, operands) in zip("abcdefg", steps, strict=False):
            statements += f"y = {step.replace('@', letter)} "
            arguments.update({f"{letter}{n}": operand for n, operand in enumerate(operands, 1) if operand is not None})
        return arguments | {"epilogue": f"function(y) {statements}return y end"}

    def run(self) -> Tensor:
        for tensor, known in self.versions:
            if write_count(tensor) != known:
                raise InputError(
                    "the model writes to a layer's operand before it uses the result, so it cannot be folded"
                )
        arguments = self.fused() if self.steps else self.arguments
        if (run := current_run.get()) is not None:
            run.before_launch(self.op.problem, arguments)
        launch = partial(self.op.lifted, tuple(arguments), tuple(arguments.values()))
        if not is_autocast_on() and not torch.is_grad_enabled():
            return launch()[0]
        with torch.autocast(self.device.type, enabled=False), torch.no_grad():
            return launch()[0]


class Deferred(Tensor):
    """Has a recipe until it is first used, and from then on stands for the result."""

    state: Recipe | Tensor

    # What a norm or a layer looks at launches nothing.
    shape = property(lambda self: self.state.shape)
    dtype = property(lambda self: self.state.dtype)
    device = property(lambda self: self.state.device)
    ndim = property(lambda self: len(self.state.shape))

    def dim(self) -> int:
        return len(self.state.shape)

    def size(self, dim: int | None = None) -> Any:  # noqa: ANN401
        return self.state.shape if dim is None else self.state.shape[dim]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:  # noqa: ANN401
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:  # noqa: ANN401
        args, keywords = map_only(Deferred, settled, (args, kwargs or {}))
        return func(*args, **keywords)


def settled(x: Any) -> Any:  # noqa: ANN401
    if type(x) is not Deferred:
        return x
    if type(x.state) is Recipe:
        x.state = x.state.run()
    return x.state


def result_of(x: Tensor) -> Tensor:
    """The plain tensor, if there is one yet."""
    return x.state if type(x) is Deferred and isinstance(x.state, Tensor) else x


def is_pending(x: object) -> bool:
    return type(x) is Deferred and type(x.state) is Recipe


def promise(recipe: Recipe) -> Deferred:
    x = hollow(Deferred, recipe.shape, recipe.dtype, recipe.device)
    x.state = recipe
    cast(Run, current_run.get()).deferred.append(ref(x))
    return x


def defer(op: TorchOp, arguments: dict[str, Any], rows: int) -> Tensor:
    operands = {
        name: autocast(settled(x)) for name in ("input", "weight", "bias") if (x := arguments[name]) is not None
    }
    like, shape = operands["input"], torch.Size((rows, operands["weight"].shape[0]))
    recipe = Recipe(op, arguments | operands, shape, like.dtype, like.device, versions_of(operands.values()))
    return recipe.run() if any(map(is_lent, operands.values())) else promise(recipe)


# ---- What an epilogue can take. A rule gives None for what it cannot. ----


def extended(x: Any, in_place: bool, step: str, *operands: object) -> Tensor | None:  # noqa: ANN401
    operands = tuple(map(settled, operands))  # which may settle x
    if not is_pending(x) or len(x.state.steps) >= MOST_STEPS or not is_folding() or any(map(is_lent, operands)):
        return None
    if not in_place:
        return promise(x.state.then(step, operands))
    x.state = x.state.then(step, operands)
    return cast(Tensor, x)


def normalized(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    vectors, shape = (running_mean, running_var, weight, bias), input.shape[1:]
    if (
        training
        or running_mean is None
        or running_var is None
        or any(x is not None and x.shape != shape for x in vectors)
    ):
        return None
    gain, shift = "" if weight is None else " * @4", "" if bias is None else " + @5"
    return extended(input, False, f"(y - @2) * (rsqrt(@3 + @1){gain}){shift}", float(eps), *vectors)


def added(x: object, y: object, in_place: bool) -> Tensor | None:
    if not in_place and not is_pending(x):
        x, y = y, x
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        return None
    return extended(x, in_place, "y + @1", y) if (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device) else None


def activated(x: Tensor, name: str, in_place: bool = False, slope: float = 0.0) -> Tensor | None:
    return extended(x, in_place, ACTIVATIONS[name], float(slope) if name == "leaky_relu" else None)


def masked(x: Tensor, padding: Tensor) -> Tensor | None:
    return extended(x, True, "select(lt(@1, 0), 0, y)", padding[:, :1])
