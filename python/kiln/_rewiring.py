"""Has plasticity check all of a transpose when its wiring changes. Like the layouts, it is beneath the dispatcher."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage

from kiln._caches import has_version, is_capturing
from kiln._forms import Values, after, before
from kiln._outlines import Names
from kiln._pytorch import is_traced, version

Edition = list[tuple[ref[UntypedStorage], tuple[int, int] | None]]

# By the memory of `places`: the wiring with which all its entries were last compared.
compared: WeakKeyDictionary[UntypedStorage, Edition] = WeakKeyDictionary()


def edition_of(arguments: dict[str, Any]) -> Edition:
    wiring = [x for name in ("indices", "offsets") if isinstance(x := arguments.get(name), Tensor)]
    return [(ref(x.untyped_storage()), version(x) if has_version(x) else None) for x in wiring]


def note_compared(places: Tensor, arguments: dict[str, Any]) -> None:
    if not is_capturing(places):
        compared[places.untyped_storage()] = edition_of(arguments)


def after_transpose(problem: str, names: Names, values: Values, outputs: list[Tensor]) -> None:
    arguments = dict(zip(names, values, strict=True))
    note_compared(outputs[-1] if outputs else arguments["places"], arguments)


def before_stdp_post(problem: str, names: Names, values: Values) -> Values:
    """Sets `check_all` if the wiring is new, was edited or keeps no count of edits. A graph would repeat that."""
    arguments = dict(zip(names, values, strict=True))
    places = arguments.get("places")
    if "check_all" not in arguments or not isinstance(places, Tensor) or is_traced(places) or is_capturing(places):
        return values
    edition = edition_of(arguments)
    if all(counted for _, counted in edition) and compared.get(places.untyped_storage()) == edition:
        return values
    return tuple(True if name == "check_all" else value for name, value in zip(names, values, strict=True))


def after_stdp_post(problem: str, names: Names, values: Values, outputs: list[Tensor]) -> None:
    arguments = dict(zip(names, values, strict=True))
    if arguments.get("check_all"):
        note_compared(arguments["places"], arguments)


after["event.transpose"] = after_transpose
before["event.stdp_post"], after["event.stdp_post"] = before_stdp_post, after_stdp_post
