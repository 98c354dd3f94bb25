"""One pass through one step: what it has in flight, and how it is brought to a stop."""

import threading
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import anyio
from anyio.lowlevel import EventLoopToken
from attrs import define, field, frozen

from affidavit.actors.aside import aside
from affidavit.actors.custody import Custody
from affidavit.actors.executors.entropy import Entropy
from affidavit.actors.executors.tape import POLL_SECONDS, Idleness, Tape
from affidavit.actors.executors.track import Track
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.mail.loop import Tasks
from affidavit.actors.settings import Settings
from affidavit.actors.usercode.containment import Containment, Leash
from affidavit.actors.vault import redaction_warnings
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.bulk import LARGE_BYTES
from affidavit.contracts.vocabulary import Cut, Effect, Visibility

if TYPE_CHECKING:
    from affidavit.actors.executors.remote.workers import Workers


class Unwound(BaseException):
    """Ends a thread or stray task that was waiting in a call when its step was unwound."""


@frozen
class Workshop:
    """What all the passes of one executors actor use."""

    planner: Inbox[m.ToPlanner]
    custody: Custody
    containment: Containment
    settings: Settings
    tasks: Tasks
    loop: EventLoopToken
    loop_thread: int
    writing: dict[Leash, m.Token] = field(factory=dict)
    """The writes whose code is executing."""
    workers: "Workers | None" = None

    def on_loop(self) -> bool:
        return threading.get_ident() == self.loop_thread


@define(eq=False)
class Flight:
    """A call, or with no effect a child flow, that is under way in a task of its own."""

    effect: Effect | None
    outer: "Flight | None"
    leash: Leash = field(factory=Leash)
    cut: Cut | None = None
    dispatched: bool = False
    parked_inside: bool = False
    """A call that it made will never return, so it can't finish."""
    held_inside: int = 0
    recorded: bool = False
    """It is of a call or child that the record holds, so recorded calls may wait on it."""
    ran_writing_child: bool = False

    def stop(self, why: Cut) -> None:
        self.cut = self.cut or why
        self.leash.pull()

    def lineage(self) -> Iterator["Flight"]:
        flight: Flight | None = self
        while flight is not None:
            yield flight
            flight = flight.outer

    @property
    def serves_a_write(self) -> bool:
        return any(flight.effect is Effect.WRITE for flight in self.lineage())


@frozen
class Place:
    """Where in a run some code is: which pass, on which path, inside which call."""

    attempt: "Attempt"
    track: Track
    call: Call | None = None
    flight: Flight | None = None
    before_write: Callable[[str], None] = lambda _: None
    """Told what is about to write from here, and may refuse it. Map items inherit it."""

    def flights(self) -> Iterator[Flight]:
        return self.flight.lineage() if self.flight else iter(())


current_place: ContextVar[Place | None] = ContextVar("affidavit_place", default=None)


def callers_context() -> Context:
    """Steps see the context variables of whoever started the run, but are not inside its step."""
    context = copy_context()
    context.run(current_place.set, None)
    return context


