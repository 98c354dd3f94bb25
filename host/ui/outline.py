"""A trace as nested rows: steps, their calls and child flows, and what happened inside those."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import groupby, islice
from typing import Any, ClassVar

from attrs import define, field

import affidavit as af
from affidavit.contracts.chats import messages_in
from affidavit.contracts.names import (
    CALL_SEGMENT,
    MAP_SEGMENT,
    RECONCILE_SEGMENT,
    UNDO_SEGMENT,
    last_segment,
    parent,
)
from affidavit.contracts.phrases import counted, exact, shortened
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.ui.addresses import anchor
from affidavit.ui.speech import Line, lines_of, messages_in_reply

_FIRST_ROWS, _LAST_ROWS, _MOST_TROUBLED_ROWS = 100, 50, 100
_MOST_OPENED = 3
_PREVIEW_LENGTH = 70


@define(eq=False, kw_only=True)
class Row:
    anchor: str
    rows: list["Row"] = field(factory=list)
    around: "Row | None" = None
    is_troubled: bool = False
    """It, or something in it, went wrong or is still open."""
    is_open: bool = False
    in_map: bool = False
    """It is all that one item of a map did."""

    def outward(self) -> Iterator["Row"]:
        row: Row | None = self
        while row is not None:
            yield row
            row = row.around

    def some_rows(self) -> Iterator["Row | int"]:
        """The first, the last and the notable, with the number of any left out between them."""
        rows, count = self.rows, len(self.rows)
        kept = {*range(_FIRST_ROWS), *range(count - _LAST_ROWS, count)}
        kept.update(islice((n for n in range(count) if rows[n].is_troubled), _MOST_TROUBLED_ROWS))
        kept.update(n + beside for n in range(count) if rows[n].is_open for beside in (-1, 0, 1))
        for is_kept, stretch in groupby(range(count), kept.__contains__):
            some = [rows[n] for n in stretch]
            yield from some if is_kept else [len(some)]


@define(eq=False, kw_only=True)
class StepRow(Row):
    kind: ClassVar = "step"
    step: af.StepTrace
    name: str
    write: af.CallTrace | None = None
    """For the step of an undo, what it undoes."""
    failed_children: int = 0
    objections: int = 0
    """How many of the calls in it are named by a finding that didn't pass."""

    @property
    def state(self) -> str:
        is_finished = self.step.status is af.StepStatus.FINISHED
        return "child_failed" if is_finished and self.failed_children else self.step.status

    @property
    def conversation(self) -> tuple[af.CallTrace, list[Line]] | None:
        """The last model call that has several messages, with what it was sent and its reply."""
        for call in reversed(self.step.calls):
            if call.effect is af.Effect.MODEL:
                said = [*messages_in(dict(call.arguments)), *messages_in_reply(call.result)]
                if len(said) > 1:
                    return call, lines_of(said)
        return None


@define(eq=False, kw_only=True)
class CallRow(Row):
    kind: ClassVar = "call"
    call: af.CallTrace
    before: Mapping[str, Any] | None
    """The arguments of the last call to that tool, if there was one."""
    findings: list[af.Finding] = field(factory=list)
    answers: list[af.Answer] = field(factory=list)
    write: af.CallTrace | None = None
    """For an undo, what it undoes."""
    undo: af.CallTrace | None = None
    """Its own, or if it was undone with a call around it, that one's."""

    @property
    def reconciles(self) -> bool:
        return last_segment(self.call.path).startswith(RECONCILE_SEGMENT)

    @property
    def objections(self) -> list[str]:
        return list(dict.fromkeys(each.rule for each in self.findings if not each.passed))

    @property
    def edited(self) -> list[str]:
        """The names of the arguments that a person changed."""
        sent, asked = self.call.arguments, self.call.requested_arguments or {}
        both = {**asked, **sent}
        return [
            n for n in both if (n in sent, exact(sent.get(n))) != (n in asked, exact(asked.get(n)))
        ]


@define(eq=False, kw_only=True)
class ChildRow(Row):
    kind: ClassVar = "child"
    child: af.ChildTrace

    @property
    def has_failed(self) -> bool:
        return self.child.status.sealed and self.child.status is not af.Status.ACCEPTED


@define(eq=False, kw_only=True)
class ItemRow(Row):
    """What one item of a map did. The record doesn't say which item it was."""

    kind: ClassVar = "item"


