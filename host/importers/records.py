"""Turning observed steps into the events and payloads of a run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from types import GenericAlias
from typing import Any

from attrs import evolve

from affidavit.actors.redaction import public_name
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.limits import Limits
from affidavit.contracts.names import composed
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.program import Program, Tool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.arguments import annotations_of
from affidavit.contracts.record.calls import call_id
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.values.schemas import schema_of
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Cut, Effect
from affidavit.flows.documents import unquoted
from affidavit.importers.fields import located
from affidavit.importers.observations import (
    EPOCH,
    NOT_REPORTED,
    Gaps,
    Observation,
    ObservedCall,
    ObservedStep,
)
from affidavit.importers.tool_names import TURNS, stem

Timed = tuple[e.Event, int]

_ANY_STEP = ""


def _microseconds(at: datetime | None) -> int | None:
    return None if at is None else (at - EPOCH) // timedelta(microseconds=1)


def _times(step: ObservedStep) -> list[int]:
    parts: list[ObservedStep | ObservedCall] = [step, *step.calls]
    given = (at for part in parts for at in (part.started_at, part.ended_at))
    return [at for at in map(_microseconds, given) if at is not None]


class Recording:
    """Builds the events of one observed run, with redacted payloads. It stores nothing."""

    def __init__(self, program: Program, redactor: Redactor, limits: Limits, gaps: Gaps) -> None:
        self.payloads: dict[Ref, Payload] = {}
        self.content: list[object] = []
        """What was reported, without the order of keys or the time of import."""
        self.unread: list[e.Unread] = []
        self._program = program
        self._redactor = redactor
        self._limits = limits
        self._gaps = gaps
        self._occurrences = Counter[tuple[str, str, str]]()
        self._specs = {step.id: step for step in program.plan.manifest.steps}
        self._tools = {
            (owner, composed(name)): granted.tool
            for step, tools in reversed(list(program.tools.items()))
            for name, granted in tools.items()
            for owner in (step, _ANY_STEP)
        }
        self._stems = {stem(name) for _, name in self._tools}

    def events(self, steps: Sequence[ObservedStep], now_us: int) -> list[Timed]:
        """In order of time. An event with no time of its own bears that of the one before it."""
        clock = min((at for step in steps for at in _times(step)), default=now_us)
        events: list[Timed] = []
        for step in steps:
            public_name(self._redactor, "a step's id", step.id)
            with located(f"step {step.id!r}"):
                events += self._step(step, clock)
            clock = events[-1][1]
        return sorted(events, key=lambda timed: timed[1])

    def fitted(self, value: Any, annotation: Any, place: str) -> Any:
        """Plain data as the class that the flow's rules expect, where it can be one."""
        if not mismatch(value, annotation):
            return value
        with suppress(Refusal):
            return structure(value, annotation)
        self._gaps.add("A value doesn't fit the type that the flow declares", place)
        return value

    def note_other_spans(self, names: Iterable[str], steps: Sequence[ObservedStep]) -> None:
        """An app's own call of a tool may be traced as a plain function is."""
        called = {stem(call.tool) for step in steps for call in step.calls}
        declared = {
            stem(name): name
            for (_, name), tool in self._tools.items()
            if tool.spec.effect is not Effect.MODEL
        }
        for each in sorted(set(map(stem, names)) & declared.keys() - called):
            self._gaps.add_unread(declared[each], "A span that is no tool's has a tool's name")

    def add_unread(self, reason: str, call: str = "") -> None:
        payload = self._redactor.pack(detail_of(reason))
        self.payloads[payload.ref] = payload
        self.unread.append(e.Unread(payload.ref, call))

    def _step(self, step: ObservedStep, clock: int) -> list[Timed]:
        times = _times(step)
        self.content.append([step.id, str(times), len(step.calls)])
        first = step.started_at or (step.calls[0].started_at if step.calls else None)
        clock = min(times) if first else min([clock, *times])
        events: list[Timed] = [(self._started(step.id), clock)]
        for number, call in enumerate(step.calls, start=1):
            start, end = _microseconds(call.started_at), _microseconds(call.ended_at)
            if start is None:
                start = clock if end is None else min(clock, end)
            clock = start if end is None else end
            with located(f"call {number}"):
                events += zip(self._call(step.id, call, number), (start, clock), strict=True)
        return [*events, (self._ended(step), max([clock, *times]))]

    def _started(self, step: str) -> e.StepStarted:
        if (spec := self._specs.get(step)) is None:
            return e.StepStarted(step)
        return e.StepStarted(step, step_kind=spec.kind, role=spec.role, visibility=spec.visibility)

    def _ended(self, step: ObservedStep) -> e.Event:
        if step.error is not None:
            return e.StepFailed(step.id, self._keep("error", detail_of(step.error)).ref)
        if step.output is NOT_REPORTED:
            self._gaps.add("A step has no output", step.id)
            return e.StepSuspended(step.id)
        annotation = self._program.types[step.id] if step.id in self._specs else Any
        value = self.fitted(step.output, annotation, f"the output of {step.id}")
        output = self._keep("output", dumps(self._encoded(value, annotation, "output")))
        return e.StepFinished(step.id, output.ref, (), len(output.data), *schema_of(value))

    def _call(self, step: str, call: ObservedCall, number: int) -> Iterator[e.Event]:
        name, place = composed(call.tool), f"call {number} of {step}"
        tool = self._tools.get((step, name)) or self._tools.get((_ANY_STEP, name))
        public_name(self._redactor, "a tool's name", call.tool)
        name = tool.spec.name if tool else name
        if tool and call.arguments and _is_wrapper(call.arguments, tool):
            call = evolve(call, arguments=None)
        effect = tool.spec.effect if tool else call.effect
        if tool is None and stem(name) in self._stems and name not in TURNS.values():
            self._gaps.add_unread(name, "A tool's name is nearly one that the flow declares")
        if effect is None:
            self._gaps.add("A tool's effect is unknown, so it counts as a write", name)
        if call.arguments is None:
            self._gaps.add("A call has no arguments on record", place)
        cost = call.cost or NO_COST
        if uncounted := effect is Effect.MODEL and cost == NO_COST:
            self._gaps.add("A model call has no usage, so the totals leave it out", place)
        arguments = self._keep("arguments", self._arguments(call.arguments or {}, tool, place))
        key = step, name, digest(loads(arguments.data))
        occurrence = self._occurrences[key]
        self._occurrences[key] += 1
        identity = call_id(*key, occurrence)
        self.content.append([identity, effect, cost.tokens, str(cost.usd), call.arguments is None])
        if call.arguments is None:
            self.add_unread(f"The arguments of {name} are unknown: {place}.", identity)
        sent = e.Call(
            identity, step, step, name, effect or Effect.WRITE, key[2], arguments.ref, occurrence
        )
        # A call of unknown outcome is charged at its reserve.
        yield e.CallIntent(sent, cost)
        if call.error is not None:
            error = self._keep("error", detail_of(call.error))
            yield e.CallFailed(identity, error.ref, cost, uncounted)
        elif call.result is NOT_REPORTED:
            self._gaps.add("A call has no result, so its outcome is unknown", place)
            yield e.CallUnknown(identity, Cut.UNREPORTED)
        else:
            value = self.fitted(call.result, returns := _returns(tool), place)
            result = self._keep("result", dumps(self._encoded(value, returns, "result")))
            yield e.CallReceipt(identity, result.ref, cost, uncounted)

    def _arguments(self, arguments: Mapping[str, Any], tool: Tool | None, place: str) -> bytes:
        annotations = annotations_of(tool) if tool else {}
        trees = {}
        for name, given in arguments.items():
            if tool is None or name not in tool.spec.unrecorded:
                annotation = annotations.get(name, Any)
                value = self.fitted(given, annotation, place)
                # As in a live call, a name that could pass for a tag is marked.
                key = f"**{name}" if name.startswith("$") else name
                trees[key] = self._encoded(value, annotation, f"arguments[{name!r:.40}]")
        return dumps(trees)

    def _encoded(self, value: object, annotation: Any, path: str) -> Any:
        declared = type(value) if annotation is Any else annotation
        return encode(value, declared, path=path, limits=self._limits)

    def _keep(self, role: str, data: bytes) -> Payload:
        self._limits.check_payload(role, len(data))
        payload = self._redactor.pack(data)
        self.payloads[payload.ref] = payload
        self.content.append([role, digest(loads(payload.data))])
        return payload


