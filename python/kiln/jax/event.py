"""Event-driven synapses. Neuron i has the targets `indices[i]`, with a `weight` for each or one for all.

With `offsets`, rows are ragged (CSR): neuron i has `indices[offsets[i] : offsets[i + 1]]`. What `kiln.event` changes in
place is returned here.
"""

from math import inf
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kiln._errors import expect
from kiln._families import size
from kiln._synapses import (
    CSR,
    Transposed,
    check_accumulate,
    check_beside_matrix,
    check_beside_offsets,
    check_real,
    drawing,
    drive,
    is_matrix,
    is_number,
    learning,
    parts_of,
)
from kiln.jax._op import as_array, op

__all__ = [
    "CSR",
    "Transposed",
    "connect",
    "csr",
    "gather",
    "on_post",
    "on_pre",
    "prepare",
    "random_scatter",
    "receive",
    "scatter",
    "send",
    "transpose",
]

_scatter, _gather, _prepare, _connect = (op(f"event.{name}") for name in ("scatter", "gather", "prepare", "connect"))
_csr_scatter, _csr_gather, _random_scatter = op("event.csr_scatter"), op("event.csr_gather"), op("event.random_scatter")
_send, _receive, _receive_more = op("event.send"), op("event.receive"), op("event.receive accumulate=true")
_stdp_pre, _stdp_post, _transpose = op("event.stdp_pre"), op("event.stdp_post"), op("event.transpose")

jax.tree_util.register_pytree_node(
    CSR, lambda rows: (rows[:3], rows.n_post), lambda n_post, it: CSR._make((*it, n_post))
)

Matrix = Any  # in the CSR format: SciPy's, JAX's or a `CSR`


def csr(matrix: Matrix) -> CSR:
    """The parts of a matrix [n_pre, n_post]. Integers and bools become JAX's default floats."""
    rows = matrix if isinstance(matrix, CSR) else parts_of(matrix, lambda part: as_array("the matrix", part))
    check_real(rows)
    return rows._replace(weight=jnp.asarray(rows.weight, _float_of(rows.weight)))


def _float_of(x: Any) -> Any:  # noqa: ANN401
    return x.dtype if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating) else float


def _array(weight: Any, like: Array) -> Any:  # noqa: ANN401
    return jnp.asarray(weight, _float_of(like)) if is_number(weight) else weight


def _unpack(weight: Any, like: Array, indices: Any, offsets: Any, n_post: Any) -> tuple[Any, ...]:  # noqa: ANN401
    """In the order of `CSR`, where `weight` may be a number or a whole matrix."""
    if not isinstance(weight, CSR) and not is_matrix(weight):
        return _array(weight, like), indices, offsets, n_post
    rows = csr(weight)
    check_beside_matrix(rows, n_post, indices, offsets)
    return rows


def _rows(x: Any) -> Any:  # noqa: ANN401
    return jax.lax.collapse(x, 0, x.ndim - 1) if getattr(x, "ndim", 0) > 2 else x


def _finish(post: Array, spikes: Array, accumulate: Array | None) -> Array:
    """The sum is left to XLA, which fuses it into what follows and can differentiate it."""
    post = post.reshape(*spikes.shape[:-1], post.shape[-1])
    check_accumulate(accumulate, post)
    return post if accumulate is None else accumulate + post


def scatter(
    spikes: Array,
    weight: Array | float | Matrix,
    indices: Array | None = None,
    n_post: int | None = None,
    *,
    binary: bool = True,
    rate: float = 0.01,
    layout: Array | None = None,
    ascending: bool = False,
    offsets: Array | None = None,
    accumulate: Array | None = None,
) -> Array:
    """What `spikes` [..., n_pre] send to each of `n_post` targets, in the dtype of `weight`, plus any `accumulate`.

    A CSR matrix as `weight` needs no `indices`, `offsets` or `n_post`. If `binary`, any spike but 0 counts as 1, yet
    derivatives pass through as if it counted in full. `rate` is the share of neurons that fire: a hint for tuning.
    `layout` is what `prepare` made of these `indices`. It serves a weight for each synapse if their rows are
    `ascending`.
    """
    like = spikes if accumulate is None else accumulate
    weight, indices, offsets, n_post = _unpack(weight, like, indices, offsets, n_post)
    if n_post is None and accumulate is not None and accumulate.ndim:
        n_post = accumulate.shape[-1]
    settings = {"n_post": size("n_post", n_post), **drive(binary, rate)}
    if offsets is None:
        post = _scatter(_rows(spikes), weight, indices, layout, ascending=bool(ascending), **settings)
    else:
        check_beside_offsets(layout)
        post = _csr_scatter(_rows(spikes), weight, indices, offsets, **settings)
    return _finish(post, spikes, accumulate)


