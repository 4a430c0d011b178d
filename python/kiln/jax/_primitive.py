"""One primitive for every op. It is lowered to a custom call, which native/xla.c handles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from kiln import _native
from kiln._calls import DTYPES
from kiln._contexts import contexts
from kiln._derivatives import folded, gradients, tangents
from kiln._errors import InputError
from kiln._outlines import Names, outline_of
from kiln._signatures import Arguments, Call, bind, is_tensor

TARGET = "kiln"
SAVED = "saved_"  # before an output's name, in the hint by which a dual op's transpose gets that

for platform, handler in zip(("cpu", "CUDA"), _native.xla_handlers(contexts), strict=True):
    jax.ffi.register_ffi_target(TARGET, handler, platform=platform)
contexts.followers.append(_native.xla_forget)


@dataclass(frozen=True)
class Expanded:
    """An array whose axes of length 1 stand for those of `shape`. The op reads it in place, with strides of 0."""

    array: Any
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:  # noqa: ANN401
        return self.array.dtype

    def summed(self, grad: Array) -> Array:
        """The array's gradient, from that of the whole shape."""
        return grad.sum([axis for axis, size in enumerate(self.array.shape) if size == 1], keepdims=True)

    def copied(self, mapped: int | None) -> Array:
        """The array has one more axis if it is `mapped`."""
        at, size = (0, ()) if mapped is None else (mapped, (self.array.shape[mapped],))
        return jnp.broadcast_to(self.array, (*self.shape[:at], *size, *self.shape[at:]))


class Static(NamedTuple):
    """All of a call but its arrays. Each number has its `repr` beside it, since to Python 1 == 1.0 == True."""

    problem: str
    names: Names
    numbers: tuple[tuple[str, Any, str], ...]
    expanded: tuple[tuple[str, tuple[int, ...]], ...]

    def tensors(self, arrays: Sequence[Any]) -> dict[str, Any]:
        named = dict(zip(self.names, arrays, strict=True))
        return named | {name: Expanded(named[name], shape) for name, shape in self.expanded}

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return self.tensors(arrays) | {name: value for name, value, _ in self.numbers}

    def call(self, arrays: Sequence[Any], saves: bool = False) -> Call:
        return bind(self.problem, self.arguments(arrays), saves=saves)


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, a call varies over each axis of the mesh that any of its arrays varies over.

    The transpose of this cast sums the gradient of a replicated weight over the shards.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*own)
    return [jax.lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(arrays, own, strict=True)]


def split(problem: str, arguments: Arguments) -> tuple[Static, list[Array]]:
    arrays = {name: x for name, x in arguments.items() if is_tensor(x)}
    numbers = tuple((name, x, repr(x)) for name, x in arguments.items() if x is not None and name not in arrays)
    expanded = tuple((name, x.shape) for name, x in arrays.items() if isinstance(x, Expanded))
    arrays |= {name: arrays[name].array for name, _ in expanded}
    return Static(problem, tuple(arrays), numbers, expanded), varying_alike(list(arrays.values()))


kiln_p = Primitive("kiln")
kiln_p.multiple_results = True


def run(problem: str, arguments: Arguments) -> Sequence[Array]:
    """The outputs, and then what has become of the arrays that the op writes in place."""
    static, arrays = split(problem, arguments)
    results: Sequence[Array] = kiln_p.bind(*arrays, static=static)
    return results


def typed_like(operands: Sequence[ShapedArray], shape: tuple[int, ...], dtype: np.dtype[Any]) -> ShapedArray:
    """A result varies over the mesh as its operands do."""
    if not operands or not operands[0].manual_axis_type.varying:
        return ShapedArray(shape, dtype)
    whole = operands[0].sharding.update(spec=PartitionSpec())
    return ShapedArray(shape, dtype, sharding=whole, manual_axis_type=operands[0].manual_axis_type)


def results_of(*arrays: Any, static: Static) -> list[ShapedArray]:  # noqa: ANN401
    call = static.call(arrays)
    outputs = zip(call.shapes(), call.signature.outputs, strict=True)
    written = [arrays[static.names.index(name)] for name in call.signature.written]
    results = [*((shape, slot.dtype) for shape, slot in outputs), *((x.shape, x.dtype) for x in written)]
    for _, dtype in results:
        if jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)) != jnp.dtype(dtype):
            raise InputError(f"{call.signature.op} gives {dtype}, which JAX has only with jax_enable_x64")
    return [typed_like(arrays, tuple(shape), jnp.dtype(dtype)) for shape, dtype in results]


def bits(number: float) -> tuple[int, int]:
    if isinstance(number, float):
        return DTYPES.index("float64"), int(np.float64(number).view(np.int64))
    return DTYPES.index("bool" if isinstance(number, bool) else "int64"), number


