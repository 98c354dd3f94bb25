"""`ctx.sleep` and `ctx.ask`: calls that the runtime answers itself, recorded like any other."""

from collections.abc import Mapping
from typing import Any

import anyio

from affidavit.actors.executors.calls.authority import check_authority
from affidavit.actors.executors.calls.path import OpenCall
from affidavit.actors.executors.calls.simulation import simulated_answer
from affidavit.actors.executors.site import Site
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.budgets import NO_COST
from affidavit.contracts.matching.tickets import Ticket
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import ASK, SLEEP
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest, dumps, loads
from affidavit.contracts.vocabulary import Cut, Effect, Mode, RequestKind

_NOTHING = Payload.of(dumps(None))


async def sleep(site: Site, seconds: float) -> None:
    await check_authority(site)
    await _Wait(site, SLEEP, {"seconds": seconds}, seconds).result()


async def ask(site: Site, question: object, choices: list[Any] | None) -> Any:
    await check_authority(site)
    return await _Wait(site, ASK, {"question": question, "choices": choices}, None).result()


class _Wait(OpenCall):
    """With no `seconds`, it waits for a person."""

    def __init__(
        self, site: Site, name: str, values: Mapping[str, Any], seconds: float | None
    ) -> None:
        step_pass, limits = site.step_pass, site.step_pass.limits
        data = dumps({key: encode(value, path=key, limits=limits) for key, value in values.items()})
        limits.check_payload("The question", len(data))
        arguments = step_pass.pack(data, "a question")
        self.payloads, self._seconds, self._result = (arguments,), seconds, _NOTHING
        if step_pass.token.run.mode is Mode.DRY_RUN:
            answer = simulated_answer(values, step_pass.order.simulators) if name == ASK else None
            self._seconds, self._result = 0.0, step_pass.pack(dumps(encode(answer)), "an answer")
        ticket = Ticket(
            path=site.path,
            counts=site.visit.counts,
            tool=name,
            digest=digest(loads(arguments.data)) + site.salt,
            effect=Effect.WAIT,
            arguments=arguments.ref,
        )
        super().__init__(site, ticket)
        self.count = int(name == SLEEP)  # A sleep that is asked for again starts over.

    async def send(self, pending: PendingCall) -> m.Ruling:
        step_pass, token, call = self.step_pass, self.step_pass.token, self.ticket.call
        assert call is not None
        if pending.is_stopped:
            return m.Parked()
        step_pass.unoffered += *self.payloads, self._result
        needs = RequestKind.QUESTION if self._seconds is None else None
        reply: Reply[m.Ruling] = Reply()
        await self.site.tell_planner(
            m.Propose(token, call, self.payloads[0].data, NO_COST, needs, reply)
        )
        ruling = await reply.wait()
        if self._seconds is None or not isinstance(ruling, m.Granted):
            return ruling
        # Counted from the first intent, so a sleep that was cut sleeps only what is left.
        slept_seconds = (ruling.now_us - ruling.state.started_us) / 10**6
        with pending.leash.scope() as scope:
            await anyio.sleep(max(0.0, self._seconds - slept_seconds))
        outcome: e.CallReceipt | e.CallUnknown = e.CallReceipt(call.id, self._result.ref)
        if scope.cancelled_caught:
            outcome = e.CallUnknown(call.id, pending.cut or Cut.STOPPED)
        settled: Reply[m.Settled] = Reply()
        await step_pass.tell_planner(m.Settle(token.key, outcome, False, settled))
        state = await settled.wait()
        return m.Parked() if scope.cancelled_caught else state
