"""One pass through one step: what it has under way, and how it is brought to a stop.

A *pass* is one run of a step's function from the top. An attempt takes several if the step waits
for a person or its process dies, and each later pass gets the earlier calls' recorded answers.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NoReturn

import anyio
from attrs import define, field, frozen

from affidavit.actors.executors.vault import Vault
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.mail.loop import TaskGroup
from affidavit.actors.offload import offload
from affidavit.actors.redaction import redaction_warnings
from affidavit.actors.settings import Settings
from affidavit.actors.store_access import StoreAccess
from affidavit.actors.usercode.cancellation import Canceller, Unwound
from affidavit.actors.usercode.containment import Containment
from affidavit.actors.usercode.entropy import Entropy
from affidavit.contracts.matching.forks import NO_MOVED_WRITES, MovedWrites
from affidavit.contracts.names import RunKey, step_name
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import LARGE_BYTES
from affidavit.contracts.vocabulary import Cut, Effect, Mode, Visibility

_UNACKNOWLEDGED_BYTES = 128 * 1024


@frozen
class ExecutorServices:
    """What all the passes of one runtime share."""

    planner: Inbox[m.ToPlanner]
    store: StoreAccess
    containment: Containment
    settings: Settings
    vault: Vault
    tasks: TaskGroup
    soon: Callable[[Callable[[], object]], object]
    """Any thread can call it to have the runtime's loop run a function."""
    now: Callable[[], float]
    """The loop's clock."""
    loop_thread: int
    writing: dict[Canceller, m.Token] = field(factory=dict)
    """The writes whose code is executing."""
    child_askers: dict[tuple[RunKey, str], object] = field(factory=dict)
    """By its run and path, the open call that last asked for each child flow in flight."""
    first_draw: threading.Lock = field(factory=threading.Lock)

    def on_loop(self) -> bool:
        return threading.get_ident() == self.loop_thread


@define(eq=False)
class PendingCall:
    """A call, or with no effect a child flow, that is under way in a task of its own."""

    effect: Effect | None
    outer: "PendingCall | None"
    canceller: Canceller = field(factory=Canceller)
    cut: Cut | None = None
    """Why it was stopped, if it was."""
    dispatched: bool = False
    """Its tool may have been run, in this pass or an earlier one."""
    parked_inside: bool = False
    """A call that it made will never return, so it can't finish."""
    writes_inside: dict[str, None] = field(factory=dict)
    """The writes, and the child flows that can write, that its tool may have carried out."""
    is_waiting: bool = False
    """It only waits to be released, so a pass that stops need not wait for it."""
    proposed_at: float | None = None
    """While it waits for a ruling on a reserve, since when."""
    has_reserve: bool = False
    finished: bool = False
    _end: "loop.Event | None" = None

    def stop(self, why: Cut) -> None:
        self.cut = self.cut or why
        self.canceller.cancel()

    def lineage(self) -> Iterator["PendingCall"]:
        """This call, and the calls whose tools it was made inside."""
        pending: PendingCall | None = self
        while pending is not None:
            yield pending
            pending = pending.outer

    @property
    def serves_a_write(self) -> bool:
        return any(pending.effect is Effect.WRITE for pending in self.lineage())

    @property
    def is_stopped(self) -> bool:
        return self.canceller.cancelled or self.canceller.expired

    def finish(self) -> None:
        self.finished = True
        if self._end is not None:
            self._end.set()

    async def wait(self) -> None:
        if not self.finished:
            if self._end is None:
                self._end = loop.new_event()
            await self._end.wait()


def _ignore(_: m.Ending) -> None:
    pass