def random_scatter(
    spikes: Array,
    weight: Array | float,
    n_post: int,
    prob: float,
    *,
    seed: int,
    distinct: bool = False,
    autapses: bool = True,
    binary: bool = True,
    rate: float = 0.01,
    accumulate: Array | None = None,
) -> Array:
    """`scatter` along the table that `connect` would give, which is never stored."""
    settings = drawing(n_post, prob, seed, distinct, autapses) | drive(binary, rate)
    post = _random_scatter(_rows(spikes), _array(weight, spikes if accumulate is None else accumulate), **settings)
    return _finish(post, spikes, accumulate)


def gather(
    post: Array,
    weight: Array | float | Matrix,
    indices: Array | None = None,
    *,
    layout: Array | None = None,
    offsets: Array | None = None,
) -> Array:
    """The transpose of `scatter`: each neuron's weighted sum over its targets in `post` [..., n_post].

    `layout` is as for `scatter`, and serves one weight for all synapses.
    """
    n_post = post.shape[-1] if getattr(post, "ndim", 0) else None
    weight, indices, offsets, _ = _unpack(weight, post, indices, offsets, n_post)
    if offsets is None:
        pre: Array = _gather(_rows(post), weight, indices, layout)
    else:
        check_beside_offsets(layout)
        pre = _csr_gather(_rows(post), weight, indices, offsets)
    return pre.reshape(*post.shape[:-1], pre.shape[-1])


def send(
    spikes: Array,
    weight: Array | float,
    indices: Array,
    delays: Array,
    ring: Array,
    position: Array,
    *,
    offsets: Array | None = None,
    binary: bool = True,
    rate: float = 0.01,
) -> Array:
    """The new `ring` [slots, n_post], in which each synapse's hit is due in `delays` steps: 0 up to slots - 1.

    `position` is one int32, at first 0, which `receive` moves on. `spikes` and `ring` may both have a leading batch.
    """
    new: Array = _send(spikes, _array(weight, ring), indices, delays, ring, position, offsets, **drive(binary, rate))
    return new


def receive(ring: Array, position: Array, *, accumulate: Array | None = None) -> tuple[Array, Array, Array]:
    """The inputs that are due plus any `accumulate`, the ring without them, and the next position."""
    if accumulate is None:
        post, ring, position = _receive(ring, position)
    else:
        ring, position, post = _receive_more(ring, position, accumulate)
    return post, ring, position


def on_pre(
    spikes: Array,
    trace: Array,
    weight: Array,
    indices: Array,
    *,
    offsets: Array | None = None,
    gain: float = 1.0,
    low: float = -inf,
    high: float = inf,
    binary: bool = True,
    rate: float = 0.01,
) -> Array:
    """The weights after `spikes` [n_pre]: their synapses gain `gain * trace[target]`, and are clamped."""
    new: Array = _stdp_pre(spikes, trace, weight, indices, offsets, **learning(gain, low, high), **drive(binary, rate))
    return new


def on_post(
    spikes: Array,
    trace: Array,
    weight: Array,
    indices: Array,
    transposed: Transposed,
    *,
    offsets: Array | None = None,
    gain: float = 1.0,
    low: float = -inf,
    high: float = inf,
    binary: bool = True,
    rate: float = 0.01,
) -> Array:
    """The same after `spikes` [n_post]: the synapses that reach them gain `gain * trace[source]`.

    It is an error if `transposed` is not what `transpose` makes of `indices` and `offsets`.
    """
    expect("transposed", transposed, Transposed)
    settings = learning(gain, low, high) | drive(binary, rate)
    new: Array = _stdp_post(spikes, trace, weight, indices, offsets, *transposed, **settings)
    return new


def transpose(indices: Array, n_post: int, *, offsets: Array | None = None) -> Transposed:
    """The synapses by target, for `on_post`."""
    return Transposed(*_transpose(indices, offsets, n_post=size("n_post", n_post)))


def prepare(indices: Array, n_post: int) -> Array:
    """A layout of a table, which makes a scatter and a gather faster."""
    layout: Array = _prepare(indices, n_post=size("n_post", n_post))
    return layout


def connect(
    n_pre: int,
    n_post: int,
    prob: float,
    *,
    seed: int,
    distinct: bool = False,
    autapses: bool = True,
    device: Any = None,  # noqa: ANN401
) -> Array:
    """A random int32 table with `floor(n_post * prob)` targets for each neuron, the same on every device.

    JAX has no generator to draw from, so it needs a `seed`. Without `autapses`, no row i has the target i.
    """
    indices: Array = _connect(n_pre=size("n_pre", n_pre), **drawing(n_post, prob, seed, distinct, autapses))
    return indices if device is None else jax.device_put(indices, device)
