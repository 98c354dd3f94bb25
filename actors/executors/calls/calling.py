"""Where a call gets its outcome: from the record, or by being sent once it is safe to."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from attrs import evolve

from affidavit.actors.executors.attempt import Flight, Place
from affidavit.actors.executors.calls.authority import (
    check_authority,
    check_may_write,
    grant_of,
    proceed,
)
from affidavit.actors.executors.calls.binding import Bound, bind
from affidavit.actors.executors.calls.dispatch import Dispatch
from affidavit.actors.executors.calls.flights import abandon, fly, launch
from affidavit.actors.executors.calls.recorded import (
    NOT_SENT,
    answer_from_record,
    deliver,
    look_up,
    settled_state,
    wait_out_abandoned,
    was_abandoned,
    was_outrun,
)
from affidavit.actors.executors.calls.streaming import Chunks
from affidavit.actors.executors.divergence import diverge, hold, leave_replay
from affidavit.actors.executors.tape import Cue
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.reading.arguments import read_result
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.values.codec import decode
from affidavit.contracts.vocabulary import CallStatus, Effect, Mode


class ToolCall:
    def __init__(self, place: Place, context_at: Callable[[Place], object]) -> None:
        self._place = place
        self._context_at = context_at
        self._began = loop.now()

    async def result(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place, flight = self._place, None
        call, bound, cue = await self._begin(tool, args, kwargs)
        try:
            await wait_out_abandoned(place, cue)
            cue = await self._clear(call, bound, cue)
            if cue is not None and cue.answers:
                state = await answer_from_record(place, call, bound.arguments, cue)
            else:
                dispatch = await self._dispatch(call, bound, cue, None)
                flight = dispatch.flight
                state = await settled_state(place, call, await fly(place, flight, dispatch.send))
            return await deliver(place, state, tool)
        except Exception:
            raise
        except BaseException:
            self._left(call, bound, cue, flight)
            raise

    def _left(self, call: e.Call, bound: Bound, cue: Cue | None, flight: Flight | None) -> None:
        """The step's own code, say by a timeout, stopped waiting for a call and may try again."""
        place, attempt = self._place, self._place.attempt
        if attempt.refusal(place):
            return
        if call.effect is Effect.WRITE:
            if cue is None and attempt.tape.replaying:
                # Recorded answers come at once. A live run would have had the time to send it.
                attempt.unkept.append(bound.arguments)
                return leave_replay(attempt, call)
            if flight is not None and flight.dispatched:
                # It can't go on in the belief that the write didn't happen.
                return attempt.doom(m.Suspended(again=True))
            place.track.give_back(call, cue)
            if flight is not None:
                attempt.forsaken[call.id] = flight
        if not (cue and (cue.loan or may_have_written(cue.state))):
            attempt.unkept.append(bound.arguments)
            waited_us = round((loop.now() - self._began) * 10**6)
            attempt.unnoted.append(e.CallLeft(call, waited_us))

    async def chunks(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        """A write's chunks come after its receipt, since a step never sees an unknown outcome."""
        if tool.spec.effect is Effect.WRITE or self._place.attempt.token.run.mode is Mode.DRY_RUN:
            for chunk in await self.result(tool, args, kwargs) or ():
                yield chunk
            return
        call, bound, cue = await self._begin(tool, args, kwargs)
        untouched = True
        try:
            async with aclosing(self._stream(call, bound, cue)) as stream:
                async for chunk in stream:
                    untouched = False
                    yield chunk
        except Exception:
            raise
        except BaseException:
            if untouched:
                self._left(call, bound, cue, None)
            raise

    async def _stream(
        self, call: e.Call, bound: Bound, cue: Cue | None
    ) -> AsyncGenerator[Any, None]:
        place, tool = self._place, bound.tool
        if cue is not None and (cue.state.left or was_outrun(place, cue)):
            await wait_out_abandoned(place, cue)
        cue = await self._clear(call, bound, cue)
        if cue is not None and (cue.answers or was_abandoned(place, cue)):
            state = await answer_from_record(place, call, bound.arguments, cue)
            if state.result is not None:
                payloads = await place.attempt.shop.custody.fetch(
                    place.attempt.token.tenant, [state.result]
                )
                for chunk in read_result(payloads[state.result], tool):
                    yield chunk
            if not cue.answers:
                await wait_out_abandoned(place, cue)
                await diverge(place, call, None)
            await place.track.wait_for_end(cue)
        else:
            live = Chunks()
            dispatch = await self._dispatch(call, bound, cue, live)
            reply = launch(place, dispatch.flight, dispatch.send, live.wake)
            seen = 0
            try:
                while seen < len(live.trees) or dispatch.flight in place.attempt.flights:
                    if seen < len(live.trees):
                        seen += 1
                        yield decode(live.trees[seen - 1], tool.function.returns)
                    else:
                        await live.more.wait()
            finally:
                abandon(place, dispatch.flight)
            state = await settled_state(place, call, await reply.wait())
        if state.status is not CallStatus.RETURNED:
            await deliver(place, state, tool)

    async def _begin(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[e.Call, Bound, Cue | None]:
        place, spec = self._place, tool.spec
        await check_authority(place)
        grant_of(place.attempt.order.spec.id, place.attempt.tools, tool, args)
        if spec.effect is Effect.WRITE:
            check_may_write(place, f"tool {spec.name!r}")
        bound = await bind(tool, args, kwargs, place.attempt.shop.settings)
        call, cue = await look_up(place, spec.name, spec.effect, bound.digest, bound.arguments)
        return call, bound, cue

    async def _clear(self, call: e.Call, bound: Bound, cue: Cue | None) -> Cue | None:
        """Hold a new write or model call until it is safe. In a fork, another may answer it."""
        place, tape = self._place, self._place.track.tape
        if forsaken := place.attempt.forsaken.get(call.id):
            await place.attempt.wait_for_landing(forsaken)
        is_new = cue is None or cue.state.status in NOT_SENT
        if not is_new or call.effect is Effect.READ or tape.replaying:
            return cue
        if tape.is_blank:
            return cue
        if call.effect is Effect.WRITE and cue is None and (adopted := tape.adopt(call)):
            return adopted
        await hold(place, call, bound.arguments)
        return cue

    async def _dispatch(
        self, call: e.Call, bound: Bound, cue: Cue | None, live: Chunks | None
    ) -> Dispatch:
        attempt = self._place.attempt
        recorded = cue.state if cue and cue.loan is None else None
        pinned = recorded is not None and (
            call.effect is Effect.WRITE or recorded.approved or not recorded.tries
        )
        if recorded and pinned and recorded.call.arguments != call.arguments:
            # `identity` lets arguments vary. What was approved, or sent before, is what is sent.
            call, ref = recorded.call, recorded.call.arguments
            payloads = await attempt.shop.custody.fetch(attempt.token.tenant, [ref])
            bound = evolve(bound, arguments=Payload(ref, payloads[ref]))
        await proceed(self._place, recorded=cue is not None)
        return Dispatch(self._place, call, bound, recorded, self._context_at, live)
