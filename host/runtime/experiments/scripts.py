"""Making the script that an experiment's samples follow, from a live or an observed run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import GenericAlias, MappingProxyType
from typing import Any

from attrs import evolve

from affidavit.actors.executors.binder import binder_of
from affidavit.actors.usercode.errors.payloads import record_error
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.calls import ToolError
from affidavit.contracts.experiments.arguments import Leeway
from affidavit.contracts.experiments.conduct import Conduct
from affidavit.contracts.experiments.script import CUSTOMER, END, Line, Script
from affidavit.contracts.names import RECONCILE_SEGMENT
from affidavit.contracts.once.table import DENIER
from affidavit.contracts.payloads import Payload, Ref, read_detail, read_object
from affidavit.contracts.plans.program import Program, Tool
from affidavit.contracts.record.calls import (
    ASK,
    OWN_CALLS,
    enclosing_calls,
    sent_calls,
)
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.state import Record, denied_by_guards
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import decode_plain, encode
from affidavit.contracts.values.converter import structure_input
from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import CallStatus, Effect, Visibility
from affidavit.flows.documents import unquoted

_ANSWERED = (CallStatus.RETURNED, CallStatus.FAILED, CallStatus.DENIED, CallStatus.REQUESTED)


def script_of(
    run: Conduct, program: Program, leeway: Leeway, session_length: int | None, redactor: Redactor
) -> tuple[Script, Payload | None]:
    """Also gives the payload for `Samples.fitted`."""
    lines, fitted, made = list(_lines(run)), None, {}
    if run.is_observed:
        fitting = _Fitting(run.payloads, program, redactor)
        lines, made = list(fitting.lines(lines)), fitting.made
        arguments = {x.state.call.id: loads(x.arguments) for x in lines if x.arguments}
        fitted = redactor.pack(dumps(arguments))
    script = Script(
        lines=tuple(lines),
        leeway=leeway,
        draws=run.record.draws,
        payloads=MappingProxyType(made),
        session_length=session_length,
    )
    return script, fitted


def _lines(run: Conduct) -> Iterator[Line]:
    record, denied, inside = run.record, denied_by_guards(run.record), _calls_inside(run.record)
    for state in sorted(record.calls.values(), key=lambda state: state.opened):
        call, status = state.call, state.status
        is_nested_write = call.effect is Effect.WRITE and enclosing_calls(call.path)
        is_unanswered_read = call.effect in (Effect.READ, Effect.MODEL) and status not in _ANSWERED
        if is_nested_write or is_unanswered_read or call.id in denied or call.tool in OWN_CALLS:
            continue
        if is_undoing(call.step) or RECONCILE_SEGMENT in call.path:
            continue
        within = inside.get(call.id, ())
        is_refused = status is CallStatus.DENIED and state.by != DENIER
        is_asked = is_refused or status is CallStatus.REQUESTED or state.edited is not None
        yield Line(
            state=state,
            visibility=Visibility.narrowest(
                *(run.visibility(s.call.step) for s in (state, *within))
            ),
            arguments=None if call.effect is Effect.MODEL else run.payloads[call.arguments],
            asked_a_person=is_asked and call.effect is not Effect.WAIT,
            answer=run.payloads[state.result] if call.tool == ASK and state.result else None,
            inside=tuple(within),
        )


def _calls_inside(record: Record) -> dict[str, list[CallState]]:
    inside: dict[str, list[CallState]] = {}
    for state in sent_calls(record.calls.values()):
        for outer in (
            () if RECONCILE_SEGMENT in state.call.path else enclosing_calls(state.call.path)
        ):
            inside.setdefault(outer, []).append(state)
    return inside


class _Fitting:
    """Observed calls hold what a model wrote and read, where a flow's tools have types."""

    def __init__(self, payloads: Mapping[Ref, bytes], program: Program, redactor: Redactor) -> None:
        self._payloads, self._redactor = payloads, redactor
        granted = (each.tool for tools in program.tools.values() for each in tools.values())
        self._tools = {tool.spec.name: tool for tool in granted}
        self.made: dict[Ref, Payload] = {}

    def lines(self, lines: list[Line]) -> Iterator[Line]:
        last_turn, opens = None, True
        for line in lines:
            call = line.state.call
            opens = opens and call.effect is not Effect.MODEL
            if call.tool == CUSTOMER:
                yield (last_turn := evolve(self._turn(line), opens=opens))
            elif call.effect is not Effect.MODEL and (tool := self._tools.get(call.tool)):
                yield self._call(line, tool)
        if last_turn is not None:
            yield self._end(last_turn)

    def _turn(self, line: Line) -> Line:
        """It answers the flow's tool `customer` if there is one, and otherwise its questions."""
        said, tool = self._plain(line.state.result), self._tools.get(CUSTOMER)
        text = said.get("content") if isinstance(said, dict) else said
        if tool is not None:
            return evolve(
                line, state=self._returning(line.state, tool.function.returns, said, text)
            )
        state = self._returning(evolve(line.state, by=CUSTOMER), Any, text)
        return evolve(line, state=state, answer=dumps(text))

    def _end(self, last: Line) -> Line:
        """The customer says no more: a question times out, and a tool gives `None` if it may."""
        state = evolve(last.state, call=evolve(last.state.call, id=END), cost=NO_COST, result=None)
        if (tool := self._tools.get(CUSTOMER)) is None:
            error = self._keep(record_error(TimeoutError("no answer came before the timeout")))
            state = evolve(state, status=CallStatus.FAILED, error=error)
        elif tool.function.returns is Any:
            state = evolve(state, status=CallStatus.UNKNOWN)
        else:
            state = self._returning(state, tool.function.returns, None)
        return Line(state=state, visibility=last.visibility, arguments=last.arguments)

    def _call(self, line: Line, tool: Tool) -> Line:
        assert line.arguments is not None
        state, returns = line.state, tool.function.returns
        state = evolve(state, call=evolve(state.call, effect=tool.spec.effect))
        if state.status is CallStatus.FAILED:
            message = read_detail(self._payloads, state.error, Visibility.OPERATOR)
            state = evolve(state, error=self._keep(record_error(ToolError(message or ""))))
        elif state.status is CallStatus.RETURNED:
            given = self._plain(state.result)
            forms = [given, unquoted(given), *_scalar(given), *_text(given)]
            returns = GenericAlias(list, returns) if tool.streams else returns
            state = self._returning(state, returns, *forms, *[None] * (returns is type(None)))
        return evolve(line, state=state, arguments=dumps(_fitted_arguments(line.arguments, tool)))

    def _returning(self, state: CallState, annotation: Any, *forms: object) -> CallState:
        """With the first form that fits. If none does, the call has no outcome to give."""
        for form in forms:
            with suppress(Refusal):
                result = self._keep(dumps(_fitted(form, annotation)))
                return evolve(state, status=CallStatus.RETURNED, result=result)
        return evolve(state, status=CallStatus.UNKNOWN, result=None)

    def _plain(self, ref: Ref | None) -> Any:
        return None if ref is None else decode_plain(loads(self._payloads[ref]))

    def _keep(self, data: bytes) -> Ref:
        payload = self._redactor.pack(data)
        self.made[payload.ref] = payload
        return payload.ref


def _fitted(value: Any, annotation: Any) -> Json:
    typed = structure_input(value, annotation) if mismatch(value, annotation) else value
    return encode(typed, annotation)


def _fitted_arguments(data: bytes, tool: Tool) -> dict[str, Json]:
    binder, trees = binder_of(tool), read_object(data)
    for name, tree in trees.items():
        with suppress(Refusal):
            trees[name] = _fitted(decode_plain(tree), binder.annotation(name))
    recorded = {name: tree for name, tree in trees.items() if name not in tool.spec.unrecorded}
    return binder.recorded_defaults() | recorded


def _scalar(given: object) -> Iterator[object]:
    """A number or a truth value, as a chat has it."""
    if isinstance(given, str):
        with suppress(ValueError, Refusal):
            yield loads(given.encode())


def _text(given: object) -> Iterator[str]:
    """That of a list of text blocks."""
    blocks: list[Any] = given if isinstance(given, list) else [None]
    if all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in blocks):
        yield "\n".join(block["text"] for block in blocks)
