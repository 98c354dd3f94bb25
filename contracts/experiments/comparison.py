"""What one sample did otherwise than its run: its writes, its rules and its steps."""

from collections.abc import Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

from attrs import frozen

from affidavit.contracts.experiments.arguments import Leeway
from affidavit.contracts.experiments.conduct import Conduct, Subject, outages
from affidavit.contracts.experiments.outcomes import OUT_OF_BUDGET, PURSE_EMPTY
from affidavit.contracts.experiments.report import ExperimentChange
from affidavit.contracts.matching.differences import briefs
from affidavit.contracts.matching.receivers import base_label
from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import read_detail
from affidavit.contracts.phrases import counted
from affidavit.contracts.record.arguments import read_arguments
from affidavit.contracts.record.calls import MARKS, enclosing_calls, was_withheld
from affidavit.contracts.record.events import CallState, Stop
from affidavit.contracts.record.state import denied_by_guards
from affidavit.contracts.summaries.runs import failure_of
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.verdicts.comparison.order import precedes
from affidavit.contracts.verdicts.comparison.pair import Side, was_cut
from affidavit.contracts.vocabulary import (
    CallStatus,
    Effect,
    Status,
    StepStatus,
    Visibility,
    Withdrawal,
)

UNANSWERED = "experiment.unanswered"
"""The code of the stop that ends a sample whose run's record can take it no further."""

_MOST_PATHS = 10
_MOST_CANDIDATES = 20
"""How many of a tool's unpaired writes are looked through for the one most like a new one."""
_ENDED = (StepStatus.FINISHED, StepStatus.FAILED)


