"""How the functions of `kiln.event` and `kiln.jax.event` read their arguments."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from kiln._errors import InputError, as_float, as_int
from kiln._families import size

Array = Any  # a framework's


class CSR(NamedTuple):
    """Ragged rows: neuron i has the synapses from `offsets[i]` up to `offsets[i + 1]`."""

    weight: Array
    indices: Array
    offsets: Array
    n_post: int


class Transposed(NamedTuple):
    """The synapses by target, as ragged rows. `places` says where each one's weight is."""

    sources: Array
    starts: Array
    places: Array


def is_matrix(weight: object) -> bool:
    """Whether it is a sparse matrix of SciPy's or of JAX's, in any format."""
    return hasattr(weight, "nnz") or hasattr(weight, "nse")


def parts_of(matrix: Any, convert: Callable[[Any], Array]) -> CSR:  # noqa: ANN401
    """The CSR parts of a sparse matrix of SciPy's or of JAX's."""
    kind = type(matrix).__name__
    if "csr" not in kind.lower() or not hasattr(matrix, "indptr"):
        raise InputError(f"the matrix has the type {kind}; expected one in the CSR format")
    return CSR(convert(matrix.data), convert(matrix.indices), convert(matrix.indptr), columns_of(matrix))


def columns_of(matrix: Any) -> int:  # noqa: ANN401
    if len(matrix.shape) != 2:
        raise InputError(f"the matrix has shape {list(matrix.shape)}; expected [n_pre,n_post]")
    return size("n_post", matrix.shape[1])


def check_real(rows: CSR) -> None:
    if "complex" in str(getattr(rows.weight, "dtype", "")):
        raise InputError(f"the matrix has the dtype {rows.weight.dtype}; expected real entries")


def check_beside_matrix(rows: CSR, n_post: int | None, indices: object, offsets: object) -> None:
    if indices is not None or offsets is not None:
        raise InputError(f"a matrix has its own {'offsets' if indices is None else 'indices'}; expected no others")
    if n_post is not None and n_post != rows.n_post:
        raise InputError(f"the matrix has {rows.n_post} columns but n_post is {n_post}")


def check_beside_offsets(layout: object) -> None:
    if layout is not None:
        raise InputError("a layout is of a table; expected none beside ragged rows")


def check_accumulate(accumulate: Array | None, post: Array) -> None:
    if accumulate is not None and (accumulate.shape, accumulate.dtype) != (post.shape, post.dtype):
        found, wanted = (f"{x.dtype} {list(x.shape)}" for x in (accumulate, post))
        raise InputError(f"accumulate is {found}; expected {wanted}")


def is_number(weight: object) -> bool:
    return isinstance(weight, (int, float, Real))


def drive(binary: bool, rate: float) -> dict[str, Any]:
    return {"binary": bool(binary), "rate": as_float("rate", rate)}


def drawing(n_post: int, prob: float, seed: int, distinct: bool, autapses: bool) -> dict[str, Any]:
    """What says which random table is meant."""
    # A NumPy float32 prints as the decimal that it was made from, and 0.29 of 100 must be 29 for it too.
    share = float(str(prob)) if isinstance(prob, Real) and hasattr(prob, "dtype") else as_float("prob", prob)
    rules = {"prob": share, "distinct": bool(distinct), "autapses": bool(autapses)}
    return rules | {"n_post": size("n_post", n_post), "seed": (as_int("seed", seed) + 2**63) % 2**64 - 2**63}


def learning(gain: float, low: float, high: float) -> dict[str, float]:
    scalars = {"gain": as_float("gain", gain), "low": as_float("low", low), "high": as_float("high", high)}
    if not scalars["low"] <= scalars["high"]:
        raise InputError(f"low is {low} and high is {high}; expected low <= high")
    return scalars
