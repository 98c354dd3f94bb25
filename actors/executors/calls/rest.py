"""The open waits of a step's or a tool's code, which are released one at a time when it is at rest.

Code is at rest when it has no call in flight and its ready tasks have run. The planner then names
the wait that was met first. If none is, the pass is parked.
"""

from collections.abc import Callable

import anyio
from attrs import define, field

from affidavit.actors.executors.call_site import CallSite
from affidavit.actors.executors.step_pass import PendingCall
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.matching.incoming import IncomingCall

_WINNERS_SECONDS = 1.0
"""How long code that has just won a race may be busy outside a call before it gives up the rest."""
_UNSEEN_SECONDS = 0.25
"""How long code on a worker or another loop must be silent to count as at rest."""
_FIRST_PAUSE_SECONDS = 0.001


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
        self._site, self._is_busy = site, is_busy
        self._step_pass, self._driver = site.step_pass, site.execution.drive()
        self._waiters: dict[IncomingCall, _Waiter] = {}
        self._changes = 0
        self._has_parked_child = self._is_watching = self._closed = False

    async def wait(
        self, incoming: IncomingCall, pending: PendingCall, sleep_seconds: float | None = None
    ) -> m.Released | m.Parked | None:
        """Until the call is released or parked. `None` if it was stopped, or its code has ended."""
        waiter = self._waiters[incoming] = _Waiter(needs_rest=False)
        self._step_pass.mark_waiting(pending)
        self.changed()
        with pending.canceller.scope():
            if sleep_seconds is not None:
                with loop.cancel_scope(loop.now() + sleep_seconds):
                    await waiter.woken.wait()
                if waiter.ruling is None and not self.rivals:
                    waiter.ruling = m.Released(incoming.key, None, by_deadline=True)
            if waiter.ruling is None and not self._closed:
                waiter.needs_rest = True
                self._watch()
                await waiter.woken.wait()
        self._waiters.pop(incoming, None)
        pending.is_waiting = False
        return None if pending.is_stopped else waiter.ruling

    def child_parked(self) -> None:
        """The pass ends for that, once it has released all that it can."""
        self._has_parked_child = True

    def changed(self) -> None:
        self._changes += 1
        if not self._is_watching and self._needs_rest():
            self._watch()

    def close(self) -> None:
        self._closed = True
        for waiter in self._waiters.values():
            if waiter.needs_rest:
                waiter.woken.set()

    def _watch(self) -> None:
        self._changes += 1
        if not self._is_watching:
            self._is_watching = True
            self._step_pass.services.tasks.start_soon(self._act_when_at_rest)

    def _needs_rest(self) -> bool:
        is_wanted = self._has_parked_child or any(w.needs_rest for w in self._waiters.values())
        return is_wanted and self._site.may_begin and not (self._closed or self._site.is_over)

    def _has_nothing_in_flight(self) -> bool:
        return not self._driver.matcher.caller_is_running and all(
            incoming in self._waiters or not caller.is_in_flight
            for incoming, caller in reversed(self._driver.callers.items())
        )

    async def _act_when_at_rest(self) -> None:
        """Ends when something is in flight, since the end of that is a change."""
        while self._needs_rest() and self._has_nothing_in_flight():
            seen = self._changes
            await self._let_code_run(seen)
            if seen == self._changes and self._needs_rest():
                await self._ask_planner(seen)
        self._is_watching = False

    async def _let_code_run(self, seen: int) -> None:
        """Nothing tells of work outside a call, so this looks again after ever longer pauses."""
        await loop.let_ready_tasks_run()
        driver, is_unseen = self._driver, self._is_unseen()
        patience = _WINNERS_SECONDS if driver.has_winner else _UNSEEN_SECONDS * is_unseen
        until, pause = loop.now() + patience, _FIRST_PAUSE_SECONDS
        while seen == self._changes and loop.now() < until and (is_unseen or self._is_busy()):
            await anyio.sleep(pause)
            await loop.let_ready_tasks_run()
            pause = min(2 * pause, _UNSEEN_SECONDS / 4)
        driver.has_winner &= seen != self._changes

    def _is_unseen(self) -> bool:
        site, step_pass = self._site, self._step_pass
        tool = step_pass.tools.get(site.call.tool) if site.call else None
        remote = tool.tool.spec.remote if tool else step_pass.assignment.spec.remote
        callers = self._driver.callers.values()
        return bool(remote and site.workers) or any(c.is_on_another_loop for c in callers)

    async def _ask_planner(self, seen: int) -> None:
        waiting = {i.key: i for i in self._driver.callers if i in self._waiters}
        reply: Reply[m.Released | m.Parked] = Reply()
        await self._site.tell_planner(m.AtRest(self._step_pass.token, tuple(waiting), reply))
        ruling = await reply.wait()
        if isinstance(ruling, m.Released):
            self._wake(waiting[ruling.call], ruling)
        elif seen == self._changes and self._needs_rest():
            self._has_parked_child, self._step_pass.parked = False, True
            self._step_pass.end_with(m.Suspended())
            for incoming in [i for i, waiter in self._waiters.items() if waiter.needs_rest]:
                self._wake(incoming, ruling)

    def _wake(self, incoming: IncomingCall, ruling: m.Released | m.Parked) -> None:
        if waiter := self._waiters.pop(incoming, None):
            waiter.ruling = ruling
            waiter.woken.set()