@frozen(slots=False, kw_only=True)
class Comparison:
    then: Conduct
    now: Conduct
    pairs: Mapping[str, str]
    """For each of the sample's calls that has one, the id of the run's."""
    unanswered: tuple[str, ...]
    """The ids of the sample's calls at which it stopped."""
    leeway: Leeway
    fitted: Mapping[str, bytes]
    """By call, an observed run's arguments as the flow's tools would have been given them."""

    def changes(self) -> tuple[ExperimentChange, ...]:
        """Writes, then rules and steps, then gaps."""
        for state in outages(self.now.record) if self.now.record.status.sealed else ():
            call = state.call
            error = read_detail(self.now.payloads, state.error, self.now.visibility(call.step))
            how = f"failed: {error}" if error else "was given up, as at a timeout"
            gap = _gap(f"A fresh call to {call.tool} {how}", call.tool, call.step)
            return (*self._before_any_outage(), gap)
        writes, unreached = self._writes()
        found = [*writes, *self._reordered(), *self._rules_and_steps(), *self._stop()]
        gaps = [*self._gaps()]
        has_failed = any(change.how == "fails" for change in found)
        if not (gaps or writes or has_failed) and (untried := self._untried(unreached)):
            gaps.append(_gap(f"The sample stopped before {untried}"))
        return (*sorted(found, key=lambda change: change.kind == "gap"), *gaps)

    def _before_any_outage(self) -> Iterator[ExperimentChange]:
        """What came after may be the flow's answer to the outage, and so says nothing of it."""
        record = self.now.record
        fresh = (s for s in record.calls.values() if s.call.tool in record.started.fresh)
        began = min(s.opened for s in fresh if s.status is not CallStatus.RETURNED)
        yield from (change for state, change in self._unpaired()[0] if state.opened < began)
        denied = map(record.calls.__getitem__, denied_by_guards(record))
        guards = {state.by for state in denied if state.opened < began}
        for change in self._rules_and_steps():
            if (change.kind, change.how) == ("rule", "fails") and change.name in guards:
                yield change

    # Writes

    def _asked_for(self, side: Conduct) -> list[CallState]:
        """The writes that got past the guards, but for undos and a framework's own memory."""
        planned = {t.name: t.effect for step in side.manifest.tool_users for t in step.tools}
        if side.is_observed:  # An import takes any tool that it doesn't know for a write.
            declared = {t.name: t.effect for s in self.now.manifest.tool_users for t in s.tools}
            planned = {s.call.tool: s.call.effect for s in side.record.calls.values()} | declared
        denied = denied_by_guards(side.record)
        states = (
            state
            for state in side.record.calls.values()
            if (planned.get(state.call.tool) is Effect.WRITE or state.call.tool in MARKS)
            and not (state.call.id in denied or state.call.undoes)
            and not enclosing_calls(state.call.path)
            and (side is self.now or not was_withheld(state))
        )
        return sorted(states, key=lambda state: state.opened)

    def _writes(self) -> tuple[list[ExperimentChange], list[CallState]]:
        """Also gives the run's writes that the sample didn't get as far as."""
        made, rest = self._unpaired()
        missing = [self._missing(state) for state in rest if self._was_reached(state)]
        unreached = [state for state in rest if not self._was_reached(state)]
        return [*(change for _, change in made), *missing], unreached

    def _unpaired(self) -> tuple[list[tuple[CallState, ExperimentChange]], list[CallState]]:
        """The sample's new and different writes, and the run's that have no counterpart."""
        taken = set(self.pairs.values())
        left: dict[str, list[CallState]] = {}
        for state in self._asked_for(self.then):
            if state.call.id not in taken:
                left.setdefault(state.call.tool, []).append(state)
        self._drop_what_guards_would_have_denied(left)
        found = []
        for state in self._asked_for(self.now):
            if state.call.id not in self.pairs:
                was = self._take_nearest(state, left.get(state.call.tool, []))
                if was is None or state.call.tool not in MARKS:
                    found.append((state, self._different(was, state) if was else self._new(state)))
        return found, sorted((s for each in left.values() for s in each), key=lambda s: s.opened)

    def _drop_what_guards_would_have_denied(self, left: dict[str, list[CallState]]) -> None:
        """No guard stopped observed work, so its record goes on past a write that one refuses."""
        failed = {s.name for s in self.then.failures if s.kind == "guard" and self.then.is_observed}
        for state in map(self.now.record.calls.__getitem__, denied_by_guards(self.now.record)):
            same_tool = left.get(state.call.tool, []) if state.by in failed else []
            if was := next((w for w in same_tool if not self._paths(w, state)), None):
                same_tool.remove(was)
                if self._was_stopped_by_a_denial:
                    for each in left.values():
                        each[:] = [later for later in each if later.opened < was.opened]

    @property
    def _was_stopped_by_a_denial(self) -> bool:
        stop = self.now.record.flows[ROOT].stop
        return stop is not None and stop.code == "call.denied"

    def _take_nearest(self, now: CallState, candidates: list[CallState]) -> CallState | None:
        if not candidates:
            return None
        was = min(candidates[:_MOST_CANDIDATES], key=lambda was: len(self._paths(was, now)))
        candidates.remove(was)
        return was

    def _was_reached(self, was: CallState) -> bool:
        step, record = was.call.step.partition("/")[0], self.now.record
        if any(spec.id == step for spec in self.now.manifest.steps):
            return step in record.steps and record.steps[step].status in _ENDED
        steps = (record.steps.get(spec.id) for spec in self.now.manifest.steps)
        return all(each is not None and each.status in _ENDED for each in steps)

    def _arguments(self, side: Conduct, state: CallState) -> bytes:
        fitted = self.fitted.get(state.call.id) if side is self.then else None
        return fitted or side.payloads[state.call.arguments]

    def _shown(self, side: Conduct, state: CallState) -> dict[str, Any] | None:
        if side.visibility(state.call.step) != Visibility.OPERATOR:
            return None
        bound = read_arguments(side.payloads[state.call.bound]) if state.call.bound else {}
        return bound | read_arguments(self._arguments(side, state))

    def _paths(self, was: CallState, now: CallState) -> list[Any]:
        trees = loads(self._arguments(self.then, was)), loads(self._arguments(self.now, now))
        found = list(islice(self.leeway.differences(now.call.tool, *trees), 10 * _MOST_PATHS))
        return ([c for c in found if not self.leeway.may_be_a_default(c)] or found)[:_MOST_PATHS]

    def _different(self, was: CallState, state: CallState) -> ExperimentChange:
        tool, paths = state.call.tool, self._paths(was, state)
        then, now = self._shown(self.then, was), self._shown(self.now, state)
        if then is None or now is None:
            then, now, paths, how = None, None, [], "in a step whose values are withheld"
        elif paths:
            before, after = briefs(paths[0].before, paths[0].after)
            how = f"at {paths[0].path}: {before} is now {after}"
        elif base_label(was.call.receiver) != base_label(state.call.receiver):
            how = (
                "in the attributes of its object. If only a prompt or some state has changed, put "
                f"tool:{tool}.arguments.self in may_differ"
            )
        elif was.call.bound != state.call.bound:
            how = "in the values that its partial has bound"
        else:
            how = "in that no person would now be asked"
        return ExperimentChange(
            kind="write",
            how="different",
            message=f"The call to {tool} differs {how}",
            name=tool,
            step=state.call.step,
            paths=tuple(change.path for change in paths),
            then=then,
            now=now,
        )

    def _new(self, state: CallState) -> ExperimentChange:
        tool, step, stop = state.call.tool, state.call.step, self.then.record.flows[ROOT].stop
        was = self.then.record.steps.get(step.partition("/")[0])
        if (how := _stopped_from_outside(stop)) and (was is None or was_cut(was)):
            return _gap(f"The run {how}, so it may or may not have called {tool}", tool)
        message, now = f"The call to {tool} is new", self._shown(self.now, state)
        return ExperimentChange(
            kind="write", how="new", message=message, name=tool, step=step, now=now
        )

    def _missing(self, was: CallState) -> ExperimentChange:
        tool, step = was.call.tool, was.call.step
        message, then = f"The call to {tool} is missing", self._shown(self.then, was)
        return ExperimentChange(
            kind="write", how="missing", message=message, name=tool, step=step, then=then
        )

    def _reordered(self) -> Iterator[ExperimentChange]:
        """Writes that were under way together, on either side, have no order."""
        old, new = Side(self.then.record, ""), Side(self.now.record, "")
        by_path: dict[tuple[str, str], list[tuple[CallState, CallState]]] = {}
        for now in self._asked_for(self.now):
            if was := self.then.record.calls.get(self.pairs.get(now.call.id, "")):
                by_path.setdefault((was.call.path, now.call.path), []).append((was, now))
        for writes in by_path.values():
            for (was_first, first), (was_second, second) in pairwise(writes):
                if precedes(new, first, second) and precedes(old, was_second, was_first):
                    tool = first.call.tool
                    yield ExperimentChange(
                        kind="write",
                        how="reordered",
                        message=f"The call to {tool} now comes before that to {second.call.tool}",
                        name=tool,
                        step=first.call.step,
                        then=self._shown(self.then, was_second),
                        now=self._shown(self.now, first),
                    )

    # Rules and steps

    def _rules_and_steps(self) -> Iterator[ExperimentChange]:
        then, now = self.then, self.now
        has_denial = any(subject.kind == "guard" for subject in now.failures)
        for subject, failure in reversed(now.failures.items()):
            is_denied = subject.kind == "step" and has_denial and self._was_stopped_by_a_denial
            if subject in then.failures or is_denied:
                continue
            if self._had_passed(subject):
                yield _verdict(subject, "fails", now=now.reason(failure))
            else:
                yield _gap(
                    f"{_named(subject)} fails, and the run has no verdict to compare with"
                    + ". Import it again with its flow" * then.is_observed,
                    subject.name,
                )
        for subject, failure in reversed(then.failures.items()):
            is_silent = subject.kind not in ("check", "step") and subject not in now.failures
            if subject in now.passes or (is_silent and not now.is_cut_short and not now.failures):
                yield _verdict(subject, "passes", then=then.reason(failure))

    def _had_passed(self, subject: Subject) -> bool:
        """A live run has no finding for a guard or evidence that passed."""
        if subject.kind == "step":
            went_well = self.then.record.flows[ROOT].stop is None or self.then.is_observed
            has_failed = any(each.kind == "step" for each in self.then.failures)
            return subject in self.then.passes or (went_well and not has_failed)
        must_say = subject.kind == "check" or (subject.kind == "guard" and self.then.is_observed)
        return subject in self.then.passes or not must_say

    def _stop(self) -> Iterator[ExperimentChange]:
        """A budget, say, stops a flow with no step or rule having failed."""
        stop, was = self.now.record.flows[ROOT].stop, self.then.record.flows[ROOT].stop
        if stop is None or stop.status is not Status.FAILED or (was and was.code == stop.code):
            return
        if stop.code.startswith(("budget.", "entropy.")):
            name = stop.step or self.now.manifest.name
            message = f"The run now fails: {stop.summary}"
            yield ExperimentChange(
                kind="step", how="fails", message=message, name=name, now=stop.summary
            )

    # Gaps

    def _gaps(self) -> Iterator[ExperimentChange]:
        record, calls = self.now.record, self.now.record.calls
        writes = {state.call.id for state in self._asked_for(self.now)}
        for state in map(calls.__getitem__, self.unanswered):
            call = state.call
            if call.id in self.pairs or call.id not in writes:  # Or it is a change already.
                shown = None if call.effect is Effect.MODEL else self._shown(self.now, state)
                message = f"The run has no answer for this call to {call.tool}"
                yield _gap(message, call.tool, call.step, shown)
        for path, step in record.steps.items():
            if step.doubt and was_cut(step):
                yield _gap(step.doubt, step=path)
        yield from self._open_waits()
        if (stop := record.divergence) is not None and stop.code != PURSE_EMPTY:
            yield _gap(failure_of(stop, self.now.payloads).message, step=stop.step)
        elif not record.status.sealed:
            yield OUT_OF_BUDGET

    def _open_waits(self) -> Iterator[ExperimentChange]:
        record = self.now.record
        stop = record.flows[ROOT].stop
        for asked in record.requests if stop and stop.code == UNANSWERED else ():
            request, call = asked.request, asked.request.call
            if asked.withdrawn is not Withdrawal.ENDED:
                continue
            if call is None:
                yield _gap(f"It would wait for a person: {request.why}", step=request.step)
            elif was_cut(record.steps[call.step]) and not self._also_ended_at(call.id):
                shown = self._shown(self.now, record.calls[call.id])
                message = f"The run has no answer for this {request.request_kind}"
                yield _gap(message, call.tool, call.step, shown)

    def _also_ended_at(self, wait: str) -> bool:
        """Whether the run's own record ends where the sample waits."""
        was = self.then.record.calls.get(self.pairs.get(wait, ""))
        return was is not None and was_cut(self.then.record.steps[was.call.step])

    def _untried(self, unreached: list[CallState]) -> str | None:
        """What a sample with no change can't vouch for, since it never got there."""
        if unreached:
            return (
                f"{counted(len(unreached), 'write')} of the run, from {unreached[0].call.tool} on"
            )
        stop, judged = self.now.record.flows[ROOT].stop, self.now.passes | self.now.failures.keys()
        checks = {Subject("check", ROOT, check.name) for check in self.now.manifest.checks}
        skipped = sorted((checks & self.then.passes) - judged)
        if stop is None or not (stop.code == UNANSWERED or stop.status is Status.CANCELLED):
            return None
        if skipped:
            return f"check {skipped[0].name!r}"
        waits = (asked.request.call for asked in self.now.record.requests)
        return None if any(call and self._also_ended_at(call.id) for call in waits) else "its end"


def _stopped_from_outside(stop: Stop | None) -> str | None:
    """How a run was cut short by something that a sample doesn't meet."""
    if stop is None:
        return None
    if stop.status is Status.CANCELLED:
        return "was cancelled"
    if stop.code.startswith("quota."):
        return "met a quota"
    return "ran out of time" if stop.code == "budget.seconds" else None


def _named(subject: Subject) -> str:
    kind = "check" if subject.kind == "builtin" else subject.kind
    return f"{kind.capitalize()} {subject.name!r}" + f" of {subject.flow!r}" * bool(subject.flow)


def _verdict(
    subject: Subject, how: str, then: str | None = None, now: str | None = None
) -> ExperimentChange:
    return ExperimentChange(
        kind="step" if subject.kind == "step" else "rule",
        how=how,
        message=f"{_named(subject)} now {how}" + f": {now}" * bool(now),
        name=subject.name,
        then=then,
        now=now,
    )


def _gap(
    message: str, name: str | None = None, step: str | None = None, now: Any = None
) -> ExperimentChange:
    return ExperimentChange(
        kind="gap", how="record", message=message, name=name, step=step, now=now
    )