class Outline:
    def __init__(self, trace: af.Trace) -> None:
        self.calls: dict[str, CallRow] = {}
        self.children = {
            child.path: ChildRow(anchor=anchor("child", child.path), child=child)
            for child in trace.children
        }
        self.steps = {step.id: self._step_row(step) for step in trace.steps}
        self.top = [row for path, row in self.steps.items() if parent(path) == trace.path]
        run_by: dict[str, list[ChildRow]] = {}
        for child in self.children.values():
            run_by.setdefault(child.child.step, []).append(child)
        for path, row in self.steps.items():
            self._fill(row, run_by.get(path, []))
            if holder := self.children.get(parent(path)):
                holder.rows.append(row)
                row.around = holder
        self._link_undos()
        self._note_findings(trace)
        self._note_troubles(trace)
        for answer in trace.answers:
            if answer.call in self.calls:
                self.calls[answer.call].answers.append(answer)

    def open_troubled(self, rows: Sequence[Row]) -> None:
        for row in islice((row for row in rows if row.is_troubled), _MOST_OPENED):
            row.is_open = True
            self.open_troubled(row.rows)

    def _step_row(self, step: af.StepTrace) -> StepRow:
        last_sent: dict[tuple[str, str], Mapping[str, Any]] = {}
        for call in step.calls:
            before = last_sent.get((call.path, call.tool))
            self.calls[call.id] = CallRow(anchor=f"call-{call.id}", call=call, before=before)
            last_sent[call.path, call.tool] = call.arguments
        return StepRow(anchor=anchor("step", step.id), step=step, name=last_segment(step.id))

    def _fill(self, step: StepRow, children: Sequence[ChildRow]) -> None:
        """Put each of a step's calls and children in the call or the map's item that made it."""
        items: dict[str, ItemRow] = {}

        def holder_of(path: str) -> Row:
            if len(path) <= len(step.step.id):
                return step
            segment = last_segment(path)
            if segment.startswith(MAP_SEGMENT):
                if path not in items:
                    items[path] = ItemRow(anchor=anchor("item", path))
                    put(items[path], parent(path))
                return items[path]
            return self.calls.get(segment.removeprefix(CALL_SEGMENT)) or holder_of(parent(path))

        def put(row: Row, path: str) -> None:
            row.around = holder_of(path)
            row.around.rows.append(row)

        calls = [(call.started_at, call.path, self.calls[call.id]) for call in step.step.calls]
        flows = [(row.child.started_at, parent(row.child.path), row) for row in children]
        for _, path, row in merge(calls, flows, key=lambda each: each[0]):
            put(row, path)
        for holder in dict.fromkeys(item.around for item in reversed(items.values())):
            assert holder is not None
            holder.rows = [_unwrapped(row) for row in holder.rows]

    def _link_undos(self) -> None:
        every = [row.call for row in self.calls.values()]
        undos = {call.undoes: call for call in every if call.undoes}
        for row in self.calls.values():
            call = row.call
            undone_with = enclosing_calls(call.path) if call.undone else ()
            row.undo = next(
                (undos[each] for each in (call.id, *undone_with) if each in undos), None
            )
            row.write = self.calls[call.undoes].call if call.undoes in self.calls else None
        counts = Counter[str]()
        for step in self.top:
            if step.name.startswith(UNDO_SEGMENT):
                write = self.calls.get(step.name.removeprefix(UNDO_SEGMENT))
                step.write = write.call if write else None
                name = f"undo of {step.write.tool if step.write else 'a write'}"
                counts[name] += 1
                step.name = name if counts[name] == 1 else f"{name} ({counts[name]})"

    def _note_findings(self, trace: af.Trace) -> None:
        for findings in (trace.run.findings, *(child.findings for child in trace.children)):
            for finding in findings:
                for call in filter(self.calls.__contains__, finding.calls):
                    self.calls[call].findings.append(finding)

    def _note_troubles(self, trace: af.Trace) -> None:
        failures = (trace.run.failure, *(child.failure for child in trace.children))
        blamed = {failure.step for failure in failures if failure}
        troubled: list[Row] = [
            row
            for path, row in self.steps.items()
            if path in blamed or row.step.status is not af.StepStatus.FINISHED
        ]
        for child in self.children.values():
            troubled += [child] if child.child.status is not af.Status.ACCEPTED else []
            for step in _steps_around(child) if child.has_failed else ():
                step.failed_children += 1
        for call in self.calls.values():
            troubled += [call] if call.objections else []
            for step in _steps_around(call) if call.objections else ():
                step.objections += 1
        for row in troubled:
            for each in row.outward():
                each.is_troubled = True
        # A failed call that its step got past is no trouble of the step's, but keeps its row.
        for row in self.calls.values():
            if row.call.status is not af.CallStatus.RETURNED:
                for each in row.outward():
                    if isinstance(each, StepRow):
                        break
                    each.is_troubled = True


def _unwrapped(row: Row) -> Row:
    if not isinstance(row, ItemRow) or len(row.rows) != 1:
        return row
    only = _unwrapped(row.rows[0])
    only.around, only.in_map = row.around, True
    return only


def _steps_around(row: Row) -> Iterable[StepRow]:
    return (each for each in row.outward() if isinstance(each, StepRow))


def preview(arguments: Mapping[str, Any]) -> str:
    """Enough to tell like calls apart, without reading all of a long value."""
    shown = (f"{name}={_glimpse(value)}" for name, value in islice(arguments.items(), 8))
    return shortened(", ".join(shown), _PREVIEW_LENGTH)


def _glimpse(value: Any) -> str:
    if isinstance(value, dict):
        return "{…}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{counted(len(value), 'item')}]"
    return exact(shortened(value, 40) if isinstance(value, str) else value)
