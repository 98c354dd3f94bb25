"""What a run or a sample did, as far as an experiment cares."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from attrs import frozen

from affidavit.contracts.names import ROOT, last_segment, parent
from affidavit.contracts.payloads import Ref, read_detail
from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.record.events import CallState, Found
from affidavit.contracts.record.state import Record, StepState
from affidavit.contracts.verdicts.comparison.pair import was_cut
from affidavit.contracts.vocabulary import (
    CallStatus,
    Cut,
    Effect,
    Mode,
    Result,
    StepStatus,
)


class Subject(NamedTuple):
    """A rule or a step, by names that a child flow keeps whatever its inputs."""

    kind: str
    flow: str
    name: str


@frozen(slots=False)
class Conduct:
    """What a run or a sample did."""

    record: Record
    manifest: Manifest
    payloads: Mapping[Ref, bytes]
    """Those of `refs_of_conduct`."""

    @cached_property
    def failures(self) -> dict[Subject, Found | StepState]:
        found = (f for f in self._findings if f.result is not Result.PASSED)
        if self.is_observed:  # There, an error is a rule that the import couldn't judge.
            found = (f for f in found if f.result is not Result.ERROR)
        failed = (s for s in self._steps if s.status is StepStatus.FAILED)
        every: list[Found | StepState] = [*found, *failed]
        return {self._subject(each): each for each in reversed(every)}

    @cached_property
    def passes(self) -> set[Subject]:
        found = [f for f in self._findings if f.result is Result.PASSED]
        finished = [s for s in self._steps if s.status is StepStatus.FINISHED]
        return {*map(self._subject, found), *map(self._subject, finished)} - self.failures.keys()

    @property
    def is_observed(self) -> bool:
        return self.record.started.mode is Mode.OBSERVE

    @property
    def is_cut_short(self) -> bool:
        return not self.record.status.sealed or any(map(was_cut, self.record.steps.values()))

    def visibility(self, step: str) -> str:
        return self.record.steps[step].started.visibility

    def reason(self, failure: Found | StepState) -> str | None:
        if isinstance(failure, Found):
            return read_detail(self.payloads, failure.reason, failure.visibility)
        return read_detail(self.payloads, failure.error, failure.started.visibility)

    @property
    def _findings(self) -> Iterator[Found]:
        return (found for each in self.record.findings.values() for found in each)

    @property
    def _steps(self) -> Iterator[StepState]:
        return (step for step in self.record.steps.values() if step.started.gives_output)

    def _subject(self, of: Found | StepState) -> Subject:
        flow = of.flow if isinstance(of, Found) else parent(of.started.step)
        name = self.record.flows[flow].admission.name if flow else ROOT
        if isinstance(of, Found):
            return Subject(of.engine, name, of.rule)
        return Subject("step", name, last_segment(of.started.step))


def refs_of_conduct(record: Record) -> set[Ref]:
    calls = (s.call for s in record.calls.values() if s.call.effect is not Effect.MODEL)
    refs = [ref for call in calls for ref in (call.arguments, call.bound)]
    reasons = [found.reason for each in record.findings.values() for found in each]
    stops = record.flows[ROOT].stop, record.divergence
    errors = [step.error for step in record.steps.values()]
    errors += [state.error for state in outages(record)]
    return set(filter(None, [*refs, *reasons, *errors, *(s.detail for s in stops if s)]))


def outages(record: Record) -> list[CallState]:
    """The fresh calls whose failures a sample's steps didn't get over, as in a rate limit."""
    fresh = record.started.fresh
    states = sorted(record.calls.values(), key=lambda state: state.closed) if fresh else ()
    last = {s.call.step: s for s in states}
    of_models = {s.call.step: s for s in states if s.call.effect is Effect.MODEL}
    fatal = (s for step, s in last.items() if record.steps[step].status is StepStatus.FAILED)
    suspects = {state.call.id: state for state in (*of_models.values(), *fatal)}.values()
    answered = {s.call.step: s.closed for s in states if _is_a_reply(s)}
    return [
        state
        for state in suspects
        if state.call.tool in fresh
        and (
            state.status is CallStatus.FAILED
            # Unless it only lost a race with another model.
            or (state.cut is Cut.ABANDONED and answered.get(state.call.step, 0) < state.opened)
        )
    ]


def _is_a_reply(state: CallState) -> bool:
    return state.call.effect is Effect.MODEL and state.status is CallStatus.RETURNED


def repeats(then: Record, now: Record, *effects: Effect) -> bool:
    """Whether each of its calls with one of these effects had been made before."""

    def requests(record: Record) -> set[tuple[str, str]]:
        calls = (state.call for state in record.calls.values())
        return {(call.tool, call.digest) for call in calls if call.effect in effects}

    return requests(now) <= requests(then)
