"""The resolution gate's rules on a flow's structure: how its steps, checks and inputs fit."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Union

from attrs import frozen

from affidavit.contracts.names import RESERVED
from affidavit.contracts.plans.manifest import Manifest, Port
from affidavit.contracts.plans.plan import Node
from affidavit.contracts.plans.program import Function, Parameter, Role
from affidavit.contracts.plans.step_kinds import CONTRACT_TYPES
from affidavit.contracts.refusals import Problem, suggestion
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.typecheck import assignable
from affidavit.contracts.vocabulary import StepKind

_MAX_SUGGESTIONS = 25
_MAX_CYCLE_SHOWN = 20


class Suggestions:
    """Near misses for one refusal. Each costs a pass over all names, so only the first get one."""

    def __init__(self) -> None:
        self._left = _MAX_SUGGESTIONS

    def __call__(self, word: str, known: Iterable[str]) -> str:
        self._left -= 1
        return suggestion(word, known) if self._left >= 0 else ""


@frozen
class _Consumer:
    """A parameter that takes a value, and its step or check, in a message's words."""

    owner: str
    parameter: Parameter


@frozen(kw_only=True)
class FlowInput:
    port: Port
    annotations: tuple[Any, ...]
    """Each distinct type that a consumer asks for. A value must fit them all."""
    taken_by: str


@frozen(kw_only=True)
class Wiring:
    """How a flow's parts connect. `order` holds only if there are no problems."""

    order: tuple[Node, ...]
    inputs: Mapping[str, FlowInput]
    types: Mapping[str, Any]
    problems: tuple[Problem, ...]


def wire(manifest: Manifest, steps: Sequence[Function], checks: Sequence[Function]) -> Wiring:
    """`steps` and `checks` are the functions of the manifest's, in the same order."""
    suggest = Suggestions()
    returns = {spec.id: step.returns for spec, step in zip(manifest.steps, steps, strict=True)}
    owners = [
        *((f"step {s.id!r}", step) for s, step in zip(manifest.steps, steps, strict=True)),
        *((f"check {c.name!r}", check) for c, check in zip(manifest.checks, checks, strict=True)),
    ]
    consumers = _consumers(owners, Role.VALUE)
    parents = _parents(manifest)
    order, cycles = _ordered(parents)
    inputs = {
        name: _input(name, consumers[name]) for name in sorted(consumers) if name not in returns
    }
    types = {name: _union(wanted.annotations) for name, wanted in inputs.items()}
    for name, returned in returns.items():
        types[name] = _union(_annotations(consumers.get(name, ()))) if returned is Any else returned
    for spec in manifest.steps:
        if spec.kind in CONTRACT_TYPES and spec.kind is not StepKind.STEP:
            types[spec.id] = Union[types[spec.id], CONTRACT_TYPES[spec.kind]]  # noqa: UP007
    return Wiring(
        order=tuple(Node(step, parents[step]) for step in order),
        inputs=MappingProxyType(inputs),
        types=MappingProxyType(types),
        problems=(
            *_emptiness(manifest),
            *_duplicates(manifest),
            *_reserved(manifest),
            *map(_cycle, cycles),
            *_unknown_steps(manifest, _consumers(owners, Role.CALLS), suggest),
            *_unknown_tools(manifest, suggest),
            *_unknown_checks(manifest, suggest),
            *_mismatches(returns, consumers),
            *_unknown_hidden_inputs(manifest, inputs, suggest),
        ),
    )


def _consumers(owners: Iterable[tuple[str, Function]], role: Role) -> dict[str, list[_Consumer]]:
    consumers: dict[str, list[_Consumer]] = {}
    for owner, function in owners:
        for parameter in function.parameters:
            if parameter.role is role:
                consumers.setdefault(parameter.name, []).append(_Consumer(owner, parameter))
    return consumers


