"""Array expressions, written in Lua, as kernels of their own or within a product or a convolution.

Each keyword argument is the array or number that an expression knows by that name.
"""

from collections.abc import Mapping
from typing import Any, Literal

from jax import Array

from kiln._errors import expect
from kiln._families import expression, own_and_given
from kiln.jax import _op
from kiln.jax.conv import Map

__all__ = ["apply", "convolve", "gemm"]

Results = Array | tuple[Array, ...]


def _call(op: str, texts: Mapping[str, str | None], own: Mapping[str, Any], given: Mapping[str, Any]) -> Results:
    results: Results = _op.one_or_all(_op.apply(op, zip(*own_and_given(texts, own, given), strict=True)))
    return results


def apply(fn: str, /, **arguments: Array | float) -> Results:
    """What the expression `fn` returns, and then the new value of each array that it swaps into."""
    return _call("fuse", {"fn": expression("fn", fn, optional=False)}, {}, arguments)


def gemm(
    a: Array,
    b: Array,
    /,
    *,
    prologue: str | None = None,
    epilogue: str | None = None,
    b_layout: Literal["nk", "kn"] = "nk",
    **arguments: Array | float,
) -> Results:
    """`epilogue(prologue(a) @ b.mT)`, or with `b_layout="kn"`, the same of `b` itself."""
    texts = {"prologue": expression("prologue", prologue), "epilogue": expression("epilogue", epilogue)}
    return _call("gemm", texts | {"b_layout": str(b_layout)}, {"a": a, "b": b}, arguments)


def convolve(
    input: Array,
    weight: Array,
    map: Map,
    /,
    bias: Array | None = None,
    *,
    epilogue: str,
    transposed: bool = False,
    **arguments: Array | float,
) -> Results:
    """`epilogue` of what `kiln.jax.conv.convolve` gives."""
    expect("map", map, Map)
    own = {"input": input, "weight": weight, "bias": bias} | map._tables(input, transposed) | map._hints(transposed)
    return _call("conv.forward", {"epilogue": expression("epilogue", epilogue)}, own, arguments)
