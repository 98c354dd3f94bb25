"""`ctx.sleep` and `ctx.ask`: calls that the runtime answers itself, recorded like any other."""

from collections.abc import Mapping
from typing import Any

import anyio

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.authority import check_authority
from affidavit.actors.executors.calls.open_call import OpenCall
from affidavit.actors.executors.calls.simulation import simulated_answer
from affidavit.actors.executors.outcomes import stored_type
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.containment import Value
from affidavit.actors.usercode.questions import GivenAnswer, Question
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import ASK, SLEEP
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


class _Wait(OpenCall):
    _seconds: float | None = None
    """With none, it waits for a person."""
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
        forms = step_pass.redactor.earlier_forms(data)
        as_asked = next((forms[ref].pack(data) for ref in forms if site.awaits(ref)), None)
        arguments = as_asked or step_pass.pack(data, "a question")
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

    async def send(self, pending: PendingCall) -> m.Ruling:
        step_pass, token, call = self.step_pass, self.step_pass.token, self.incoming.call
        assert call is not None
        if pending.is_stopped:
            return m.Parked()
        step_pass.unsent_payloads += *self.payloads, self._result
        needs = RequestKind.QUESTION if self._seconds is None else None
        reply: Reply[m.Ruling] = Reply()
        await self.site.tell_planner(
            m.ProposeCall(token, call, self.payloads[0].data, NO_COST, needs, reply)
        )
        ruling = await reply.wait()
        if self._seconds is None or not isinstance(ruling, m.Granted):
            return ruling
        # Counted from the first intent, so a sleep that was cut sleeps only what is left.
        slept_seconds = (ruling.now_us - ruling.state.started_us) / 10**6
        with pending.canceller.scope() as scope:
            await anyio.sleep(max(0.0, self._seconds - slept_seconds))
        outcome: e.CallReceipt | e.CallUnknown = e.CallReceipt(call.id, self._result.ref)
        if scope.cancelled_caught:
            outcome = e.CallUnknown(call.id, pending.cut or Cut.STOPPED)
        recorded: Reply[m.Recorded] = Reply()
        await step_pass.tell_planner(m.CallEnded(token.key, outcome, False, recorded))
        state = await recorded.wait()
        return m.Parked() if scope.cancelled_caught else state


class _Sleep(_Wait):
    def __init__(self, site: CallSite, seconds: float) -> None:
        super().__init__(site, SLEEP, {"seconds": seconds})
        self._seconds = 0.0 if site.step_pass.token.run.mode is Mode.DRY_RUN else seconds
        self.count = 1  # A sleep that is asked for again starts over.


class _Ask(_Wait):
    def __init__(self, site: CallSite, question: Question) -> None:
        # Left out when unused, so that a question that was recorded without them keeps its id.
        options = {"type": question.type, _OBJECTION: question.objection}
        values = {"question": question.text, "choices": question.choices}
        values |= {name: value for name, value in options.items() if value is not None}
        super().__init__(site, ASK, values, question.returns)
        step_pass = site.step_pass
        if step_pass.token.run.mode is Mode.DRY_RUN:
            answer = simulated_answer(values, step_pass.assignment.simulators, question.sample)
            data = dumps(encode(answer, own_type(answer)))
            self._seconds, self._result = 0.0, step_pass.pack(data, "an answer")

    async def load_outcome(self, state: e.CallState) -> None:
        if state.status is not CallStatus.RETURNED or state.result is None:
            return await super().load_outcome(state)
        stored = await self.driver.payloads.fetch(state)
        self.outcome = Value(GivenAnswer(stored[state.result], by_person=bool(state.by)))