def custom_call(*arrays: Array, static: Static) -> Sequence[Array]:
    signature, arguments = static.call(arrays).signature, static._replace(expanded=()).arguments(arrays)
    operands, written = list(signature.inputs), signature.written
    words = dict.fromkeys(written, "-") | {name: ":".join([name, *map(str, shape)]) for name, shape in static.expanded}
    names = *(words.get(name, name) for name in operands), *signature.output_names, *written
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results_of(*map(jax.typeof, arrays), static=static)]
    aliases = {operands.index(name): len(signature.outputs) + at for at, name in enumerate(written)}
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(
        *[arguments[name] for name in operands],
        names=" ".join(names + signature.scalars),
        problem=signature.problem,
        scalars=np.array([*(word for name in signature.scalars for word in bits(arguments[name])), 0], np.int64),
    )


@lru_cache(1024)
def compiled(static: Static) -> Any:  # noqa: ANN401
    return jax.jit(partial(custom_call, static=static))


def eagerly(*arrays: Array, static: Static) -> Any:  # noqa: ANN401
    with jax.disable_jit(False):
        return compiled(static)(*arrays)


# ---- Transformations ----


def zeros(shape: Sequence[int], dtype: Any) -> Array:  # noqa: ANN401
    return jnp.zeros(shape, dtype)


def pull_back(call: Call, known: Arguments, grads: Sequence[Array | None], wanted: Arguments, run: Any) -> list[Array]:  # noqa: ANN401
    """The gradients of the `wanted` inputs, in the shapes and dtypes of those."""
    given = {name: grad for name, grad in zip(call.signature.output_names, grads, strict=False) if grad is not None}
    if not given:
        return [zeros(x.shape, x.dtype) for x in wanted.values()]
    found = gradients(call, known, given, tuple(wanted), run, zeros)
    pairs = zip(found, wanted.values(), strict=True)
    return [zeros(x.shape, x.dtype) if grad is None else grad.reshape(x.shape).astype(x.dtype) for grad, x in pairs]


def jvp(arrays: Sequence[Array], moves: Sequence[Any], static: Static) -> tuple[Sequence[Array], list[Array]]:
    pairs = zip(static.tensors(moves).items(), moves, strict=True)
    given = {name: tensor for (name, tensor), move in pairs if type(move) is not ad.Zero}
    call = static.call(arrays)
    if call.signature.written:
        raise NotImplementedError(f"{call.signature.op} has no derivative where it writes in place")
    arguments, outline = static.arguments(arrays), outline_of(static.problem)
    saving = static.call(arrays, saves=call.signature.dual).signature
    hidden = dict.fromkeys(saving.output_names[saving.shown :], True)
    if not hidden:
        return kiln_p.bind(*arrays, static=static), tangents(call, arguments, given, run)
    outputs = dict(zip(outline.results(arguments | hidden), run(static.problem, arguments | hidden), strict=True))
    hints = {SAVED + name: y for name, y in outputs.items() if SAVED + name in outline.hints}
    return [outputs[name] for name in call.signature.output_names], tangents(call, arguments | hints, given, run)


def transpose(grads: Sequence[Any], *arrays: Any, static: Static) -> list[Array | None]:  # noqa: ANN401
    known = [zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arrays]
    pairs = zip(static.tensors(known).items(), arrays, strict=True)
    wanted = {name: tensor for (name, tensor), x in pairs if ad.is_undefined_primal(x)}
    given = [None if type(grad) is ad.Zero else grad for grad in grads]
    found = dict(zip(wanted, pull_back(static.call(known), static.arguments(known), given, wanted, run), strict=True))
    found |= {name: x.summed(found[name]) for name, x in wanted.items() if isinstance(x, Expanded)}
    return [found.get(name) for name in static.names]


def batch(arrays: Sequence[Array], dims: Sequence[int | None], static: Static) -> tuple[Sequence[Array], list[int]]:
    pairs = zip(static.tensors(arrays).values(), dims, strict=True)
    arrays, static = [x.copied(dim) if isinstance(x, Expanded) else x for x, dim in pairs], static._replace(expanded=())
    hints = [name for name in outline_of(static.problem).hints if name.startswith(SAVED)]  # they have no batch axis
    arguments = {name: x for name, x in static.arguments(arrays).items() if name not in hints}
    axes = {name: axis for name, axis in zip(static.names, dims, strict=True) if axis is not None and name not in hints}
    rows = {name: jnp.moveaxis(arguments[name], axis, 0) for name, axis in axes.items()}
    size = len(next(iter(rows.values())))
    first = {name: ShapedArray(x.shape[1:], x.dtype) for name, x in rows.items()}
    if found := folded(bind(static.problem, arguments | first).signature, size, arguments, axes, run, jnp):
        return found
    results = jax.lax.map(lambda row: run(static.problem, arguments | row), rows)
    return results, [0] * len(results)


kiln_p.def_abstract_eval(results_of)
kiln_p.def_impl(eagerly)
mlir.register_lowering(kiln_p, mlir.lower_fun(custom_call, multiple_results=True))
ad.primitive_jvps[kiln_p], ad.primitive_transposes[kiln_p] = jvp, transpose
batching.primitive_batchers[kiln_p] = batch