def _parents(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    parents: dict[str, tuple[str, ...]] = {step.id: () for step in manifest.steps}
    for step in manifest.steps:
        named = {*parents[step.id], *step.needs, *(port.name for port in step.takes)}
        parents[step.id] = tuple(sorted(name for name in named if name in parents))
    return parents


def _ordered(parents: Mapping[str, Sequence[str]]) -> tuple[list[str], list[list[str]]]:
    """Every id after its parents, otherwise as given, and the cycles met on the way.

    In a cycle each id waits for the next, and the last for the first. Cycles that close on a
    step of an earlier one are left out, so that one tangle isn't reported many times.
    """
    done: dict[str, None] = {}
    cycles: list[list[str]] = []
    tangled: set[str] = set()
    for start in parents:
        if start in done:
            continue
        path, depth, pending = [start], {start: 0}, [iter(parents[start])]
        while path:
            parent = next(pending[-1], None)
            if parent is None:
                pending.pop()
                del depth[path[-1]]
                done[path.pop()] = None
            elif parent in depth:
                if parent not in tangled and path[-1] not in tangled:
                    cycles.append(path[depth[parent] :])
                    tangled.update(cycles[-1])
            elif parent not in done:
                depth[parent] = len(path)
                path.append(parent)
                pending.append(iter(parents[parent]))
    return list(done), cycles


def _annotations(consumers: Iterable[_Consumer]) -> tuple[Any, ...]:
    # Annotations need not be hashable, and their order must not follow that of declaration.
    distinct: list[Any] = []
    for consumer in consumers:
        annotation = consumer.parameter.annotation
        if annotation is not Any and annotation not in distinct:
            distinct.append(annotation)
    return tuple(sorted(distinct, key=describe))


def _union(annotations: tuple[Any, ...]) -> Any:
    if len(annotations) > 1:
        return Union[annotations]  # noqa: UP007
    return annotations[0] if annotations else Any


def _input(name: str, consumers: Sequence[_Consumer]) -> FlowInput:
    annotations = _annotations(consumers)
    requiring = [consumer for consumer in consumers if consumer.parameter.required]
    text = " | ".join(map(describe, annotations or (Any,)))
    return FlowInput(
        port=Port(name, text, bool(requiring)),
        annotations=annotations,
        taken_by=(requiring or consumers)[0].owner,
    )


def _emptiness(manifest: Manifest) -> Iterator[Problem]:
    if not manifest.steps:
        yield Problem("flow.empty", f"Flow {manifest.name!r} has no steps. Declare at least one.")


def _reserved(manifest: Manifest) -> Iterator[Problem]:
    for step in manifest.steps:
        if step.id.startswith(RESERVED):
            message = (
                f"Step id {step.id!r} begins with one of {', '.join(RESERVED)}. Choose another."
            )
            yield Problem("name.invalid", message)


def _repeated(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    return ((name, count) for name, count in Counter(names).items() if count > 1)


def _duplicates(manifest: Manifest) -> Iterator[Problem]:
    for what, key, names in (
        ("steps", "id", [step.id for step in manifest.steps]),
        ("checks", "name", [check.name for check in manifest.checks]),
        ("guards", "name", [guard.name for guard in manifest.guards]),
        ("datasets", "id", [dataset.id for dataset in manifest.datasets]),
    ):
        for name, count in _repeated(names):
            yield Problem(
                "id.duplicate", f"{count} {what} have the {key} {name!r}. Give each its own {key}."
            )
    for step in manifest.tool_users:
        if len(step.tools) > 1:
            for name, count in _repeated(tool.name for tool in step.tools):
                yield Problem(
                    "tool.duplicate",
                    f"Step {step.id!r} has {count} tools named {name!r}. Give each its own name.",
                )


def _cycle(steps: Sequence[str]) -> Problem:
    shown = [*steps, steps[0]]
    if len(steps) > _MAX_CYCLE_SHOWN:
        shown[_MAX_CYCLE_SHOWN - 1 : -2] = [f"({len(steps) - _MAX_CYCLE_SHOWN} more)"]
    advice = (
        "A step can't take or need its own output: if an input was meant, rename one of the two."
        if len(steps) == 1
        else "Each waits for the next: remove one of these parameters or needs."
    )
    return Problem("step.cycle", f"Steps form a cycle: {' -> '.join(shown)}. {advice}")


def _unknown_steps(
    manifest: Manifest, calls_consumers: Mapping[str, Sequence[_Consumer]], suggest: Suggestions
) -> Iterator[Problem]:
    ids = {step.id for step in manifest.steps}
    mentions = [
        *((f"Step {s.id!r} needs", n) for s in manifest.steps for n in s.needs if n not in ids),
        *(
            (f"In {consumer.owner}, af.Calls asks for the calls of", name)
            for name, consumers in calls_consumers.items()
            for consumer in consumers
        ),
        *(("The policy's checked_steps has", name) for name in manifest.policy.checked_steps),
    ]
    for mention, name in mentions:
        if name not in ids:
            yield Problem(
                "step.unknown", f"{mention} {name!r}, but no step has that id.{suggest(name, ids)}"
            )


def _unknown_tools(manifest: Manifest, suggest: Suggestions) -> Iterator[Problem]:
    tools = [tool for step in manifest.tool_users for tool in step.tools]
    granted = {each.name for tool in tools for each in (tool, tool.undo) if each}
    for guard in manifest.guards:
        for name in guard.tools:
            if name not in granted:
                yield Problem(
                    "tool.unknown",
                    f"Guard {guard.name!r} guards {name!r}, but no step has a tool of that name."
                    + suggest(name, granted),
                )


def _unknown_checks(manifest: Manifest, suggest: Suggestions) -> Iterator[Problem]:
    declared = {check.name for check in manifest.checks}
    for name in (*manifest.policy.required_checks, *manifest.policy.advisory_checks):
        if name not in declared:
            yield Problem(
                "check.unknown",
                f"The policy names the check {name!r}, but the flow has none of that name."
                + suggest(name, declared),
            )


def _unknown_hidden_inputs(
    manifest: Manifest, inputs: Mapping[str, FlowInput], suggest: Suggestions
) -> Iterator[Problem]:
    for name in (*manifest.flow_inputs, *manifest.secret_inputs):
        if name not in inputs:
            yield Problem(
                "input.unknown",
                f"The flow's visibility names {name!r}, which is not an input. A step's is set "
                f"with flow.step(visibility=).{suggest(name, inputs)}",
            )


def _mismatches(
    returns: Mapping[str, Any], consumers: Mapping[str, Sequence[_Consumer]]
) -> Iterator[Problem]:
    for name, given in returns.items():
        for consumer in consumers.get(name, ()):
            wanted = consumer.parameter.annotation
            if given is not wanted and not assignable(given, wanted):
                yield Problem(
                    "type.mismatch",
                    f"Step {name!r} returns {describe(given)}, but {consumer.owner} takes it as "
                    f"{describe(wanted)}. Change one of the two annotations.",
                )
