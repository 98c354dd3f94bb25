"""The open waits of a step's or a tool's code, which are released one at a time when it is at rest.

Code is at rest when it has no call in flight and its ready tasks have run. The planner then names
the wait that was met first. If none is, the pass is parked. The waits of a tool or a child flow
race with those of the code around it, so the innermost code asks for them all.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol, cast

import anyio
from attrs import define, field

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.calls.sibling_tasks import waits_for_a_task
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.matching.incoming import IncomingCall, Phase
from affidavit.contracts.names import parent
from affidavit.contracts.vocabulary import Effect

_UNSEEN_SECONDS = 0.25
"""How long code on a worker or another loop, with no answer to act on, must be silent to rest."""
_FIRST_PAUSE_SECONDS = 0.001
_AT_HAND = (Phase.READY, Phase.DELIVERING)


class Asker(Protocol):
    """The open call that a tool or a child flow runs for."""

    site: CallSite
    incoming: IncomingCall

    @property
    def has_lost(self) -> bool: ...

    def rest(self) -> "Rest": ...

    def enter_race(self) -> None: ...


def askers_around(site: CallSite) -> Iterator[Asker]:
    """From the innermost outwards."""
    step_pass, token = site.step_pass, site.step_pass.token
    if site.inside is not None:
        found = step_pass.pending.get(site.inside)
    else:
        found = step_pass.services.child_askers.get((token.key, parent(token.step)))
    if found is not None:
        yield (asker := cast(Asker, found))
        yield from askers_around(asker.site)


@define(eq=False)
class _Waiter:
    needs_rest: bool
    """False for a sleep that has yet to end."""
    woken: loop.Event = field(factory=loop.new_event)
    ruling: m.Released | m.Parked | None = None


class Rest:
    def __init__(self, site: CallSite, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says whether a task of the code is working outside a call."""
        self.rivals: set[IncomingCall] = set()
        """The open calls that wait for a request, or did. A sleep may not overtake them."""
        self.won_at = -math.inf
        """When the last of them was handed its outcome."""
        self._site, self._is_busy = site, is_busy
        self._step_pass, self._driver = site.step_pass, site.execution.drive()
        self._patience = self._step_pass.services.settings.divergence_seconds
        self._waiters: dict[IncomingCall, _Waiter] = {}
        self._parked_children: set[IncomingCall] = set()
        self._inner: dict[Rest, IncomingCall] = {}
        """The code with waits that runs inside this code's calls."""
        self._blocked: set[IncomingCall] = set()
        """Calls that may need what a wait holds back, and so count as at rest."""
        self._look_for_blocked: loop.CancelScope | None = None
        inherited = self._step_pass.assignment.history.inherited
        self._inherits_signals = any(each.state.signal for each in inherited)
        self._changes = 0
        self._is_watching = self._is_asking = self._closed = False
        self._step_pass.on_stuck[self._wake_watchers] = None

    async def wait(
        self,
        incoming: IncomingCall,
        pending: PendingCall,
        sleep_seconds: float | None = None,
        *,
        is_raced: bool = False,
    ) -> m.Released | m.Parked | None:
        """Until the call is released or parked. `None` if it was stopped, or its code has ended."""
        waiter = self._waiters[incoming] = _Waiter(needs_rest=False)
        self._step_pass.mark_waiting(pending)
        self.changed()
        with pending.canceller.scope():
            if sleep_seconds is not None:
                began = loop.now()
                with loop.cancel_scope(began + sleep_seconds):
                    await waiter.woken.wait()
                if waiter.ruling is None and any(r._driver.has_winner for r in self._line()):
                    await self._let_winner_act(began)
                is_raced |= any(rest.rivals or rest._is_raced_inside() for rest in self._line())
                if waiter.ruling is None and not is_raced:
                    waiter.ruling = m.Released(incoming.key, None, by_deadline=True)
            if waiter.ruling is None and not self._closed:
                waiter.needs_rest = True
                self._watch()
                await waiter.woken.wait()
        self._waiters.pop(incoming, None)
        pending.is_waiting = False
        return None if pending.is_stopped else waiter.ruling

    async def _let_winner_act(self, began: float) -> None:
        """A sleep has ended just after its rival, whose code may be about to give the sleep up."""
        won = [rest for rest in self._line() if rest.won_at >= began]
        await loop.let_ready_tasks_run()
        while not self._closed and any(
            loop.now() < rest.won_at + self._patience and (rest._is_unseen() or rest._is_busy())
            for rest in won
        ):
            await anyio.sleep(_UNSEEN_SECONDS / 4)

    def child_parked(self, incoming: IncomingCall) -> None:
        """If the code still waits for it, the pass ends once it has released all that it can."""
        self._parked_children.add(incoming)

    def is_racing(self, path: str) -> bool:
        """Whether code at `path`, or code that waits for it to end, has a wait open."""
        return any(f"{path}/".startswith(f"{incoming.path}/") for incoming in self._waiters)

    def note_answer(self) -> None:
        """Code that can't be seen may be slow to follow an answer with its next call."""
        if self.rivals and self._is_unseen():
            self._driver.has_winner = True

    def changed(self) -> None:
        self._changes += 1
        self._wake_watchers()

    def close(self) -> None:
        self._closed = True
        self._step_pass.on_stuck.pop(self._wake_watchers, None)
        for waiter in self._waiters.values():
            if waiter.needs_rest:
                waiter.woken.set()
        if self._look_for_blocked is not None:
            self._look_for_blocked.cancel()
        for outer, _ in self._around():
            outer._inner.pop(self, None)
        self._wake_watchers()

    # When to ask

    def _wake_watchers(self) -> None:
        for rest in (self, *self._inner):
            if not rest._is_watching and rest._needs_rest():
                rest._watch()

    def _watch(self) -> None:
        self._changes += 1
        if not self._is_watching:
            self._is_watching = True
            self._step_pass.services.tasks.start_soon(self._act_when_at_rest)

    def _around(self) -> list[tuple["Rest", IncomingCall]]:
        """The code around this that is still running, each with its call that leads here."""
        return [(a.rest(), a.incoming) for a in askers_around(self._site) if not a.site.is_over]

    def _line(self) -> list["Rest"]:
        return [*(outer for outer, _ in reversed(self._around())), self]

    def _needs_rest(self) -> bool:
        is_wanted = any(waiter.needs_rest for waiter in self._waiters.values()) or any(
            child.phase is not Phase.CLOSED for child in self._parked_children
        )
        return is_wanted and self._site.may_begin and not (self._closed or self._site.is_over)

    def _in_flight(self) -> Iterator[IncomingCall]:
        for incoming, caller in reversed(self._driver.callers.items()):
            if caller.is_in_flight and not (incoming in self._waiters or incoming in self._blocked):
                yield incoming

    def _has_nothing_in_flight(self) -> bool:
        return not (self._driver.matcher.caller_is_running or any(self._in_flight()))

    def _is_raced_inside(self) -> bool:
        return any(inner.rivals for inner in self._inner)

    def _is_deciding(self, leads_in: IncomingCall) -> bool:
        """Whether a tool in flight here may settle a race, and have the code give `leads_in` up.

        Other child flows don't count, since one may be queued for the slot that this one holds. Nor
        does a tool that is stuck at a parked call, and so will never end.
        """
        if not (self._waiters or self.rivals or self._driver.has_winner):
            return False
        if self._is_asking or self._driver.matcher.caller_is_running:
            return True
        resting = {
            call
            for inner, call in self._inner.items()
            if inner._needs_rest() and inner._has_nothing_in_flight()
        }
        pending = self._step_pass.pending_by_key
        return any(
            call.effect is not None
            and call is not leads_in
            and call not in resting
            and not (call.key in pending and pending[call.key].parked_inside)
            for call in self._in_flight()
        )

    def _may_ask(self) -> bool:
        around = self._around()
        for outer, call in around:
            outer._inner[self] = call
        return (
            self._needs_rest()
            and not self._is_asking
            and self._has_nothing_in_flight()
            and not any(outer._is_deciding(call) for outer, call in around)
        )

    async def _act_when_at_rest(self) -> None:
        """Ends when something is in flight, since the end of that is a change."""
        while self._may_ask():
            seen = self._changes
            await self._let_code_run(seen)
            if seen == self._changes and self._may_ask():
                for rest in self._line():
                    rest._driver.has_winner = False
                if not await self._ask_planner(seen):
                    break
        self._is_watching = False
        if self._needs_rest() and self._look_for_blocked is None:
            self._look_for_blocked = loop.cancel_scope(math.inf)
            self._step_pass.services.tasks.start_soon(self._find_blocked, self._look_for_blocked)

    async def _let_code_run(self, seen: int) -> None:
        """Nothing tells of work outside a call, so this looks again after ever longer pauses."""
        await loop.let_ready_tasks_run()
        began, pause = loop.now(), _FIRST_PAUSE_SECONDS
        silence = _UNSEEN_SECONDS * self._is_unseen()
        while seen == self._changes and (
            loop.now() < began + silence
            or (loop.now() < began + self._patience and self._is_unsettled())
        ):
            await anyio.sleep(pause)
            await loop.let_ready_tasks_run()
            pause = min(2 * pause, _UNSEEN_SECONDS / 4)

    def _is_unsettled(self) -> bool:
        """Whether a winner may yet give up the rest, or the code has recorded waits to open."""
        *around, _ = line = self._line()
        return any(outer._is_catching_up() for outer in around) or any(
            (rest._driver.has_winner or rest._driver.matcher.expects_signal)
            and (rest._is_unseen() or rest._is_busy())
            for rest in line
        )

    def _is_catching_up(self) -> bool:
        matcher = self._driver.matcher
        return (
            not matcher.caught_up
            or any(call.phase in _AT_HAND for call in self._driver.callers)
            or any(call.effect is Effect.WAIT or call.from_record for call in self._in_flight())
        )

    def _is_unseen(self) -> bool:
        site, step_pass = self._site, self._step_pass
        tool = step_pass.tools.get(site.call.tool) if site.call else None
        remote = tool.tool.spec.remote if tool else step_pass.assignment.spec.remote
        callers = self._driver.callers.values()
        return bool(remote and site.workers) or any(c.is_on_another_loop for c in callers)

    async def _find_blocked(self, scope: loop.CancelScope) -> None:
        """A call may need what another wait holds back, and would then never end.

        An approved tool may wait for a task. Any call may wait for room in a budget or a quota,
        which the reserve of the tool that has this wait has taken.
        """
        pause = self._patience
        with scope:
            while self._needs_rest() and (suspects := self._suspects()):
                await anyio.sleep(pause)
                pause *= 2
                for rest, call in suspects:
                    pending = rest._step_pass.pending_by_key.get(call.key)
                    if pending is not None and (
                        (call in rest.rivals and waits_for_a_task(pending))
                        or (self._holds_a_reserve() and rest._waits_for_room(pending))
                    ):
                        rest._blocked.add(call)
                        pause = self._patience
                self._wake_watchers()
        self._look_for_blocked = None

    def _suspects(self) -> list[tuple["Rest", IncomingCall]]:
        every = self._holds_a_reserve()
        return [(r, c) for r in self._line() for c in r._in_flight() if every or c in r.rivals]

    def _holds_a_reserve(self) -> bool:
        return any(rest._site.inside and rest._site.inside.has_reserve for rest in self._line())

    def _waits_for_room(self, call: PendingCall) -> bool:
        """Whether it, or a call inside it, has had no ruling for `divergence_seconds`."""
        long_ago = loop.now() - self._patience
        return any(
            each.proposed_at is not None and each.proposed_at <= long_ago and call in each.lineage()
            for each in self._step_pass.pending
        )

    # Asking

    async def _ask_planner(self, seen: int) -> bool:
        """Says whether there is any use in asking again before something changes."""
        raced = [rest for rest in self._line() if rest is self or rest._contenders()]
        waiting = {call.key: (rest, call) for rest in raced for call in rest._contenders()}
        # A child flow that has lost goes on, but gets past no wait unless it is asked for again.
        has_lost = any(asker.has_lost for asker in askers_around(self._site))
        calls = tuple(
            m.OpenWait(rest._step_pass.token, key, rest._site.may_begin)
            for key, (rest, _) in waiting.items()
            if not has_lost
        )
        reply: Reply[m.Released | m.Parked] = Reply()
        for rest in raced:
            rest._is_asking = True
        is_busy = any(rest._inherits_signals and rest._is_busy() for rest in self._line())
        await self._record_outer_turns()
        await self._site.tell_planner(m.AtRest(self._step_pass.token, calls, reply, is_busy))
        ruling = await reply.wait()
        is_unchanged = seen == self._changes and isinstance(ruling, m.Parked)
        # A pass can't be parked while a tool of it runs.
        has_blocked = any(call.phase is not Phase.CLOSED for call in self._blocked)
        if isinstance(ruling, m.Released):
            rest, call = waiting[ruling.call]
            rest._wake(call, ruling)
            for each in raced:
                each._blocked.clear()
            for outer in raced[: raced.index(rest)]:
                outer._driver.has_winner = True
        elif is_unchanged and not has_blocked and self._needs_rest():
            self._park(ruling)
        for rest in raced:
            rest._is_asking = False
            rest._wake_watchers()
        return not (is_unchanged and has_blocked)

    async def _record_outer_turns(self) -> None:
        """The code around has had answers that must stay ahead of the next wait after a crash."""
        for outer, _ in self._around():
            step_pass = outer._step_pass
            if not isinstance(step_pass.ending, m.Diverged):
                outer._driver.note_turns()
            if step_pass is not self._step_pass and step_pass.unsent_events:
                await step_pass.tell_planner(None)

    def _contenders(self) -> list[IncomingCall]:
        """In the order asked. Code that is stopping may have waits that it never sent."""
        return [
            call
            for call, caller in self._driver.callers.items()
            if call in self._waiters
            or not (self._site.may_begin or caller.is_in_flight or call.effect is None)
        ]

    def _park(self, ruling: m.Parked) -> None:
        self._parked_children.clear()
        self._step_pass.parked = True
        self._step_pass.end_with(m.Suspended())
        for incoming in [i for i, waiter in self._waiters.items() if waiter.needs_rest]:
            self._wake(incoming, ruling)

    def _wake(self, incoming: IncomingCall, ruling: m.Released | m.Parked) -> None:
        if waiter := self._waiters.pop(incoming, None):
            waiter.ruling = ruling
            waiter.woken.set()
