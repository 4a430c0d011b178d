"""Event-driven synapses. Neuron i has the targets `indices[i]`, with a `weight` for each or one for all.

With `offsets`, rows are ragged (CSR): neuron i has `indices[offsets[i] : offsets[i + 1]]`.
"""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from kiln import _rewiring  # noqa: F401
from kiln._errors import InputError, as_float, as_int, expect
from kiln._families import size
from kiln._layouts import build_layout
from kiln._outlines import Names
from kiln._pytorch import in_forward_mode, in_functorch, is_traced, member, past_default_device
from kiln._synapses import (
    CSR,
    Transposed,
    check_accumulate,
    check_beside_matrix,
    check_beside_offsets,
    check_real,
    columns_of,
    drawing,
    drive,
    is_matrix,
    is_number,
    learning,
    parts_of,
)
from kiln._torch_op import TorchOp, autocast_dtype

__all__ = [
    "CSR",
    "FixedProbability",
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


def _both(name: str) -> tuple[TorchOp, TorchOp]:
    """An op that returns `post`, and the same that adds to it."""
    return TorchOp(f"event.{name}"), TorchOp(f"event.{name} accumulate=true")


_scatter, _csr_scatter, _random_scatter, _receive = map(_both, ("scatter", "csr_scatter", "random_scatter", "receive"))
_gather, _csr_gather = TorchOp("event.gather"), TorchOp("event.csr_gather")
_prepare, _connect = TorchOp("event.prepare"), TorchOp("event.connect")
_send, _transpose = TorchOp("event.send"), TorchOp("event.transpose")
_stdp_pre, _stdp_post = TorchOp("event.stdp_pre"), TorchOp("event.stdp_post")

Matrix = Any  # in the CSR format: SciPy's, PyTorch's or a `CSR`

SCATTER = "spikes", "weight", "indices", "layout", "ascending", "n_post", "binary", "rate"
CSR_SCATTER = "spikes", "weight", "indices", "offsets", "n_post", "binary", "rate"


def csr(matrix: Matrix, device: torch.device | str | None = None) -> CSR:
    """The parts of a matrix [n_pre, n_post], which share its memory unless they are moved to `device`.

    Integers and bools become PyTorch's default floats.
    """
    if isinstance(matrix, Tensor):
        if matrix.layout != torch.sparse_csr:
            raise InputError(f"the matrix has the layout {matrix.layout}; expected torch.sparse_csr")
        matrix = CSR(matrix.values(), matrix.col_indices(), matrix.crow_indices(), columns_of(matrix))
    if isinstance(matrix, CSR):
        rows = CSR._make([*(x.to(device) for x in matrix[:3]), matrix.n_post])
    else:
        rows = parts_of(matrix, partial(torch.as_tensor, device=device))
    check_real(rows)
    return rows if rows.weight.is_floating_point() else rows._replace(weight=rows.weight.to(torch.get_default_dtype()))


def _one_weight(weight: float, like: Tensor) -> Tensor:
    return like.new_full((), float(weight), dtype=like.dtype if like.is_floating_point() else torch.get_default_dtype())


def _unpack(weight: Any, like: Tensor, indices: Any, offsets: Any, n_post: Any) -> tuple[Any, ...]:  # noqa: ANN401
    """In the order of `CSR`, where `weight` may be a number or a whole matrix."""
    if is_number(weight):
        return _one_weight(weight, like), indices, offsets, n_post
    if not isinstance(weight, (Tensor, CSR)) and not is_matrix(weight):
        return weight, indices, offsets, n_post  # which the op refuses
    rows = csr(weight, like.device)
    check_beside_matrix(rows, n_post, indices, offsets)
    return rows


def _is_plain(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.layout == torch.strided


def _spread(ops: tuple[TorchOp, TorchOp], names: Names, values: tuple[Any, ...], accumulate: Tensor | None) -> Tensor:
    """A scatter whose first values are the spikes and the weight. An op that writes in place has no derivatives."""
    (making, adding), spikes, flat = ops, values[0], values[0].dim() <= 2
    if accumulate is not None and flat and accumulate.is_contiguous() and not (in_forward_mode() or in_functorch()):
        learns = any([isinstance(x, Tensor) and x.requires_grad for x in (accumulate, *values[:2])])  # noqa: C419
        if not (learns and torch.is_grad_enabled()):
            adding.apply((*names, "post"), (*values, accumulate))
            return accumulate
    post = making.apply(names, values if flat else (spikes.flatten(0, -2), *values[1:]))[0]
    post = post if flat else post.view(*spikes.shape[:-1], post.shape[-1])
    check_accumulate(accumulate, post)
    return post if accumulate is None else accumulate.add_(post)


def _model(spikes: Tensor, accumulate: Tensor | None) -> Tensor:
    """What a weight that is a number takes its dtype and device from."""
    expect("spikes", spikes, Tensor)
    if accumulate is None:
        return spikes
    expect("accumulate", accumulate, Tensor)
    return accumulate


@past_default_device
def scatter(
    spikes: Tensor,
    weight: Tensor | float | Matrix,
    indices: Tensor | None = None,
    n_post: int | None = None,
    *,
    binary: bool = True,
    rate: float = 0.01,
    layout: Tensor | None = None,
    ascending: bool = False,
    offsets: Tensor | None = None,
    accumulate: Tensor | None = None,
) -> Tensor:
    """What `spikes` [..., n_pre] send to each of `n_post` targets, in the dtype of `weight`.

    A CSR matrix as `weight` needs no `indices`, `offsets` or `n_post`. The result is added to `accumulate` in place,
    if that is given. If `binary`, any spike but 0 counts as 1, yet derivatives pass through as if it counted in full,
    which is what a surrogate gradient needs. `rate` is the share of neurons that fire: a hint for tuning. `layout` is
    from `prepare`, and is rebuilt in place unless it is known to be that of `indices` as they are. It serves a weight
    for each synapse if the rows of `indices` are `ascending`.
    """
    like = _model(spikes, accumulate)
    if not _is_plain(weight):
        weight, indices, offsets, n_post = _unpack(weight, like, indices, offsets, n_post)
    if n_post is None and accumulate is not None and accumulate.dim():
        n_post = accumulate.shape[-1]
    settings = size("n_post", n_post), bool(binary), as_float("rate", rate)  # type: ignore[arg-type]
    if offsets is None:
        return _spread(_scatter, SCATTER, (spikes, weight, indices, layout, bool(ascending), *settings), accumulate)
    check_beside_offsets(layout)
    return _spread(_csr_scatter, CSR_SCATTER, (spikes, weight, indices, offsets, *settings), accumulate)


@past_default_device
def random_scatter(
    spikes: Tensor,
    weight: Tensor | float,
    n_post: int,
    prob: float,
    *,
    seed: int,
    distinct: bool = False,
    autapses: bool = True,
    binary: bool = True,
    rate: float = 0.01,
    accumulate: Tensor | None = None,
) -> Tensor:
    """`scatter` along the table that `connect` would give, which is never stored."""
    like = _model(spikes, accumulate)
    settings = drawing(n_post, prob, seed, distinct, autapses) | drive(binary, rate)
    values = spikes, _one_weight(weight, like) if is_number(weight) else weight, *settings.values()  # type: ignore[arg-type]
    return _spread(_random_scatter, ("spikes", "weight", *settings), values, accumulate)


@past_default_device
def gather(
    post: Tensor,
    weight: Tensor | float | Matrix,
    indices: Tensor | None = None,
    *,
    layout: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """The transpose of `scatter`: each neuron's weighted sum over its targets in `post` [..., n_post].

    `layout` is as for `scatter`, and serves one weight for all synapses.
    """
    expect("post", post, Tensor)
    if not _is_plain(weight):
        weight, indices, offsets, _ = _unpack(weight, post, indices, offsets, post.shape[-1] if post.dim() else None)
    if autocast_dtype(post) is not None and isinstance(weight, Tensor):
        post = post.to(weight.dtype)
    flat = post.dim() <= 2
    values = post if flat else post.flatten(0, -2), weight, indices
    if offsets is None:
        pre = _gather.apply(("post", "weight", "indices", "layout"), (*values, layout))[0]
    else:
        check_beside_offsets(layout)
        pre = _csr_gather.apply(("post", "weight", "indices", "offsets"), (*values, offsets))[0]
    return pre if flat else pre.view(*post.shape[:-1], pre.shape[-1])


def send(
    spikes: Tensor,
    weight: Tensor | float,
    indices: Tensor,
    delays: Tensor,
    ring: Tensor,
    position: Tensor,
    *,
    offsets: Tensor | None = None,
    binary: bool = True,
    rate: float = 0.01,
) -> None:
    """`scatter` into `ring` [slots, n_post], where each synapse's hit is due in `delays` steps: 0 up to slots - 1.

    `position` is one int32, at first 0, which `receive` moves on. `spikes` and `ring` may both have a leading batch.
    """
    expect("ring", ring, Tensor)
    one = _one_weight(weight, ring) if is_number(weight) else weight  # type: ignore[arg-type]
    _send(spikes, one, indices, delays, ring, position, offsets, **drive(binary, rate))  # type: ignore[arg-type]


def receive(ring: Tensor, position: Tensor, *, accumulate: Tensor | None = None) -> Tensor:
    """Takes the inputs that are due out of the ring, and moves `position` on. They are added to any `accumulate`."""
    making, adding = _receive
    if accumulate is None:
        post: Tensor = making(ring, position)
        return post
    adding(ring, position, accumulate)
    return accumulate


def on_pre(
    spikes: Tensor,
    trace: Tensor,
    weight: Tensor,
    indices: Tensor,
    *,
    offsets: Tensor | None = None,
    gain: float = 1.0,
    low: float = -inf,
    high: float = inf,
    binary: bool = True,
    rate: float = 0.01,
) -> None:
    """Plasticity on `spikes` [n_pre], in place: their synapses gain `gain * trace[target]`, and are clamped."""
    with torch.no_grad():
        _stdp_pre(spikes, trace, weight, indices, offsets, **learning(gain, low, high), **drive(binary, rate))


def on_post(
    spikes: Tensor,
    trace: Tensor,
    weight: Tensor,
    indices: Tensor,
    transposed: Transposed,
    *,
    offsets: Tensor | None = None,
    gain: float = 1.0,
    low: float = -inf,
    high: float = inf,
    binary: bool = True,
    rate: float = 0.01,
) -> None:
    """The same on `spikes` [n_post]: the synapses that reach them gain `gain * trace[source]`.

    It is an error if `transposed` is not what `transpose` makes of `indices` and `offsets` as they are now.
    """
    expect("transposed", transposed, Transposed)
    settings = learning(gain, low, high) | drive(binary, rate)
    with torch.no_grad():
        _stdp_post(spikes, trace, weight, indices, offsets, *transposed, **settings, check_all=False)


def transpose(indices: Tensor, n_post: int, *, offsets: Tensor | None = None) -> Transposed:
    """The synapses by target, for `on_post`. Make it again after an edit of `indices` or `offsets`."""
    expect("indices", indices, Tensor)
    return Transposed(*_transpose(indices, offsets, n_post=size("n_post", n_post)))


def prepare(indices: Tensor, n_post: int) -> Tensor:
    """A layout of a table that seldom changes, which makes a scatter and a gather faster."""
    expect("indices", indices, Tensor)
    layout: Tensor = _prepare(indices, n_post=size("n_post", n_post))
    return layout


def _seed(seed: int | None) -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else as_int("seed", seed)


def connect(
    n_pre: int,
    n_post: int,
    prob: float,
    *,
    seed: int | None = None,
    distinct: bool = False,
    autapses: bool = True,
    device: torch.device | str | None = None,
) -> Tensor:
    """A random int32 table with `floor(n_post * prob)` targets for each neuron, the same on every device.

    With no `seed`, one is drawn from PyTorch's generator for the CPU. Without `autapses`, no row i has the target i.
    """
    rules = drawing(n_post, prob, _seed(seed), distinct, autapses)
    indices: Tensor = _connect(n_pre=size("n_pre", n_pre), **rules, device=device)
    return indices


class FixedProbability(nn.Module):
    """Synapses from each of `n_pre` neurons to a random share `prob` of `n_post`.

    They all start at `weight`, and if `shared` they are one parameter. The table and `n_post` are part of the state.
    If `prepared`, the table gets a layout, which follows its changes. That serves a weight for each synapse if the rows
    are `ascending`: they are then sorted, and must stay so. With no `seed`, one is drawn from PyTorch's generator for
    the CPU, and `reset_parameters` keeps it.
    """

    indices: Tensor
    layout: Tensor | None

    def __init__(
        self,
        n_pre: int,
        n_post: int,
        prob: float,
        weight: float = 1.0,
        *,
        shared: bool = True,
        binary: bool = True,
        rate: float = 0.01,
        seed: int | None = None,
        distinct: bool = False,
        autapses: bool = True,
        prepared: bool = False,
        ascending: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_post, self.binary, self.rate = size("n_post", n_post), bool(binary), as_float("rate", rate)
        self._connect = partial(connect, n_pre, n_post, prob, seed=_seed(seed), distinct=distinct, autapses=autapses)
        self.ascending = bool(ascending)
        self._first_weight = as_float("weight", weight)
        with torch.inference_mode(False):  # so that edits of the table are counted
            self.register_buffer("indices", self._table(device))
            self.register_buffer("layout", prepare(self.indices, n_post) if prepared else None, persistent=False)
        shape = (1,) if shared else self.indices.shape
        self.weight = nn.Parameter(torch.full(shape, self._first_weight, device=device, dtype=dtype))

    def _table(self, device: torch.device | str | None) -> Tensor:
        indices = self._connect(device=device)
        return indices.sort().values if self.ascending else indices

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self._first_weight)
        self.indices.copy_(self._table(self.indices.device))
        self._renew_layout()

    def _renew_layout(self) -> None:
        """At once and in place, since a captured graph may hold it."""
        if self.layout is not None:
            build_layout(self.layout, self.indices, self.n_post)

    def __setattr__(self, name: str, value: Any) -> None:  # noqa: ANN401
        """Another table may have another shape or device."""
        if name == "indices" and self.layout is not None and value is not self.indices:
            self.layout = prepare(value, self.n_post)
        super().__setattr__(name, value)

    def forward(self, spikes: Tensor) -> Tensor:
        weight, indices, layout = member(self, "weight"), member(self, "indices"), member(self, "layout")
        binary, rate, ascending = self.binary, self.rate, self.ascending
        return scatter(
            spikes, weight, indices, self.n_post, binary=binary, rate=rate, layout=layout, ascending=ascending
        )

    def extra_repr(self) -> str:
        return f"{self.indices.shape[0]}, {self.n_post}, n_conn={self.indices.shape[1]}"

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.n_post, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It is only checked, and before anything is loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # noqa: ANN401
        n_post = int(state.setdefault(prefix + "_extra_state", self.get_extra_state()))
        if n_post != self.n_post:
            raise InputError(f"{prefix}indices was saved for n_post={n_post}, but the module has n_post={self.n_post}")
        table = state.get(prefix + "indices")
        if isinstance(table, Tensor) and table.numel() and not is_traced(table):
            for index in map(int, (table if table.is_signed() else table.long()).aminmax()):
                if not -1 <= index < n_post:
                    raise InputError(f"{prefix}indices has {index}; expected -1 or a target below n_post={n_post}")
        super()._load_from_state_dict(state, prefix, *rest)
        self._renew_layout()
