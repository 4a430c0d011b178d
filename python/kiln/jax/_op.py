"""Any op as a function of JAX's."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kiln._derivatives import plan_for
from kiln._errors import InputError, plain_number
from kiln._outlines import is_text, outline_of, with_texts
from kiln._signatures import Arguments, is_tensor
from kiln.jax._primitive import Expanded, Static, kiln_p, pull_back, split

TF32 = "tensorfloat32", "high"  # of jax.default_matmul_precision


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_gradient(static: Static, *arrays: Array) -> list[Array]:
    """For an op that is neither linear nor dual. JAX differentiates any other by its tangents, and transposes those."""
    return list(kiln_p.bind(*arrays, static=static))


class Saved:
    """A gradient's residuals: arrays, and beside them what JAX must not look into."""

    def __init__(self, arrays: dict[str, Array], facts: Any) -> None:  # noqa: ANN401
        self.arrays, self.facts = arrays, facts


jax.tree_util.register_pytree_node(Saved, lambda it: ([it.arrays], it.facts), lambda facts, it: Saved(it[0], facts))


def forward(static: Static, *primals: Any) -> tuple[list[Array], Saved]:  # noqa: ANN401
    arrays = [primal.value for primal in primals]
    moved = [name for name, primal in zip(static.names, primals, strict=True) if primal.perturbed]
    arguments = static.arguments(arrays)
    wanted = tuple(name for name in moved if jnp.issubdtype(arguments[name].dtype, jnp.floating))
    signature = static.call(arrays, saves=True).signature
    hidden = dict.fromkeys(signature.output_names[signature.shown :], True)
    fuller, _ = split(static.problem, arguments | hidden)
    outputs = dict(zip(fuller.call(arrays).signature.output_names, with_gradient(fuller, *arrays), strict=True))
    saved = {name: (arguments | outputs)[name] for name in plan_for(signature, wanted).reads}
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    return [outputs[name] for name in signature.output_names[: signature.shown]], Saved(saved, (wanted, types))


def backward(static: Static, saved: Saved, grads: Sequence[Any]) -> tuple[Array | None, ...]:
    names, types = saved.facts
    arguments = static.arguments(types)
    given = [None if isinstance(grad, SymbolicZero) else grad for grad in grads]
    wanted = {name: arguments[name] for name in names}
    found = pull_back(static.call(types, saves=True), arguments | saved.arrays, given, wanted, differentiable)
    return tuple(dict(zip(names, found, strict=True)).get(name) for name in static.names)


with_gradient.defvjp(forward, backward, symbolic_zeros=True)


def differentiable(problem: str, arguments: Arguments) -> Sequence[Array]:
    static, arrays = split(problem, arguments)
    signature = static.call(arrays).signature
    floats = {name for name, slot in signature.inputs.items() if "float" in slot.dtype}
    if signature.written or signature.dual or floats <= signature.linear.keys():
        return list(kiln_p.bind(*arrays, static=static))
    return with_gradient(static, *arrays)


def as_array(name: str, given: Any) -> Array:  # noqa: ANN401
    """Unless 64 bits are enabled, JAX would wrap an integer around."""
    array = jnp.asarray(given)
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu" and given.dtype != array.dtype and given.size:
        limits = np.iinfo(array.dtype)
        if given.min() < limits.min or given.max() > limits.max:
            raise InputError(f"{name} has a value that does not fit in an {array.dtype}")
    return array


def plain(name: str, value: Any, inputs: Sequence[str]) -> Any:  # noqa: ANN401
    if isinstance(value, (Array, np.ndarray)):
        return as_array(name, value)
    if name in inputs and isinstance(value, (tuple, list)):
        raise InputError(f"{name} has the type {type(value).__name__}; expected an array")
    if value is None or is_text(value) or isinstance(value, Expanded):
        return value
    return plain_number(name, value, "an array")


def apply(problem: str, arguments: Iterable[tuple[str, Any]]) -> Sequence[Array]:
    """A name may come twice if one of its values is text."""
    inputs = outline_of(problem).inputs
    problem, given = with_texts(problem, [(name, plain(name, value, inputs)) for name, value in arguments])
    outline = outline_of(problem)
    for name in (*outline.settings, *outline.scalars):
        if is_tensor(given.get(name)):
            raise InputError(
                f"{outline.op}: {name} is an array; expected a number that is known when the call is traced"
            )
    if not outline.writable:
        raise InputError(f"{outline.op} writes nothing, so JAX has no use for it")
    if "tf32" in outline.unset and "tf32" not in given and jax.config.jax_default_matmul_precision in TF32:  # type: ignore[attr-defined]
        problem += " tf32=true"
    return differentiable(problem, given)


def one_or_all(results: Sequence[Array]) -> Any:  # noqa: ANN401
    return results[0] if len(results) == 1 else tuple(results)


def op(problem: str) -> Callable[..., Any]:
    """Any op, a user's included, as a function of JAX's. It takes the arguments of `kiln.torch_op`'s functions.

    It returns the outputs, and then the new value of each array that the op writes in place. Several come as a tuple.
    """
    outline = outline_of(problem)

    def function(*arrays: Array | None, **arguments: object) -> Any:  # noqa: ANN401
        return one_or_all(apply(problem, outline.positional(arrays, arguments).items()))

    function.__name__ = function.__qualname__ = outline.op.replace(".", "_")
    return function
