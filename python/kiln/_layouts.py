"""Keeps the layouts of `kiln.event` true to their tables.

All this runs beneath the dispatcher. So it sees real tensors in a compiled or exported program too, and no
dispatch mode sees it.
"""

import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage

from kiln._caches import has_version, is_capturing
from kiln._errors import InputError
from kiln._forms import Values, after, before, learn_and_run
from kiln._outlines import Names
from kiln._pytorch import is_traced, version


class Stamp(NamedTuple):
    """What a layout was built from."""

    n_post: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: ref[UntypedStorage]  # since another table may come to have the same address
    table_version: tuple[int, int] | None
    own_version: tuple[int, int] | None


# By the layout's memory. A layout that was copied, moved or loaded has none.
stamps: WeakKeyDictionary[UntypedStorage, Stamp] = WeakKeyDictionary()


def stamp_of(layout: Tensor, indices: Tensor, n_post: int) -> Stamp:
    versions = (version(tensor) if has_version(tensor) else None for tensor in (indices, layout))
    return Stamp(n_post, indices.shape, indices.stride(), ref(indices.untyped_storage()), *versions)


def stamp(layout: Tensor, indices: Tensor, n_post: int) -> None:
    if not is_capturing(layout):  # a graph has yet to run it
        stamps[layout.untyped_storage()] = stamp_of(layout, indices, n_post)


def build_layout(layout: Tensor, indices: Tensor, n_post: int) -> None:
    if not is_traced(layout):
        stamps.pop(layout.untyped_storage(), None)
        learn_and_run("event.prepare", ("indices", "n_post", "layout"), (indices, n_post, layout), saves=False)
        stamp(layout, indices, n_post)


def current_layout(layout: Tensor, indices: Tensor, n_post: int) -> Tensor | None:
    """The layout, rebuilt if need be. A table that does not count its edits must do without."""
    found, wanted = stamps.get(layout.untyped_storage()), stamp_of(layout, indices, n_post)
    if found and found.own_version == wanted.own_version and (found.n_post, found.shape) != (n_post, indices.shape):
        made_for = f"a table of shape {list(found.shape)} and n_post={found.n_post}"
        raise InputError(f"layout was made for {made_for}; expected one for {list(indices.shape)} and n_post={n_post}")
    if wanted.table_version is None:
        return None
    if found != wanted:
        build_layout(layout, indices, n_post)
    return layout


def n_post_of(problem: str, arguments: dict[str, Any]) -> int:
    """A tangent's call has it in its problem, and one that is given `post` in that."""
    written = re.search(r'\sn_post="?(\d+)', problem, re.IGNORECASE)
    if written:
        return int(written[1])
    post = arguments.get("post")
    return post.shape[-1] if isinstance(post, Tensor) else int(arguments.get("n_post", 0))


def before_reading(problem: str, names: Names, values: Values) -> Values:
    at = names.index("layout") if "layout" in names else None
    if at is None or not isinstance(values[at], Tensor) or is_traced(values[at]):
        return values
    arguments = dict(zip(names, values, strict=True))
    if not isinstance(indices := arguments.get("indices"), Tensor):
        return values  # which the library refuses
    return *values[:at], current_layout(values[at], indices, n_post_of(problem, arguments)), *values[at + 1 :]


def after_prepare(problem: str, names: Names, values: Values, outputs: list[Tensor]) -> None:
    arguments = dict(zip(names, values, strict=True))
    stamp(outputs[0] if outputs else arguments["layout"], arguments["indices"], n_post_of(problem, arguments))


before["event.scatter"] = before["event.gather"] = before_reading
after["event.prepare"] = after_prepare
