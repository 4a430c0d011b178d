"""The process's options, and the contexts that are opened with them on first need."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kiln import _native
from kiln._errors import InputError

Path = str | os.PathLike[str]

T = TypeVar("T")

HOST = -1
MODES = None, "tune", "nearest", "frozen", "background"  # as kiln_mode numbers them


@dataclass(frozen=True)
class Options:
    mode: str | None = None
    database: str | None = None
    shipped: str = ""
    op_path: str = ""
    tune_seconds: float = 0
    validate: bool | None = None
    deterministic: bool = False
    host: str = "cpu"
    tuning: bool = False  # contexts open in the background mode, but keys stay those of `mode`

    def swaps(self) -> bool:
        """Whether a key's config may change while the program runs."""
        return (self.mode or os.environ.get("KILN_MODE") or "background").lower() == "background"

    def open(self, gpu: int, lender: int) -> object:
        return self.open_on(self.host if gpu == HOST else f"cuda:{gpu}", lender, validates=gpu == HOST)

    def open_on(self, device: str, lender: int = 0, validates: bool = False) -> object:
        validate = validates if self.validate is None else self.validate
        files = self.database, self.shipped, self.op_path
        mode = MODES.index("background" if self.tuning else self.mode)
        return _native.open_context(device, lender, *files, self.tune_seconds, mode, validate, self.deterministic, log)


@dataclass(frozen=True)
class Stats:
    """How many sources were compiled, and how many configs timed."""

    compiled: int
    timed: int


def counted(open_contexts: Sequence[object], before: Stats) -> Stats:
    counts = [_native.stats(context) for context in open_contexts]
    return Stats(before.compiled + sum(n for n, _ in counts), before.timed + sum(n for _, n in counts))


class Memo(dict[Any, T]):
    """What has been learnt under the present options. A problem may change with every call, so it is bounded."""

    MOST = 4096

    def remember(self, key: object, value: T) -> T:
        if len(self) >= self.MOST:
            self.clear()
        return self.setdefault(key, value)


class Contexts(dict[tuple[int, int], object]):
    """By the number of a GPU, and by who lends memory: nobody (0), the tensors' framework (1) or XLA (2).

    Each is closed once neither this nor a call holds it.
    """

    options = Options()
    closed = Stats(0, 0)  # the counts of those that are no longer here

    followers: list[Callable[[], object]] = []  # each forgets what depends on the options or the contexts

    def memo(self) -> Memo[Any]:
        memo: Memo[Any] = Memo()
        self.followers.append(memo.clear)
        return memo

    def clear(self) -> None:
        super().clear()
        for forget in self.followers:
            forget()

    def retire(self, *others: object) -> None:
        """Has the next calls choose their configs afresh. The counts go on, with those of the `others`."""
        self.closed = counted([*self.values(), *others], self.closed)
        self.clear()

    def __missing__(self, place: tuple[int, int]) -> object:
        options = self.options
        context = self.setdefault(place, options.open(*place))
        if options is not self.options:  # another thread has called `configure` meanwhile
            self.pop(place, None)
        return context


contexts = Contexts()
written: Memo[int] = contexts.memo()  # by a problem and its arguments' names: a bit for each that is written


def log(level: int, message: str) -> None:
    logging.getLogger("kiln").log(logging.INFO if level else logging.WARNING, "%s", message)


def joined(paths: Path | Sequence[Path]) -> str:
    return os.fspath(paths) if isinstance(paths, str | os.PathLike) else ":".join(joined(path) for path in paths)


def configure(
    *,
    mode: Literal["tune", "nearest", "frozen", "background"] | None = None,
    database: Path | None = None,
    shipped: Path | Sequence[Path] = (),
    op_path: Path | Sequence[Path] = (),
    tune_seconds: float = 0,
    validate: bool | None = None,
    deterministic: bool = False,
    host: str = "cpu",
) -> None:
    """Replaces all options for the calls that follow. They are those of `kiln_options`, and these:

    `validate` by default checks the data of host tensors, but not of a GPU's, where it must wait for the answer.
    `host` is the device for host tensors: "cpu", "sim" or "sim:sm_80".
    """
    if mode not in MODES:
        raise InputError(f"unknown mode {mode!r}; expected tune, nearest, frozen or background")
    if host and not host.lower().startswith(("cpu", "sim")):
        raise InputError(f"host is {host!r}; expected cpu, sim or sim:sm_NN")
    path = None if database is None else os.fspath(database)
    options = Options(mode, path, joined(shipped), joined(op_path), tune_seconds, validate, deterministic, host)
    first = options.open(HOST, False)  # which refuses bad ones while the old are still in place
    contexts.options, contexts.closed = options, Stats(0, 0)
    contexts.clear()
    contexts[HOST, False] = first


def synchronize() -> None:
    """Waits for every stream of every GPU that Kiln has used, and raises any bad data that a kernel has reported."""
    _native.synchronize()


def stats() -> Stats:
    """How many sources were compiled and how many configs timed, since the start or `configure`."""
    return counted(list(contexts.values()), contexts.closed)
