"""The one way from asking for a tool, a wait, a child flow or a map to getting its outcome.

The caller only waits here. What the matcher lets go is sent or recalled in a task of its own, so
that no cancellation of the caller can come between a tool's effect and the recording of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TypeAlias, assert_never

import anyio

from affidavit.actors.executors.call_site import CallSite, acting_for, calling_thread
from affidavit.actors.executors.calls.rest import Rest, askers_around
from affidavit.actors.executors.calls.sibling_tasks import has_other_work
from affidavit.actors.executors.divergence import diverge, stop_at_refusal
from affidavit.actors.executors.outcomes import read_outcome
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.actors.usercode.cancellation import Unwound, cancel_again
from affidavit.actors.usercode.containment import Error, Value
from affidavit.contracts.matching.differences import describe_ambiguity
from affidavit.contracts.matching.incoming import MAIN, Action, IncomingCall, Phase
from affidavit.contracts.names import step_name
from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.calls import is_unreleased
from affidavit.contracts.record.events import (
    CallFailed,
    CallGivenUp,
    CallReceipt,
    CallState,
    Warned,
)
from affidavit.contracts.record.state import is_unknown_write
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.verdicts.comparison.replays import UNSURE
from affidavit.contracts.vocabulary import CallStatus, Cut, Effect

_Work: TypeAlias = Callable[[PendingCall], Awaitable[m.Ruling | Value | Error | None]]

_SHORTEST_PAUSE_SECONDS = 0.002


class OpenCall(ABC):
    """A call from when its code asks for it until that takes the outcome or gives up."""

    tool: Tool | None = None
    payloads: tuple[Payload, ...] = ()
    """The payloads that `incoming` refers to."""
    receipt: CallReceipt | CallFailed | None = None
    """For a wait, an outcome that is recorded only if the caller takes it."""
    _rest: Rest | None = None
    """Set if it waits for a request, or did in an earlier pass."""

    def __init__(self, site: CallSite, incoming: IncomingCall) -> None:
        self.site, self.incoming = site, incoming
        self.step_pass, self.driver = site.step_pass, site.execution.drive()
        self.pending: PendingCall | None = None
        self.outcome: Value | Error | None = None
        self.count = 0
        """How many items a map has started, or how much the caller has had of a stream."""
        self.in_thread = acting_for.get() is not None
        self._thread = calling_thread() if self.in_thread else None
        self.waiter: object = None
        """The caller's task, while it waits here."""
        self.context = copy_context()
        self._asked_at = self.step_pass.services.now()
        self._wins_before = self.driver.wins
        self._woken: loop.Event | None = None
        self._cancellation: BaseException | None = None
        self._main_task_moved_on = False

    @abstractmethod
    def send(self, pending: PendingCall) -> Awaitable[m.Ruling | Value | Error]:
        """Make the call. A refusal that it raises stops the pass for now."""

    @property
    def is_in_flight(self) -> bool:
        return self.pending is not None and not self.pending.finished

    @property
    def is_on_another_loop(self) -> bool:
        return self.in_thread and self._thread is None

    @property
    def has_lost(self) -> bool:
        """For a call under way: a wait beside it has ended, and its caller has then given it up."""
        is_given_up = self.incoming.phase is Phase.CLOSED or self.site.is_over
        return is_given_up and self.driver.wins > self._wins_before

    # In the caller's task

    async def result(self) -> Any:
        """Ask, wait and return the outcome. A write that is cancelled under way ends the pass."""
        await self.ask()
        try:
            await self.wait_until(self.is_delivering)
        except BaseException:
            self.leave()
            raise
        return self.take_outcome()

    async def ask(self) -> None:
        """Tell the matcher of the call. It answers through `carry_out`, now or later."""
        site, incoming, driver = self.site, self.incoming, self.driver
        if refusal := site.refusal():
            await anyio.lowlevel.checkpoint()
            raise refusal
        if not site.may_begin:
            await site.park()
        incoming.caller, incoming.at_us = site.caller(), driver.elapsed_us()
        if driver.policy.trial:
            backends = loop.backend(), self.step_pass.token.run.backend
            incoming.order_is_chance = self.in_thread or "trio" in backends
        driver.callers[incoming] = self
        site.execution.asked.append(incoming.tool)
        if incoming.caller is MAIN or incoming.streams:
            driver.watch(None)  # This call's turns, or its chunks, are what moves it on.
        elif site.visit.outer is None and len(driver.callers) == 1:
            driver.watch(site.visit.main_task)
        if self._thread is not None:
            driver.thread_yielded(self._thread)
        driver.matcher.ask(incoming)
        driver.act()

    async def wait_until(self, is_done: Callable[[], object]) -> None:
        """The matcher may put off a cancellation, so that it falls where it fell in the run."""
        incoming, driver = self.incoming, self.driver
        while incoming.cancel_is_final or not is_done():
            if self.step_pass.closed:
                raise Unwound
            put_off = self._cancellation
            if put_off is not None and (self.site.is_over or not incoming.cancelled):
                self._cancellation = None
                raise put_off
            self._woken, self.waiter = loop.new_event(), loop.current_task()
            try:
                if put_off is None:
                    await self._woken.wait()
                else:
                    with anyio.CancelScope(shield=True, deadline=driver.canceller.deadline):
                        await self._woken.wait()
            except anyio.get_cancelled_exc_class() as cancellation:
                if self.site.is_over or driver.matcher.cancel(incoming):
                    raise
                self._cancellation = cancellation
                driver.act()
            finally:
                self.waiter = None

    def is_delivering(self) -> bool:
        return self.incoming.phase is Phase.DELIVERING

    def take_outcome(self) -> Any:
        """Tell the matcher that the call is delivered, and return its value or raise its error."""
        waited_us = (
            self.driver.elapsed_us() - self.incoming.at_us if self._main_task_moved_on else 0
        )
        self._close()
        if self._thread is not None:
            self.driver.follow(self._thread, self.incoming)
        self.driver.matcher.delivered(self.incoming, self.count, waited_us)
        if self.driver.callers and (self._rest or self.incoming.effect is Effect.WAIT):
            self.driver.wins += 1
            if self._rest is not None:
                self._rest.won_at = loop.now()
            # A map's items don't race each other.
            is_item = self.site.visit.outer is not None
            self.driver.has_winner |= not is_item or self.rest().is_racing(self.site.path)
        elif isinstance(self.driver.watcher, Rest):
            self.driver.watcher.note_answer()
        if self.receipt is not None:
            self._close_wait(self.receipt)
        self.driver.act()
        if self._cancellation is not None:
            cancel_again(self._cancellation)
        if isinstance(self.outcome, Error):
            raise self.outcome.error
        return self.outcome and self.outcome.value

    def leave(self) -> None:
        """The caller has stopped waiting, say by a timeout of its own, and may ask again."""
        step_pass, incoming, over = self.step_pass, self.incoming, self.site.is_over
        if not over and self.pending is None and self._is_unknown_write():
            # Started only so that `reconcile` runs. Stopping it below prevents a resend.
            self._start(self.send)
        if (pending := self.pending) is not None:
            outlives_step = step_pass.returned and pending.serves_a_write
            if not (pending.finished or outlives_step or incoming.from_record):
                pending.stop(Cut.STOPPED if over else Cut.ABANDONED)
            if incoming.effect is Effect.WRITE and pending.dispatched and not over:
                # The step can't go on in the belief that the write didn't happen.
                step_pass.end_with(m.Suspended(again=True))
                if not self.site.visit.is_stopped:
                    step_pass.unsent_events.append(CallGivenUp(incoming.key))
        if over:
            self.driver.matcher.stop()
        was_asked = incoming.recorded and is_unreleased(incoming.recorded.state)
        was_given_up = incoming.slot is not None and incoming.slot.was_given_up
        self._close()
        self.driver.matcher.leave(incoming, self.driver.elapsed_us(), self.count)
        is_wait = self._rest or was_asked or incoming.effect is Effect.WAIT
        tool_has_lost = self.site.inside is not None and self.site.inside.cut is Cut.ABANDONED
        goes_on = tool_has_lost or not (over or step_pass.ending)
        if is_wait and goes_on and not (was_given_up or step_pass.replaying or step_pass.closed):
            self._close_wait(None)
        self.driver.act()

    def _close_wait(self, outcome: CallReceipt | CallFailed | None) -> None:
        """The planner is told at once, since the code's next call may be a long way off."""
        self.driver.note_turns()
        self.step_pass.unsent_events.append(m.WaitClosed(self.incoming.key, outcome))
        self.step_pass.services.tasks.start_soon(self.step_pass.tell_planner, None)

    def _close(self) -> None:
        del self.driver.callers[self.incoming]
        if self._rest is not None:
            self._rest.rivals.discard(self.incoming)
        if self.incoming.caller is MAIN:
            self.driver.watch(self.site.visit.main_task)

    # From the driver

    def wake(self) -> None:
        if self._woken is not None:
            self._woken.set()

    def carry_out(self, action: Action) -> None:
        match action:
            case Action.SEND:
                self._start(self.send)
            case Action.RECALL:
                self._start(self._recall)
            case Action.DELIVER:
                self._main_task_moved_on = self.driver.has_moved_on()
                self.wake()
            case Action.LET_CANCEL:
                self.wake()
            case Action.PACE:
                self.step_pass.end_with(m.Suspended(paced=True))
            case Action.DIVERGE:
                self._start(self._diverge)
            case Action.AMBIGUOUS:
                self._start(partial(self._diverge, because=describe_ambiguity(self.incoming)))
            case _:
                assert_never(action)

    def on_outcome(self, state: CallState | None) -> None:
        self.driver.matcher.ready(self.incoming)

    # In a task of its own

    def _start(self, work: _Work) -> None:
        """Give the call its own task, in which `_fetch` does `work`."""
        site, step_pass, incoming = self.site, self.step_pass, self.incoming
        if step_pass.closed or (work == self.send and (site.is_over or not site.may_begin)):
            return
        if work == self.send and not self._may_send():
            work = self._withhold
        earlier = step_pass.pending_by_key.get(incoming.key)
        pending = self.pending = step_pass.begin(incoming.key, incoming.effect, site.inside, self)
        pending.dispatched = self._is_unknown_write()
        state = incoming.recorded and incoming.recorded.state
        if state and (state.approved or state.by or is_unreleased(state)):
            self.enter_race()
        self.context.run(step_pass.services.tasks.start_soon, self._fetch, work, pending, earlier)

    def rest(self) -> Rest:
        driver = self.driver
        if not isinstance(driver.watcher, Rest):
            driver.watcher = Rest(self.site, partial(_has_other_work, self.site))
        return driver.watcher

    def enter_race(self) -> None:
        """From here on, a sleep beside this call ends only in its turn."""
        if self.incoming.phase is not Phase.CLOSED:
            self._rest = self.rest()
            self._rest.rivals.add(self.incoming)
            if self.incoming.recorded is None and any(askers_around(self.site)):
                self.driver.matcher.list_turns()

    async def until_released(self, pending: PendingCall) -> m.Released | m.Parked | None:
        """After the ruling `Waiting`. `None` if its caller no longer waits."""
        if pending.is_stopped or self.site.is_over:
            if pending.cut is Cut.ABANDONED and not self.site.is_over:
                self._close_wait(None)  # It gave up before the request was opened.
            return None
        self.enter_race()
        return await self.rest().wait(self.incoming, pending)

    def _may_send(self) -> bool:
        """An upgrade's trial doesn't even read a framework's own memory."""
        is_memory = self.driver.policy.trial and self.tool is not None and not self.tool.in_plan
        return not is_memory and self.driver.matcher.may_send(self.incoming)

    async def _withhold(self, pending: PendingCall) -> m.Ruling:
        return m.Parked()

    async def _fetch(self, work: _Work, pending: PendingCall, earlier: PendingCall | None) -> None:
        """Get the outcome by `work`, such as `send` or `_recall`, and tell the matcher.

        `earlier` is the same call, if it is still under way from when it was last asked for.
        """
        site, step_pass, incoming = self.site, self.step_pass, self.incoming
        if earlier is not None and incoming.effect is not None:
            await earlier.wait()
        state = None
        try:
            ruling = await work(pending)
            if isinstance(ruling, m.Unrecorded) and self._may_be_made_anew():
                step_pass.finish(incoming.key, pending)
                self.driver.matcher.make_anew(incoming)
                return self.driver.act()
            while isinstance(ruling, m.Waiting):
                ruling = await self.after_waiting(pending)
            if ruling is not None:
                state = await self._apply_ruling(ruling, pending)
            if incoming.slot is not None:
                await self._let_timeouts_fire(pending)
        except Refusal as refusal:
            await stop_at_refusal(step_pass, refusal)
        step_pass.finish(incoming.key, pending)
        self.driver.matcher.fetched(incoming, state)
        if self.outcome is not None:
            self.on_outcome(state)
        elif incoming.phase is not Phase.CLOSED and not site.is_over:
            await step_pass.mark_stuck(site.inside, site.path)
        self.driver.act()

    def _may_be_made_anew(self) -> bool:
        """A fork is refused an inherited outcome whose signal has gone to another call."""
        recorded = self.incoming.recorded
        is_inherited = recorded is not None and recorded.inherited is not None
        return (
            is_inherited and self.driver.policy.sends and self.incoming.effect is not Effect.WRITE
        )

    async def after_waiting(self, pending: PendingCall) -> m.Ruling | Value | Error | None:
        released = await self.until_released(pending)
        return await self.send(pending) if isinstance(released, m.Released) else released

    async def _let_timeouts_fire(self, pending: PendingCall) -> None:
        """Delay the answer as in the run, if a timeout that cancels nothing came before it then.

        Such a timeout, as `asyncio.wait` has, takes no turn, so only the clock can repeat the
        order.
        """
        slot = self.incoming.slot
        if (
            slot is not None
            and slot.end is not None
            and slot.end.waited_us
            and not slot.was_given_up
        ):
            with pending.canceller.scope():
                await anyio.sleep_until(self._asked_at + slot.end.waited_us / 10**6)

    def _is_unknown_write(self) -> bool:
        recorded = self.incoming.recorded
        return (
            recorded is not None and recorded.inherited is None and is_unknown_write(recorded.state)
        )

    async def _recall(self, pending: PendingCall) -> m.Ruling:
        incoming, recorded = self.incoming, self.incoming.recorded
        assert recorded is not None and incoming.call is not None
        ruling: m.Ruling = m.Recorded(recorded.state)
        if recorded.inherited is not None:
            self.step_pass.unsent_payloads += self.payloads
            reply: Reply[m.Ruling] = Reply()
            arguments = next(p.data for p in self.payloads if p.ref == incoming.arguments)
            token, source = self.step_pass.token, recorded.state.call.id
            await self.site.tell_planner(
                m.ReuseCall(token, incoming.call, arguments, source, reply)
            )
            ruling = await reply.wait()
        if incoming.pace_us:
            await self._pace(pending, recorded.state)
        return ruling

    async def _apply_ruling(
        self, ruling: m.Ruling | Value | Error, pending: PendingCall
    ) -> CallState | None:
        """Set `outcome`, or else diverge or park. Gives the call's state if it is recorded."""
        match ruling:
            case m.Recorded(state):
                if self.incoming.phase is not Phase.CLOSED:
                    await self.load_outcome(state)
                return state
            case Value() | Error():
                self.outcome = ruling
            case m.Unrecorded():
                await self._diverge(pending)
            case _:
                self._park(pending, in_doubt=isinstance(ruling, m.Parked) and ruling.in_doubt)
        return None

    async def load_outcome(self, state: CallState) -> None:
        if self.incoming.recorded is None:
            refs = state.result, state.error
            stored = await self.step_pass.services.store.fetch(self.step_pass.token.key, refs)
        else:
            stored = await self.driver.payloads.fetch(state)
        self.outcome = await read_outcome(state, stored, self.tool)

    def _park(self, pending: PendingCall, *, in_doubt: bool) -> None:
        """The call has no outcome in this pass, which therefore ends.

        It doesn't if the call was only cut along with its caller, or with the tool that made it.
        """
        step_pass = self.step_pass
        if self.incoming.effect is not None and (
            pending.cut is Cut.ABANDONED or (pending.outer and pending.is_stopped)
        ):
            return
        step_pass.parked = True
        is_child = self.incoming.effect is None and self.driver.policy.sends
        if self.site.inside is not None:
            has_lost = is_child and any(a.has_lost for a in (self, *askers_around(self.site)))
            step_pass.end_with(m.Suspended(lost=(self.incoming.key,) * has_lost))
        elif is_child:
            self.driver.parked_children += ((self.incoming.key, self._wins_before),)
            self.rest().child_parked(self.incoming)
        step_pass.stopped_in_time |= not step_pass.canceller.expired
        self.driver.matcher.park(self.incoming, in_doubt=in_doubt)

    async def _diverge(self, pending: PendingCall, because: str | None = None) -> None:
        incoming = self.incoming
        self.step_pass.unsent_payloads += self.payloads
        await diverge(self.step_pass, incoming.call, incoming.against, because=because)

    async def _pace(self, pending: PendingCall, state: CallState) -> None:
        """In a replay or a fork, give the work beside this call the time that it had in the run."""
        driver, step_pass = self.driver, self.step_pass
        due = self._asked_at + self.incoming.pace_us / 10**6 - loop.now()
        if due < _SHORTEST_PAUSE_SECONDS or not (driver.policy.paced or _has_other_work(self.site)):
            return
        seconds = min(due, step_pass.services.settings.divergence_seconds - driver.paced_seconds)
        driver.paced_seconds += seconds
        with pending.canceller.scope():
            await anyio.sleep(seconds)
        is_cut_short = seconds < due and step_pass.replaying
        if is_cut_short and state.status is CallStatus.FAILED and _has_other_work(self.site):
            summary = (
                f"Step {step_name(state.call.step)!r} had other work running when "
                f"{state.call.tool} failed, after longer than divergence_seconds, so a write by "
                "that work can't be ruled out"
            )
            step_pass.unsent_events.append(Warned(UNSURE, summary))


def _has_other_work(site: CallSite) -> bool:
    calls = [call for call in site.execution.drive().callers.values() if isinstance(call, OpenCall)]
    in_threads = sum(call.in_thread for call in calls)
    return has_other_work(site, {call.waiter for call in calls}, in_threads=in_threads)