def _is_wrapper(arguments: Mapping[str, Any], tool: Tool) -> bool:
    """Whether the tool's own arguments seem to lie inside one that it doesn't have."""
    declared = annotations_of(tool).keys()
    if not declared or not declared.isdisjoint(arguments):
        return False
    inner = map(unquoted, arguments.values())
    if tool.function.takes_rest:
        return any(isinstance(each, Mapping) and not declared.isdisjoint(each) for each in inner)
    return any(each and isinstance(each, Mapping | list) for each in inner)


def _returns(tool: Tool | None) -> Any:
    if tool is None:
        return Any
    return GenericAlias(list, tool.function.returns) if tool.streams else tool.function.returns


def placed_steps(observation: Observation, program: Program, gaps: Gaps) -> Sequence[ObservedStep]:
    """Match reported steps to the flow's by id. A one-step flow takes all their calls."""
    declared = dict.fromkeys(step.id for step in program.plan.manifest.steps)
    if len(declared) == 1:
        return [_merged(next(iter(declared)), observation.steps, gaps)]
    reported = dict.fromkeys(step.id for step in observation.steps)
    for name in reported:
        if name not in declared:
            gaps.add("The flow has no such step, so no check sees its calls", name)
    for name in declared:
        if name not in reported:
            gaps.add("A step of the flow was not reported", name)
    return observation.steps


def _merged(name: str, steps: Sequence[ObservedStep], gaps: Gaps) -> ObservedStep:
    """One step with all their calls. It ends as the step of that name did, or else the last."""
    closing = next((step for step in steps if step.id == name), steps[-1])
    for step in steps:
        if step is not closing:
            ending = "failed" if step.error is not None else "ran"
            gaps.add(f"Another step {ending}, and only its calls are kept", step.id)
    times = [at for step in steps for at in (step.started_at, step.ended_at) if at]
    return evolve(
        closing,
        id=name,
        calls=[call for step in steps for call in step.calls],
        started_at=min(times) if steps[0].started_at else None,
        ended_at=max(times) if steps[-1].ended_at else None,
    )
