"""Gradients, tangents and mapped calls, from what an op declares. Both frameworks' bindings take these rules."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add
from types import ModuleType
from typing import Any, NamedTuple

from kiln._outlines import Names, outline_of
from kiln._signatures import Arguments, Call, Extents, Signature, Step

Array = Any  # a framework's
Run = Callable[[str, Arguments], Any]  # calls a problem, and gives its outputs in order

TANGENT = "tangent_"  # before an input's name, where a dual op takes its tangent
ASKED = "@"  # the source of True, by which a step asks for an optional output


class Stage(NamedTuple):
    """A step as a plan takes it."""

    problem: str
    names: Names
    sources: Names  # of the values that go by those
    destinations: list[str | None]


class Plan(NamedTuple):
    """The part of a gradient that some inputs need."""

    stages: list[Stage]
    reads: Names  # of the forward call's tensors and hints
    lacks: Names  # the inputs for which there is none
    takes: dict[str, str]  # the outputs whose gradients any step can take, and the names of those
    requires: dict[str, int]  # the gradients that a step cannot do without, and their outputs' places
    sizes: dict[str, Callable[[Extents], Any]]
    results: list[str | None]


def plan_for(signature: Signature, wanted: Names) -> Plan:
    if (plan := signature.memo.get(wanted)) is None:
        plan = signature.memo[wanted] = make_plan(signature, wanted)
    return plan


def stage_of(signature: Signature, step: Step, made: Mapping[str, str]) -> Stage:
    asked = {own: True for own in made if own in step.optional}
    sources = step.inputs | {name: name for name in step.scalars if name in signature.scalars}
    sources |= {own: f"@{name}" for own, name in step.sizes.items()} | dict.fromkeys(asked, ASKED)
    destinations = [made.get(own) for own in outline_of(step.problem).results(asked)]
    return Stage(step.problem, tuple(sources), tuple(sources.values()), destinations)


def make_plan(signature: Signature, wanted: Names) -> Plan:
    results = [None if name in signature.redundant else f"grad_{name}" for name in wanted]
    places = {f"grad_{name}": at for at, name in enumerate(signature.output_names)}
    needed, stages = {name for name in results if name}, []
    sizes: dict[str, Callable[[Extents], Any]] = {}
    requires: dict[str, int] = {}
    for step in reversed(signature.steps):
        if made := {own: name for own, name in step.outputs.items() if name in needed}:
            stages.append(stage_of(signature, step, made))
            requires = {name: at for name, at in requires.items() if name not in made.values()}
            requires |= {it: places[it] for own, it in step.inputs.items() if it in places and own not in step.optional}
            sizes |= {f"@{name}": signature.reader(name) for name in step.sizes.values()}
            needed = needed - {*made.values()} | {*step.inputs.values()}
    reads = tuple(sorted(name for name in needed if name not in results and name not in places))
    lacks = tuple(name for name, result in zip(wanted, results, strict=True) if result in needed)
    taken = {name for step in signature.steps for name in step.inputs.values()}
    takes = {name: f"grad_{name}" for name in signature.output_names if f"grad_{name}" in taken}
    return Plan(stages[::-1], reads, lacks, takes, requires, sizes, results)


def takes_tangents(signature: Signature) -> bool:
    return signature.dual and any(name.startswith(TANGENT) for name in signature.inputs)


def no_gradient(signature: Signature, name: str) -> NotImplementedError:
    if takes_tangents(signature):
        return NotImplementedError(f"{signature.op} has no third derivative")
    if any(given.startswith("grad_") for given in signature.inputs):
        return NotImplementedError(f"{signature.op} has no gradient, so there is no second derivative")
    return NotImplementedError(f"{signature.op} has no gradient for {name}; detach that, or turn gradients off")


def gradients(
    call: Call,
    saved: Mapping[str, Any],
    given: Mapping[str, Array],
    wanted: Names,
    run: Run,
    zeros: Callable[[list[int], str], Array],
) -> list[Array]:
    """Those of the `wanted` inputs, from those `given` for some outputs. `saved` has scalars and the plan's reads."""
    signature = call.signature
    stages, _, lacks, takes, requires, sizes, results = plan_for(signature, wanted)
    known: dict[str | None, Any] = {ASKED: True}
    known.update(saved.items())
    for name in lacks:
        raise no_gradient(signature, name)
    for name, gradient in given.items():
        if name not in takes:
            raise no_gradient(signature, f"its output {name}")
        known[takes[name]] = gradient
    for name, at in requires.items():
        if name not in known:
            known[name] = zeros(call.shapes()[at], signature.outputs[at].dtype)
    for name, read in sizes.items():
        known[name] = read(call.extents)
    for problem, names, sources, destinations in stages:
        made = run(problem, dict(zip(names, map(known.get, sources), strict=True)))
        known.update(zip(destinations, made, strict=True))
    return [name and known[name] for name in results]


