"""Sleeps, questions and signals: calls that the runtime answers itself, recorded like any other."""

from collections.abc import Mapping
from typing import Any

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import check_authority
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.calls.simulation import simulated_answer
from affidavit.actors.executors.outcomes import stored_type
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.redaction import public_name
from affidavit.actors.usercode.containment import Error, Value
from affidavit.actors.usercode.errors.payloads import rebuild_error, record_error
from affidavit.actors.usercode.questions import Expectation, GivenAnswer, Question
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.limits import moment
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import ASK, RECEIVE, SLEEP, SLEEP_UNTIL
from affidavit.contracts.record.waits import NO_TERMS, Terms, as_microseconds
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect, Mode, RequestKind

_NOTHING = Payload.of(dumps(None))
_OBJECTION = "objection"


async def sleep(site: CallSite, seconds: float) -> None:
    await check_authority(site)
    await _Sleep(site, seconds).result()


async def ask(site: CallSite, question: Question) -> GivenAnswer:
    await check_authority(site)
    answer: GivenAnswer = await _Ask(site, question).result()
    return answer


async def sleep_until(site: CallSite, until_us: int) -> None:
    await check_authority(site)
    await _Timer(site, until_us).result()


async def receive(site: CallSite, expectation: Expectation) -> GivenAnswer:
    await check_authority(site)
    answer: GivenAnswer = await _Receive(site, expectation).result()
    return answer


class _Wait(OpenCall):
    _needs: RequestKind | None = None
    """With none, it only lets `_terms` pass. In a dry run that is so of every wait."""
    _terms = NO_TERMS
    _result = _NOTHING

    def __init__(
        self, site: CallSite, name: str, values: Mapping[str, Any], returns: str | bytes = ""
    ) -> None:
        step_pass, limits = site.step_pass, site.step_pass.limits
        trees = {
            key: encode(value, own_type(value), path=key, limits=limits)
            for key, value in values.items()
        }
        data = dumps(trees)
        limits.check_payload("The question", len(data))
        arguments = site.pack_as_asked(data, "a question")
        returns, shape = stored_type(returns, step_pass.services.vault.redactor)
        self.payloads = (arguments, *shape)
        identity = loads(arguments.data)
        identity.pop(_OBJECTION, None)  # A validator's words may differ between passes.
        incoming = IncomingCall(
            path=site.path,
            counts=site.visit.counts,
            tool=name,
            digest=digest(identity) + site.salt,
            effect=Effect.WAIT,
            arguments=arguments.ref,
            returns=returns,
        )
        super().__init__(site, incoming)

    def _wait_for(self, needs: RequestKind, terms: Terms) -> None:
        is_dry = self.step_pass.token.run.mode is Mode.DRY_RUN
        self._needs, self._terms = (None, Terms(0)) if is_dry else (needs, terms)

    async def send(self, pending: PendingCall) -> m.Ruling:
        step_pass, token, call = self.step_pass, self.step_pass.token, self.incoming.call
        assert call is not None
        if pending.is_stopped:
            return m.Parked()
        if self._needs is not None:
            self.enter_race()
        step_pass.unsent_payloads += *self.payloads, self._result
        reply: Reply[m.Ruling] = Reply()
        arguments, needs = self.payloads[0].data, self._needs
        await self.site.tell_planner(
            m.ProposeCall(token, call, arguments, NO_COST, needs, reply, terms=self._terms)
        )
        ruling = await reply.wait()
        return await self._sleep(pending, ruling) if isinstance(ruling, m.Granted) else ruling

    async def _sleep(self, pending: PendingCall, granted: m.Granted) -> m.Ruling:
        """Counted from the first intent, so a sleep that was cut sleeps only what is left."""
        step_pass, call = self.step_pass, granted.state.call
        left_us = (self._terms.deadline_us(granted.state.started_us) or 0) - granted.now_us
        seconds = max(0, left_us) / 10**6
        released = await self.rest().wait(
            self.incoming, pending, seconds, is_raced=granted.is_raced
        )
        outcome: e.CallReceipt | e.CallUnknown = e.CallReceipt(call.id, self._result.ref)
        if not isinstance(released, m.Released):
            outcome = e.CallUnknown(call.id, pending.cut or Cut.STOPPED)
        recorded: Reply[m.Recorded] = Reply()
        await step_pass.tell_planner(m.CallEnded(step_pass.token.key, outcome, False, recorded))
        state = await recorded.wait()
        return state if isinstance(released, m.Released) else m.Parked()

    async def after_waiting(self, pending: PendingCall) -> m.Ruling | Value | Error | None:
        released, call = await self.until_released(pending), self.incoming.key
        if not isinstance(released, m.Released):
            return released
        step_pass = self.step_pass
        if (signal := released.signal) is not None:
            stored = await step_pass.services.store.fetch(step_pass.token.key, [signal.value])
            self.receipt = e.CallReceipt(call, signal.value, signal=signal.id)
            return Value(GivenAnswer(stored[signal.value], by_person=False))
        if not released.by_deadline:
            return await self.send(pending)
        if self._needs is RequestKind.TIMER:
            self.receipt = e.CallReceipt(call, self._result.ref)
            step_pass.unsent_payloads.append(self._result)
            return Value(None)
        what = "answer" if self._terms.signal is None else f"signal {self._terms.signal!r}"
        timeout = record_error(TimeoutError(f"no {what} came before the timeout"))
        error = await step_pass.add_payload(timeout, "an error")
        self.receipt = e.CallFailed(call, error.ref)
        return Error(rebuild_error(error.data, None))


