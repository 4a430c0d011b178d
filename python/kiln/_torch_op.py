"""Any op as a function of PyTorch's.

A call that nothing watches is one native call, and then goes on autograd's tape if it has to. Any other goes through
the dispatcher, and ends in that same native call.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from kiln import _native, _pytorch
from kiln._autograd import Transformation, Transformed, recorded
from kiln._contexts import Memo, contexts
from kiln._custom_ops import Dispatcher, bind_traced
from kiln._errors import InputError, expect, plain_number
from kiln._forms import Values, after, before, forms_of, learn_and_run
from kiln._outlines import Names, is_text, outline_of, with_texts
from kiln._pytorch import (
    any_requires_grad,
    is_autocast_on,
    is_grad_enabled,
    is_profiling,
    is_watched,
    past_default_device,
)
from kiln._signatures import PLACE, SHORT_NAMES, Arguments

INTEGERS = SHORT_NAMES[: SHORT_NAMES.index("f16")]


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """That of the tensor's device, if autocast is on there."""
    if not is_autocast_on() or tensor.is_meta:
        return None
    device = "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensor: Tensor) -> Tensor:
    """An operand of a matrix product, as autocast would have it."""
    own, wanted = tensor.dtype, autocast_dtype(tensor)
    if wanted is None or own == wanted or own == torch.float64 or not own.is_floating_point:
        return tensor
    return tensor.to(dtype=wanted)


class TorchOp:
    """Takes an op's inputs by position or by name, and its scalars and settings by name. See `kiln.torch_op`."""

    def __init__(self, problem: str) -> None:
        self.problem, self.outline = problem, outline_of(problem)
        self._dispatcher = Dispatcher(self.outline, run)
        self._multiplies = "tf32" in self.outline.unset
        self._dtypes = {name: dtype for name, dtype in self.outline.dtypes if dtype not in INTEGERS}
        self._title = f"kiln::{self.outline.op.replace('.', '_')}"

    def __repr__(self) -> str:
        return f"kiln.torch_op({self.problem!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchOp, (self.problem,)

    def __call__(self, /, *tensors: Tensor | None, **arguments: object) -> Any:  # noqa: ANN401
        if tensors:
            arguments = self.outline.positional(tensors, arguments)
        if not self.outline.inputs:
            arguments[PLACE] = torch.empty(0, device=arguments.pop("device", None))  # type: ignore[call-overload]
        outputs = self.lifted(tuple(arguments), tuple(arguments.values()))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def apply(self, names: Names, values: Values) -> Sequence[Tensor]:
        """The same, for the families. A name may come twice if one of its values is text."""
        if self._dtypes and is_autocast_on():
            values = self._autocast(names, values)
        trains = is_grad_enabled() and any_requires_grad(*values) if not is_dynamo_compiling() else None
        if trains is None or is_watched():
            return self._dispatch(names, values)
        if is_profiling():
            with _pytorch.profiled(self._title):
                return self._run(names, values, trains)
        return self._run(names, values, trains)

    lifted = past_default_device(apply)

    def _run(self, names: Names, values: Values, trains: bool) -> Sequence[Tensor]:
        op = self.outline.op
        if op in before:
            values = before[op](self.problem, names, values)
        result = _native.apply(contexts, forms_of(self.problem, trains, self._multiplies), names, values, False)
        if result is NotImplemented:
            return self._dispatch(names, values)
        if result is None:
            values = self._checked(names, values, trains)
            result = learn_and_run(self.problem, names, values, trains)
        signature, _, outputs = result
        if op in after:
            after[op](self.problem, names, values, outputs)
        if signature.written:
            _pytorch.raise_versions([values[names.index(name)] for name in signature.written])
        return recorded((run, names, result), *values) if trains else outputs  # type: ignore[no-any-return]

    def _autocast(self, names: Names, values: Values) -> Values:
        """Unless the op takes autocast's dtype, the tensors that must agree take the widest among theirs."""
        cast = list(values)
        agreeing: dict[str, list[int]] = {}
        for at, attribute in enumerate(map(self._dtypes.get, names)):
            if not attribute or not isinstance(x := values[at], Tensor):
                continue
            if self.outline.autocast and attribute == "dtype":
                cast[at] = x if names[at] in self.outline.writable else autocast(x)
            elif x.is_floating_point():
                agreeing.setdefault(attribute, []).append(at)
        for places in agreeing.values():
            if len(places) == 1 or autocast_dtype(values[places[0]]) is None:
                continue
            widest = reduce(torch.promote_types, [values[at].dtype for at in places])
            for at in places:
                if values[at].dtype != widest and names[at] not in self.outline.writable:
                    cast[at] = values[at].to(dtype=widest)
        return tuple(cast)

    def _checked(self, names: Names, values: Values, trains: bool) -> Values:
        """Refuses what is of no use. NumPy's numbers become Python's, and lists tuples."""
        checked = tuple([self._plain(name, value) for name, value in zip(names, values, strict=True)])
        tensors = [name for name, value in zip(names, checked, strict=True) if isinstance(value, Tensor)]
        if not tensors:
            raise InputError(f"{self.outline.op} needs a tensor, to tell its device")
        if trains and any(name in self.outline.writable for name in tensors):
            raise InputError(
                f"{self.outline.op} has no gradient where it writes in place: call it under torch.no_grad()"
            )
        return checked

    def _plain(self, name: str, value: Any) -> Any:  # noqa: ANN401
        if isinstance(value, Tensor) or value is None:
            return value
        if name in self.outline.inputs and isinstance(value, (tuple, list)):
            expect(name, value, Tensor)
        if is_text(value):
            return value if isinstance(value, str) else tuple(value)
        symbolic = isinstance(value, (SymBool, SymInt, SymFloat)) or (is_dynamo_compiling() and isinstance(value, int))
        return value if symbolic else plain_number(name, value, "Tensor")

    def _dispatch(self, names: Names, values: Values) -> Sequence[Tensor]:
        trains = is_grad_enabled() and any([isinstance(x, Tensor) and x.requires_grad for x in values])  # noqa: C419
        problem, arguments = with_texts(self.problem, zip(names, self._checked(names, values, trains), strict=True))
        written = [name for name in self.outline.writable if isinstance(arguments.get(name), Tensor)]
        floats = any([isinstance(x, Tensor) and x.is_floating_point() for x in values])  # noqa: C419
        if written or not floats or not (_pytorch.in_forward_mode() or _pytorch.in_functorch()):
            return self._dispatcher(problem, arguments, written, trains)
        dispatch = partial(self._dispatcher, problem, written=[], saves=False)
        it = Transformation(dispatch, run, bind_traced(problem, arguments), arguments)
        return Transformed.apply(it, *[arguments[name] for name in it.names])  # type: ignore[no-any-return, no-untyped-call]


ops: Memo[TorchOp] = contexts.memo()


def op_for(problem: str) -> TorchOp:
    return ops.get(problem) or ops.remember(problem, TorchOp(problem))


def run(problem: str, arguments: Arguments) -> Sequence[Tensor]:
    """For the calls that a derivative makes."""
    return op_for(problem).lifted(tuple(arguments), tuple(arguments.values()))