def tangents(call: Call, arguments: Arguments, given: Mapping[str, Array], run: Run) -> list[Array]:
    """Those of the outputs, from those `given` for some inputs: by the product rule a call for each, or else one."""
    signature, outline = call.signature, outline_of(call.signature.problem)
    if signature.dual and not given.keys() <= signature.linear.keys():
        return dual_call(signature, arguments, given, run)
    for name in given:
        if name not in signature.linear:
            raise NotImplementedError(f"{signature.op} has no forward-mode derivative for {name}")
    kept = {name: x for name, x in arguments.items() if name not in outline.settings or name in outline.dynamic}
    terms = [run(signature.linear[name], kept | {name: tangent}) for name, tangent in given.items()]
    return [reduce(add, parts) for parts in zip(*terms, strict=True)]


def dual_call(signature: Signature, arguments: Arguments, given: Mapping[str, Array], run: Run) -> list[Array]:
    """A call that has tangents already is linear in those."""
    prefix = "" if takes_tangents(signature) else TANGENT
    moves = {prefix + name: move for name, move in given.items() if name not in signature.redundant}
    if not moves or not all(name.startswith(TANGENT) for name in moves):
        raise NotImplementedError(f"{signature.op} has no forward-mode derivative of a tangent, or of saved work alone")
    dropped = {*signature.redundant, *(name for name in arguments if name.startswith(TANGENT))}
    kept = {name: x for name, x in arguments.items() if name not in dropped and is_argument(signature, name)}
    return list(run(signature.problem, kept | moves))


def folded(
    signature: Signature, size: int, arguments: Arguments, axes: Mapping[str, int], run: Run, library: ModuleType
) -> tuple[list[Array], list[int]] | None:
    """`size` calls as one, within the op's own batch: the outputs and their mapped axes, if it can hold them."""
    batched = {name: slot.batch_axis for name, slot in signature.inputs.items() if slot.batch_axis is not None}
    if not batched or not axes.keys() <= batched.keys():
        return None
    merged, rows = dict(arguments), 0
    move = getattr(library, "movedim", None) or library.moveaxis  # which PyTorch's nested vmap cannot take
    for name, at in batched.items():
        x = arguments[name]
        x = move(x, axes[name], at) if name in axes else x.reshape(*x.shape[:at], 1, *x.shape[at:])
        x = library.broadcast_to(x, (*x.shape[:at], size, *x.shape[at + 1 :]))
        if not signature.lacks_batch:
            rows = x.shape[at + 1]
            x = x.reshape(*x.shape[:at], size * rows, *x.shape[at + 2 :])
        merged[name] = x
    places = [slot.batch_axis or 0 for slot in signature.outputs[: signature.shown]]
    outputs = list(run(signature.problem, {name: x for name, x in merged.items() if is_argument(signature, name)}))
    if not signature.lacks_batch:
        outputs = [
            y.reshape(*y.shape[:at], size, rows, *y.shape[at + 1 :]) for y, at in zip(outputs, places, strict=True)
        ]
    return outputs, places


def is_argument(signature: Signature, name: str) -> bool:
    """Whether it is passed at run time, and is no setting in the signature's problem."""
    return name in signature.sizes or name not in outline_of(signature.problem).settings