class StepPass:
    __slots__ = (
        "__weakref__", "_change", "_entropy", "_follow_ups", "_is_telling", "_told", "assignment",
        "canceller", "cites", "closed", "depth", "ending", "limits", "moved_writes", "on_close",
        "on_ending", "on_stuck", "parked", "pending", "pending_by_key", "receivers", "recovered",
        "replaying", "returned", "services", "stopped_in_time", "token", "tools", "unknown_writes",
        "unsent_events", "unsent_payloads",
    )  # fmt: skip

    def __init__(self, assignment: m.RunStep, services: ExecutorServices) -> None:
        self.assignment = assignment
        self.services = services
        self.token = token = assignment.token
        self.limits = services.settings.limits
        self.tools = assignment.program.tools[assignment.spec.id]
        self.replaying = not assignment.policy.sends
        self.canceller = Canceller(token.deadline)
        """Cancels the step's code, at the nearest deadline of its `seconds` budgets or sooner."""
        self.depth = 2 if assignment.undoing or enclosing_calls(token.step) else 0
        """Which pool its threads come from. A tool's child flow can't use those that wait for it.
        """
        self.moved_writes = NO_MOVED_WRITES
        if assignment.policy.sends and (
            assignment.history.inherited or assignment.other_steps_writes
        ):
            inherited_calls = (*assignment.history.inherited, *assignment.other_steps_writes)
            self.moved_writes = MovedWrites(token.step, inherited_calls, assignment.unowned_writes)
        self.pending: dict[PendingCall, object] = {}
        """Each with the open call that asked for it."""
        self.pending_by_key: dict[str, PendingCall] = {}
        """A call that is asked for again while it is still under way waits for itself to end."""
        self.ending: m.Ending | None = None
        """Once set, whatever the step's code returns or raises is ignored."""
        self.on_ending: Callable[[m.Ending], None] = _ignore
        self.on_close: dict[Callable[[], None], None] = {}
        self.on_stuck: dict[Callable[[], None], None] = {}
        """Called when a tool is found to be stuck at a parked call."""
        self.receivers: dict[int, object] = {}
        """Holds the objects that methods were called on, by `id`. They are let go when it closes,
        since an asyncio timer can keep it alive, and a later pass would take them for others."""
        self.parked = False
        """One of its calls can't go on. The pass ends once it has caught up with its record."""
        self.unsent_events: list[m.StepEvent | m.WaitClosed] = []
        """Events that go to the planner ahead of this pass's next message."""
        self.unsent_payloads: list[Payload] = []
        """Payloads that those events, or that message, may refer to."""
        self.cites: dict[str, None] = {}
        """The ids of the artifacts that the step has made or read."""
        self.unknown_writes: dict[str, None] = {}
        """The writes that this pass has left with an unknown outcome."""
        self.recovered: dict[str, CallState] = {}
        """The latest state of each write that it has tried to settle. `History` has an old one."""
        self.stopped_in_time = False
        """`ending` was decided before the deadline, and not by the calls that the deadline cut."""
        self.returned = False
        """The step's own code has ended."""
        self.closed = False
        self._change: anyio.Event | None = None
        self._entropy: Entropy | None = None
        self._follow_ups: tuple[tuple[Call, loop.Event], ...] = ()
        self._is_telling = False
        self._told: loop.Event | None = None

    @property
    def entropy(self) -> Entropy:
        """Made at the first draw, which several threads may come to at once."""
        if self._entropy is None:
            token, services = self.token, self.services
            made = Entropy(
                token.run.seed, token.step, self.assignment.draws, services.settings.now_us
            )
            with services.first_draw:
                self._entropy = self._entropy or made
        return self._entropy

    @property
    def redactor(self) -> Redactor:
        return self.services.vault.redactor.of_edition(self.token.run.redaction)

    def simulates(self, tool: str) -> bool:
        """Whether a call that is granted runs something else in place of its tool."""
        run = self.token.run
        is_sample = self.assignment.sampling is not None
        return tool not in run.fresh if is_sample else run.mode is Mode.DRY_RUN

    def is_over(self, inside: PendingCall | None) -> bool:
        """Whether the step's code, or that of the tool it is `inside`, may no longer make calls."""
        if inside is None:
            return (
                self.closed or self.returned or self.canceller.cancelled or self.canceller.expired
            )
        return self.closed or inside.finished or inside.is_stopped

    # The record

    async def add_payload(self, data: bytes, what: str) -> Payload:
        """Redact and hash `data`, and queue it for the store. `what` names it in a warning."""
        payload = await offload(len(data) > LARGE_BYTES, partial(self.packed, data))
        self.warn_of_redactions(what, payload)
        self.unsent_payloads.append(payload)
        return payload

    def packed(self, content: bytes | Payload) -> Payload:
        """Any thread can call it."""
        return self.redactor.pack_as_recorded(content, self.assignment.recorded)

    def pack(self, data: bytes, what: str) -> Payload:
        payload = self.packed(data)
        self.warn_of_redactions(what, payload)
        return payload

    def warn_of_redactions(self, what: str, *payloads: Payload) -> None:
        for payload in payloads:
            if payload.redactions:
                self.unsent_events += redaction_warnings(
                    f"{what} in step {step_name(self.token.step)!r}", [payload]
                )

    async def tell_planner(self, message: m.FromStep | m.AboutCalls | None) -> None:
        """Send `message` behind the queued payloads and events.

        Those include the step's draws (readings of its clock or randomness), so nothing is recorded
        without a draw that it depends on. Large payloads are waited for, which bounds the bytes
        that are not yet on disk.
        """
        while self._is_telling:  # Another task waits for room, and may have taken our payloads.
            if self._told is None:
                self._told = loop.new_event()
            await self._told.wait()
        services, payloads = self.services, tuple(self.unsent_payloads)
        draws = self._entropy.take_unsent() if self._entropy else ()
        events = (*draws, *self.unsent_events)
        self.unsent_payloads, self.unsent_events, self._is_telling = [], [], True
        size = services.store.remember(self.token.key, payloads)
        try:
            await services.planner.send(m.FromPass(self.token, payloads, events, message))
        except BaseException:
            self.unsent_payloads += payloads
            self.unsent_events[:0] = events
            raise
        finally:
            self._is_telling = False
            if self._told is not None:
                self._told.set()
                self._told = None
        if size > _UNACKNOWLEDGED_BYTES:
            await services.store.written(self.token.key)

    def publish_content(self, call: Call, part: str, content: Payload) -> None:
        """Show a call's arguments or result to the instruments, if its step isn't hidden."""
        if self.token.visibility is Visibility.OPERATOR:
            instruments = self.services.settings.instruments
            instruments.tell("content", self.token.key, call.id, part, content.data)

    # Calls under way

    def begin(
        self, key: str, effect: Effect | None, outer: PendingCall | None, asker: object
    ) -> PendingCall:
        """Track a call. It has the deadline of its caller, in a cancel scope of its own."""
        pending = self.pending_by_key[key] = PendingCall(effect, outer)
        pending.canceller.deadline = (outer.canceller if outer else self.canceller).deadline
        self.pending[pending] = asker
        return pending

    def finish(self, key: str, pending: PendingCall) -> None:
        del self.pending[pending]
        if self.pending_by_key.get(key) is pending:
            del self.pending_by_key[key]
        pending.finish()
        self._unwind_if_clear()
        self._changed()

    async def wait_for_work_inside(self, tool: PendingCall) -> None:
        """The child flows and writes that a tool began may go on after it has ended."""
        inside = [p for p in self.pending if p is not tool and tool in p.lineage()]
        for pending in inside:
            if pending.effect in (None, Effect.WRITE):
                await pending.wait()

    def follow_up(self, write: Call, work: Callable[[], Awaitable[None]]) -> None:
        """Start `work`, which may yet give a cut write its outcome. It can outlive the pass."""
        ended = loop.new_event()
        self._follow_ups += ((write, ended),)

        async def run() -> None:
            await work()
            self._follow_ups = tuple(each for each in self._follow_ups if each[1] is not ended)
            ended.set()

        self.services.tasks.start_soon(run)

    def follow_ups_under(self, call: str) -> "dict[loop.Event, str]":
        """The end of each that is under way for this write or one inside it, and the write's id."""
        return {
            ended: write.id
            for write, ended in self._follow_ups
            if call in (write.id, *enclosing_calls(write.path))
        }

    async def finish_pending(self, *, interrupted: bool) -> None:
        """After the step's code has ended, see every call to a recorded outcome."""
        self.returned = True
        if self.pending and not interrupted:
            self._stop_pending(Cut.ABANDONED, spare_writes=True)
            with self.canceller.scope():
                while not (all(p.parked_inside for p in self.pending) or self.canceller.cancelled):
                    await self._next_change()
        if self.pending:
            self._stop_pending(Cut.STOPPED, spare_writes=False)
            await self.services.planner.send(m.Revoke(self.token, 0.0))
            while self.pending:
                await self._next_change()

    def extend(self, seconds: float) -> None:
        """Postpone the deadlines by time that the run spent waiting for the store."""
        for canceller in (self.canceller, *(pending.canceller for pending in self.pending)):
            canceller.extend(seconds)

    # Stopping

    def end_with(self, ending: m.Ending) -> None:
        """Decide that this pass ends so. Calls under way finish, and then it is unwound."""
        self.stopped_in_time |= not self.canceller.expired
        outranks = isinstance(ending, m.Diverged) and isinstance(self.ending, m.Suspended)
        if self.ending is None or outranks:
            self.ending = ending
            self.on_ending(ending)
        self._unwind_if_clear()

    def unwind(self, grace_seconds: float | None) -> None:
        """Stop the pass. With `grace_seconds`, only writes are waited for, and only that long."""
        self.end_with(m.Suspended())
        if grace_seconds is not None:
            self._stop_pending(Cut.STOPPED, spare_writes=True)
            if self.pending:
                self.services.tasks.start_soon(self._cut_after, grace_seconds)

    def mark_waiting(self, pending: PendingCall) -> None:
        pending.is_waiting = True
        self._unwind_if_clear()

    async def mark_stuck(self, inside: PendingCall | None, path: str) -> None:
        """The call at `path` will never return, so the tools around it can't finish."""
        if inside is not None:
            for pending in inside.lineage():
                pending.parked_inside = True
            for tell in self.on_stuck:
                tell()
            self._unwind_if_clear()
            self._changed()
            if not self.closed:
                await self.services.planner.send(m.CallStuck(self.token, path))

    async def park(self, inside: PendingCall | None, path: str) -> NoReturn:
        """Wait until the pass is cancelled, so that no handler can take the stop for an error."""
        await self.mark_stuck(inside, path)
        closed = loop.new_event()
        self.on_close[closed.set] = None
        if not self.closed:
            await closed.wait()
        raise Unwound

    def close(self) -> None:
        self.closed = True
        self._changed()
        while self.on_close:
            self.on_close.popitem()[0]()
        self.receivers.clear()
        self.on_stuck.clear()
        # These refer back to the pass, and a circle would be left to the garbage collector.
        self.on_ending, self.canceller.on_cancel = _ignore, None

    def _unwind_if_clear(self) -> None:
        if self.ending and all(
            p.effect is Effect.WAIT or p.is_waiting or p.parked_inside for p in self.pending
        ):
            self.canceller.cancel()
            self._changed()

    def _stop_pending(self, why: Cut, *, spare_writes: bool) -> None:
        for pending in list(self.pending):
            if not (spare_writes and pending.serves_a_write):
                pending.stop(why)

    async def _cut_after(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while not self.closed:
                await self._next_change()
        self._stop_pending(Cut.STOPPED, spare_writes=False)
        self.canceller.cancel()
        self._changed()

    async def _next_change(self) -> None:
        if self._change is None:
            self._change = anyio.Event()
        await self._change.wait()

    def _changed(self) -> None:
        if self._change is not None:
            self._change.set()
            self._change = None