class _Sleep(_Wait):
    def __init__(self, site: CallSite, seconds: float) -> None:
        super().__init__(site, SLEEP, {"seconds": seconds})
        is_dry = site.step_pass.token.run.mode is Mode.DRY_RUN
        self._terms = Terms(0 if is_dry else as_microseconds(seconds))
        self.count = 1  # A sleep that is asked for again starts over.


class _Timer(_Wait):
    def __init__(self, site: CallSite, until_us: int) -> None:
        super().__init__(site, SLEEP_UNTIL, {"when": moment(until_us).isoformat()})
        self._wait_for(RequestKind.TIMER, Terms(until_us=until_us))


class _WaitForValue(_Wait):
    """Its timeout is no part of its id."""

    def _simulate(self, values: Mapping[str, Any], sample: Any) -> None:
        step_pass = self.step_pass
        if step_pass.token.run.mode is Mode.DRY_RUN:
            simulators = step_pass.assignment.simulators
            answer = simulated_answer(self.incoming.tool, values, simulators, sample)
            self._result = step_pass.pack(dumps(encode(answer, own_type(answer))), "an answer")

    async def load_outcome(self, state: e.CallState) -> None:
        if state.status is not CallStatus.RETURNED or state.result is None:
            return await super().load_outcome(state)
        stored = await self.driver.payloads.fetch(state)
        self.outcome = Value(GivenAnswer(stored[state.result], by_person=bool(state.by)))


class _Ask(_WaitForValue):
    def __init__(self, site: CallSite, question: Question) -> None:
        # Left out when unused, so that a question that was recorded without them keeps its id.
        options = {"type": question.type, _OBJECTION: question.objection}
        values = {"question": question.text, "choices": question.choices}
        values |= {name: value for name, value in options.items() if value is not None}
        super().__init__(site, ASK, values, question.returns)
        self._wait_for(RequestKind.QUESTION, Terms(as_microseconds(question.timeout_seconds)))
        self._simulate(values, question.sample)


class _Receive(_WaitForValue):
    def __init__(self, site: CallSite, expectation: Expectation) -> None:
        name = public_name(site.step_pass.redactor, "the name of a signal", expectation.name)
        super().__init__(site, RECEIVE, {"name": name}, expectation.returns)
        timeout_us = as_microseconds(expectation.timeout_seconds)
        self._wait_for(RequestKind.SIGNAL, Terms(timeout_us, signal=name))
        self._simulate({"name": name}, expectation.sample)