class Attempt:
    def __init__(self, order: m.RunStep, shop: Workshop) -> None:
        self.order = order
        self.shop = shop
        self.token = token = order.token
        self.limits = shop.settings.limits
        self.tools = order.program.tools[order.spec.id]
        self.tape = Tape(order, shop.settings.divergence_seconds)
        self.entropy = Entropy(token.run.seed, token.step, order.draws, shop.settings.now_us)
        self.leash = Leash(token.deadline)
        self.depth = 2 if enclosing_calls(token.step) else 0
        """Whose threads it uses. Those of steps and tools may all be waiting for a tool's child."""
        self.flights: dict[Flight, None] = {}
        self.ending: m.Ending | None = None
        """Once set, whatever the step's code returns or raises is ignored."""
        self.stray: Call | None = None
        self.unnoted: list[m.Notice] = []
        self.unkept: list[Payload] = []
        """What notices refer to that were made where nothing could be awaited."""
        self.cites: dict[str, None] = {}
        self.forsaken: dict[str, Flight] = {}
        """By id, unsent writes whose callers have left, until they land."""
        self.unsure: set[str] = set()
        """The writes that this pass has left with an unknown outcome."""
        self.stopped_in_time = False
        """`ending` was decided before the deadline, and not by the calls that the deadline cut."""
        self.returned = False
        """The step's own code has ended."""
        self.gone = False
        self._halting = False
        self._lingering = False
        self._change: anyio.Event | None = None

    def refusal(self, place: Place) -> Refusal | None:
        """Why code at `place` can no longer do anything, if it can't."""
        if place.flight is None:
            over = self.returned or self.leash.pulled or self.leash.expired
        else:
            leash = place.flight.leash
            over = place.flight not in self.flights or leash.pulled or leash.expired
        if not (over or self.gone):
            return None
        return Refusal(
            "token.revoked",
            f"Step {self.token.step!r} has ended or been stopped, so this code has no authority "
            "to make calls. Finish a step's threads and tasks before it returns.",
        )

    def may_begin(self, place: Place, *, recorded: bool) -> bool:
        """A step that is stopping starts nothing, but lets its tools in flight finish."""
        return self.ending is None or place.flight is not None or (self._lingering and recorded)

    async def keep(self, data: bytes, what: str) -> Payload:
        """Redact, hash and store. What the step gets back is read from the payload returned."""
        payload = await aside(len(data) > LARGE_BYTES, partial(self.shop.settings.vault.pack, data))
        self.warn_of_redactions(what, payload)
        await self.shop.custody.keep(self.token.tenant, payload)
        return payload

    def pack(self, data: bytes, what: str) -> Payload:
        payload = self.shop.settings.vault.pack(data)
        self.warn_of_redactions(what, payload)
        return payload

    def warn_of_redactions(self, what: str, *payloads: Payload) -> None:
        for payload in payloads:
            if payload.redactions:
                self.unnoted += redaction_warnings(f"{what} in step {self.token.step!r}", [payload])

    async def wait_for_landing(self, flight: Flight) -> None:
        while flight in self.flights:
            await self._next_change()

    async def wait_for_children(self, of: Flight) -> None:
        """A child flow goes on after the tool that ran it was cut."""
        while any(f.effect is None and of in f.lineage() for f in self.flights):
            await self._next_change()

    def take_off(self, effect: Effect | None, place: Place, *, recorded: bool) -> Flight:
        flight = Flight(effect, place.flight, recorded=recorded)
        flight.leash.deadline = (place.flight.leash if place.flight else self.leash).deadline
        self.flights[flight] = None
        return flight

    def land(self, flight: Flight) -> None:
        del self.flights[flight]
        self.tape.advance()
        self._unwind_if_clear()
        self._changed()

    def is_advancing(self, *, through_record: bool = False) -> bool:
        return any(
            not (f.held_inside or f.parked_inside) and (f.recorded or not through_record)
            for f in self.flights
        )

    async def tell_planner(self, message: m.ToPlanner) -> None:
        """Draws go first, so that nothing that depends on one is recorded without it."""
        await self.send_notices()
        await self.shop.planner.send(message)

    def show(self, call: Call, part: str, content: Payload) -> None:
        if self.token.visibility is Visibility.OPERATOR:
            self.shop.settings.instruments.tell(
                "content", self.token.run_id, call.id, part, content.data
            )

    async def send_notices(self) -> None:
        while self.unkept:
            await self.shop.custody.keep(self.token.tenant, self.unkept.pop())
        if notices := (*self.entropy.take_unnoted(), *self.unnoted):
            self.unnoted.clear()
            await self.shop.planner.send(m.Note(self.token, notices))

    def doom(self, ending: m.Ending, *, answerable: bool = False) -> None:
        """Decide that this pass ends so. Calls in flight finish, and then it is unwound."""
        first = self.ending is None
        self.stopped_in_time |= not self.leash.expired
        if first or (isinstance(ending, m.Diverged) and isinstance(self.ending, m.Suspended)):
            self.ending = ending
        if answerable and first and self.tape.awaited:
            self._lingering = True
            self.shop.tasks.start_soon(self._linger)
        elif not (answerable and self._lingering):
            self._halting, self._lingering = True, False
            self._unwind_if_clear()

    def suspend(self, *, answerable: bool) -> None:
        """Some of the step can't go on. A replay lets the rest get as far as its record did."""
        if not self.order.cut:
            self.doom(m.Suspended(), answerable=answerable)

    def unwind(self, grace_seconds: float | None) -> None:
        """With a grace, only writes are waited for, and only so long."""
        self.doom(m.Suspended(self.stray))
        if grace_seconds is not None:
            self._stop_flights(Cut.STOPPED, spare_writes=True)
            if self.flights:
                self.shop.tasks.start_soon(self._cut_after, grace_seconds)

    async def park(self, place: Place) -> NoReturn:
        """Never return to the caller, so that no handler can take a stop for an error."""
        for flight in place.flights():
            flight.parked_inside = True
        self._unwind_if_clear()
        if place.flight is not None and not self.gone:
            await self.shop.planner.send(m.Stuck(self.token, place.track.path))
        while not self.gone:
            await self._next_change()
        raise Unwound

    async def finish_flights(self, *, interrupted: bool) -> None:
        """After the step's code has ended, see every call to a recorded outcome."""
        self.returned = True
        if self.flights and not interrupted:
            self._stop_flights(Cut.ABANDONED, spare_writes=True)
            with anyio.CancelScope(deadline=self.leash.deadline):
                while self.is_advancing() and not self.leash.pulled:
                    await self._next_change()
        if self.flights:
            self._stop_flights(Cut.STOPPED, spare_writes=False)
            await self.shop.planner.send(m.Revoke(self.token, 0.0))
            while self.flights:
                await self._next_change()

    def close(self) -> None:
        self.gone = True
        self._changed()

    def _unwind_if_clear(self) -> None:
        if self._halting and all(f.effect is Effect.WAIT or f.parked_inside for f in self.flights):
            self.leash.pull()
            self._changed()

    def _stop_flights(self, why: Cut, *, spare_writes: bool) -> None:
        for flight in self.flights:
            if not (spare_writes and flight.serves_a_write):
                flight.stop(why)

    async def _cut_after(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while not self.gone:
                await self._next_change()
        self._stop_flights(Cut.STOPPED, spare_writes=False)
        self.leash.pull()
        self._changed()

    async def _linger(self) -> None:
        """Give calls that already have their approval the time to be reached."""
        idleness = Idleness(self.tape)
        while (
            self._lingering
            and self.tape.awaited
            and not self.gone
            and (self.is_advancing() or idleness.seconds < 2 * POLL_SECONDS)
        ):
            await anyio.sleep(POLL_SECONDS / 5)
            idleness.after_pause(POLL_SECONDS / 5)
        self.doom(m.Suspended())

    async def _next_change(self) -> None:
        self._change = self._change or anyio.Event()
        await self._change.wait()

    def _changed(self) -> None:
        if self._change is not None:
            self._change.set()
            self._change = None
