"""Tuning on purpose: a workload, all that a step of a model needs, or what the background mode has pending."""

import pathlib
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Literal

from kiln import _native, db
from kiln._contexts import Path, contexts
from kiln._errors import InputError
from kiln._progress import Bar, Progress, table
from kiln._reports import Report, Workload, flags, load, reported

EFFORTS = None, "quick", "normal", "exhaustive"  # as kiln_effort numbers them
NO_TIME = 1e-12  # in seconds, where 0 would be no limit

Effort = Literal["quick", "normal", "exhaustive"]
Observer = Callable[[Progress], object]


def relay(progress: Observer | None) -> Callable[..., object]:
    """The library's callback. It is needed with no observer too, for Python to notice Ctrl-C."""
    return lambda *fields: progress and progress(Progress(*fields))


def effort_number(effort: str | None) -> int:
    if effort not in EFFORTS:
        raise InputError(f"unknown effort {effort!r}; expected quick, normal or exhaustive")
    return EFFORTS.index(effort)


def await_jax() -> None:
    """Its calls may have yet to run, on any backend. One that has failed is left for whoever reads its result."""
    if "kiln.jax" not in sys.modules:
        return
    from jax import live_arrays
    from jax.extend.backend import backends

    for array in chain.from_iterable(map(live_arrays, backends())):
        with suppress(RuntimeError):
            array.block_until_ready()


def wait(*, effort: Effort | None = None, seconds: float = 0, progress: Observer | None = None) -> Report:
    """Finishes the tuning that is pending, on every device. The report has the `problems` of all keys served so far."""
    await_jax()
    number, began, stopped, reports = effort_number(effort), time.monotonic(), False, []

    def observe(now: Progress) -> bool:
        nonlocal stopped
        stopped = stopped or bool(progress and progress(now))
        return stopped

    for place, context in list(contexts.items()):
        left = max(began + seconds - time.monotonic(), NO_TIME) if seconds > 0 else seconds
        reports.append(reported(_native.wait(context, place, (number, 0, left, 0, 1, relay(observe)))))
    rows = [row | {"device": report["device"]} for report in reports for row in report["problems"]]
    return {"problems": rows} | {name: sum(report[name] for report in reports) for name in ("left", "seconds")}


def tune_step(step: Callable[[], object], effort: Effort, seconds: float, progress: Observer | None) -> Report:
    options = contexts.options
    contexts.options = replace(options, tuning=True)
    contexts.retire()
    try:
        _results = step()  # JAX can be waited for only while they live
        if progress:
            return wait(effort=effort, seconds=seconds, progress=progress)
        with Bar() as bar:
            report = wait(effort=effort, seconds=seconds, progress=bar)
        print(table(report), file=sys.stderr)
        return report
    finally:
        contexts.options = options
        if options.database != "" or not options.swaps():  # else only these contexts have the winners
            contexts.retire()


def tune(
    workload: Workload | Callable[[], object] | None = None,
    *,
    effort: Effort | None = None,
    seconds: float = 0,
    misses: bool = False,
    stale: bool = False,
    force: bool = False,
    dry_run: bool = False,
    shard: tuple[int, int] = (0, 1),
    progress: Observer | None = None,
    device: str = "cuda",
    write_workload: Path | None = None,
    export: Path | None = None,
) -> Report:
    """Searches each key that is not done, and stores the winners in the database, where later calls find them.

    The workload is a problem, several, or the `Path` of a file of them. It may also be a function, such as a step of
    training: that is run once, and all that it needs is tuned, by default at the quick effort.
    `progress` stops the tuning by returning true.
    A function's problems can go to the file `write_workload`, and their winners and binaries to the shipped `export`.
    """
    number = effort_number(effort)
    chosen = flags(misses=misses, stale=stale, force=force, dry_run=dry_run)
    if callable(workload):
        given = {"misses": misses, "stale": stale, "force": force, "dry_run": dry_run, "shard": shard != (0, 1)}
        given |= {"device": device != "cuda", "exhaustive effort": effort == "exhaustive"}
        if refused := [name for name, is_given in given.items() if is_given]:
            raise InputError(f"a function is tuned where it runs, so it takes no {refused[0]}")
        report = tune_step(workload, effort or "quick", seconds, progress)
        problems = list(dict.fromkeys(row["problem"] for row in report["problems"]))
        if (write_workload or export) and not problems:
            raise InputError("the function ran no kernel of Kiln's, so there is nothing to write")
        if write_workload:
            pathlib.Path(write_workload).write_text("".join(f"{problem}\n" for problem in problems), encoding="utf-8")
        if export:
            db.export(export, problems, binaries=True)
        return report
    if write_workload or export:
        raise InputError("write_workload and export are for a function; kiln.db.export takes a workload")
    context = contexts.options.open_on(device)
    try:
        options = number, chosen, seconds, *shard, relay(progress)
        return reported(_native.tune(context, load(context, workload), options))
    finally:
        contexts.retire(context)
