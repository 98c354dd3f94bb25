"""The state machine that decides each call of one body.

A call is *held* until nothing stands in its way, *fetching* while it is sent or recalled, *ready*
until the turns before it are taken, and *closed* once it is delivered or its caller has left.
Every input may add to `moves`, which the driver carries out. Only `stall` stands for time.

`Placer` says which call a ticket is, and `Obstacles` what stands in its way. Neither makes a move.
"""

from collections import deque
from collections.abc import Hashable, Sequence

from affidavit.contracts.matching.history import History, Policy, RecordedCall, is_binding, is_own
from affidavit.contracts.matching.holds import Holds, Twins
from affidavit.contracts.matching.inheritance import NO_MOVED_WRITES, MovedWrites
from affidavit.contracts.matching.line import UNKNOWN_LANE, Line, Slot
from affidavit.contracts.matching.obstacles import Obstacles, Pacing, Wait
from affidavit.contracts.matching.placement import Placer
from affidavit.contracts.matching.receivers import Doubt
from affidavit.contracts.matching.recorded_calls import Known
from affidavit.contracts.matching.sequencer import Sequencer, TurnLog
from affidavit.contracts.matching.tickets import Move, Phase, Stop, Ticket
from affidavit.contracts.names import MAP_SEGMENT, parent
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import Call, CallState, Turn
from affidavit.contracts.vocabulary import CallStatus, Effect


class Matcher:
    def __init__(
        self,
        step: str,
        body: str,
        policy: Policy,
        history: History,
        moved: MovedWrites = NO_MOVED_WRITES,
        outer: "Matcher | None" = None,
    ) -> None:
        """`body` is the path of the step or of the tool call, and `outer` matched that call."""
        self.moves: deque[tuple[Move, Ticket]] = deque()
        self.gave_up_on_held = False
        """The body left a call that its debts held back, and hasn't paid one since."""
        self._body, self._policy = body, policy
        self._known: Known = Known(body, history, policy, outer._known if outer else None)
        self._own, self._debts = self._known.calls, self._known.debts
        line = Line(history, policy, self._own)
        log = TurnLog(
            line.stored,
            implied=line.implied and history.format > 1,
            outdated=bool(self._own) and not line.stored,
        )
        self._order = Sequencer(body, line, log, self._own)
        children = history.children if line.implied or policy.was_cut else ()
        self._unstarted = {child for child, _ in children if is_own(parent(child), body)}
        """Child flows that may have no turn, in format 1 or in an attempt that was cut early."""
        self._unmade = set(policy.products)
        self._pacing = Pacing(policy, line, self._own)
        self._placer = Placer(step, policy, history, self._known, self._order, moved)
        self._obstacles = Obstacles(policy, self._known, self._order, moved, self._pacing)
        self._twins = Twins()
        self._held = Holds()
        self._cancelled: deque[Ticket] = deque()
        self._ready: deque[Ticket] = deque()
        self._ready_when_caught_up: deque[Ticket] = deque()
        self._fetching: set[Ticket] = set()
        """The record's own calls that are under way. Other turns may depend on them."""
        self._was_behind = not self.caught_up
        self._parked = self._stuck = self._ended = False
        self._was_cut_on_its_way: bool | None = None
        """Once it is stopped, whether it was still getting through its record by then."""

    # What the driver can ask

    @property
    def progress(self) -> int:
        """Grows whenever the pass gets further through its record."""
        return self._order.progress

    @property
    def resting(self) -> bool:
        """The last caller is still running on, and nothing else is delivered until `rested`."""
        return self._order.resting

    @property
    def caught_up(self) -> bool:
        return not self._order.firm_turns

    @property
    def is_waiting(self) -> bool:
        """Only the body's own code can get the pass any further, so a `stall` may come due."""
        order = self._order
        holds = next(self._held.waiting_on_code(), None)
        waits = (
            order.in_line
            or holds
            or self._ready_when_caught_up
            or self._parked
            or self._policy.was_cut
        )
        return bool(waits) and order.is_free and not self._fetching

    @property
    def extra_patience_us(self) -> int:
        """How long the body took to come to its next turn in the run, as for its own timeout."""
        return head.waited_us if (head := self._order.head) else 0

    @property
    def is_spent(self) -> bool:
        """The pass can get no further, and is to be unwound."""
        if self._policy.was_cut and not self._stuck:
            return self._has_run_out and not self._unmade
        return self._stuck or (self._parked and self.caught_up)

    @property
    def _has_run_out(self) -> bool:
        return not (self._order.head or self._fetching or self._unstarted or self.resting)

    def gap_us(self, ticket: Ticket) -> int | None:
        """For a call that is being delivered, how long its caller had before the next answer."""
        return self._order.gap_after(ticket)

    def has_path(self, path: str) -> bool:
        return path in self._known.paths

    def start_order(self, ticket: Ticket) -> Sequence[int]:
        """The positions of a map's items. If they have been reordered, they start as they did."""
        if not ticket.reordered:
            return range(len(ticket.items))
        return self._order.start_order(ticket.items)

    def unasked(self, item: str | None = None) -> Call | None:
        """The first call that the body, or one of its items, has left out and may not."""
        return self._known.unasked(item)

    def skipped(self) -> tuple[str, ...]:
        return self._known.skipped()

    def take_turns(self, *, ended: bool = False) -> tuple[int, tuple[Turn, ...]] | None:
        """What the record lacks of this pass's order. `ended` says that its attempt is over."""
        # A pass that has left its line with debts may yet diverge, and mustn't spoil the order.
        is_astray = self._order.has_strayed and self._debts.own_run
        if self._policy.sends and (ended or (self.caught_up and not is_astray)):
            return self._order.log.take(ended=ended)
        return None

    # What the driver reports

    def ask(self, ticket: Ticket) -> None:
        self._order.open(ticket)
        self._place(ticket, waited=False)
        if ticket.receiver is not None:
            self._release(Doubt.FOR_NOW)
        self._advance()

    def visit(self, path: str) -> None:
        """A map item begins. If it ran before, in any pass, it owes what it did then."""
        self._debts.visit(path)

    def made(self, product: str) -> None:
        self._unmade.discard(product)

    def fetched(self, ticket: Ticket, state: CallState | None = None) -> None:
        """What was sent or recalled has come to an end, with the call in this state."""
        self._order.progress += ticket in self._fetching
        self._fetching.discard(ticket)
        if state is not None:
            ticket.happened = state.status is CallStatus.RETURNED
            if ticket.path != self._body and not ticket.stands:
                # A map that is cancelled and asked for again is held to this.
                self._known.remember(RecordedCall(state, None, is_binding(state), asked=True))

    def ready(self, ticket: Ticket) -> None:
        """The outcome is at hand, and its caller is waiting for it."""
        if ticket.phase is Phase.FETCHING:
            ticket.phase = Phase.READY
            self._review(ticket)
            self._advance()

    def delivered(self, ticket: Ticket, count: int = 0, waited_us: int = 0) -> None:
        """The caller has it. For a map, `count` is how many items it started.

        `waited_us` is how long it took, if the body's own task went on by itself meanwhile.
        """
        self._order.answered(ticket, count, waited_us)
        self._closed(ticket)

    def rested(self, at_us: int) -> None:
        self._order.rested(at_us)
        self._advance()

    def cancel(self, ticket: Ticket) -> bool:
        """The caller is being cancelled. If this says no, that waits for `DELIVER` or `EXPOSE`."""
        if not self._protects(ticket):
            is_going_out = ticket.effect is Effect.WRITE and ticket.phase is Phase.FETCHING
            has_turn = self._order.is_free or self._order.delivering is ticket
            if has_turn or self._ended or is_going_out:
                return True
            ticket.cancelled = ticket.unwanted = True
            self._cancelled.append(ticket)
            return False
        ticket.cancelled = True
        if self.caught_up and ticket.slot and not ticket.slot.is_left:
            # An earlier attempt's order isn't worth a wait for code that may be cancelled too.
            self._order.step_out(ticket)
            self._review(ticket)
            self._advance()
        return not ticket.cancelled

    def leave(self, ticket: Ticket, at_us: int, count: int = 0) -> None:
        """The caller went without the outcome, after `count` chunks or items."""
        recorded = ticket.recorded
        if ticket.phase is Phase.HELD and ticket.key and not (ticket.slot and ticket.slot.is_left):
            is_owing = self._obstacles.debt_against(ticket) is not None
            self.gave_up_on_held |= is_owing and not self._was_cut_on_its_way
        if not self._order.left(ticket, at_us, count) and ticket.key:
            ticket.counts.give_back(ticket.tool, *ticket.counted)
        if recorded is not None and recorded.binding and may_have_written(recorded.state):
            self._debts.owe_again(recorded)
        self._closed(ticket)

    def park(self, ticket: Ticket) -> None:
        """The call can't go on. Calls that a person has cleared may be further along the line."""
        slot, policy = ticket.slot, self._policy
        blocks_line = slot is not None and slot.end is not None and not slot.is_left
        self._parked = True
        self._stuck |= blocks_line or not (policy.sends or policy.was_cut)

    def stall(self) -> None:
        """The body has gone for `divergence_seconds` without doing what its record says."""
        order, before = self._order, (self.progress, len(self.moves))
        if self._policy.was_cut and self._has_run_out:
            self._stuck = True  # What is still unmade was made by a tool, or is a difference.
            return
        if Doubt.FOR_NOW in self._held:
            for ticket in self._held.release(Doubt.FOR_NOW):
                self._place(ticket, waited=True)
            order.progress += 1
        elif early := [t for s, t in order.in_line.items() if self._is_early_read(t, s)]:
            for ticket in early:
                order.step_out(ticket)
                self._review(ticket)
        elif Wait.CATCHING_UP in self._held:
            # What the line waits for may come only after a new call.
            order.relax()
            self._advance()
            if before == (self.progress, len(self.moves)):
                return self.stall()
        elif stuck := order.pass_over():
            order.log.implied = False
            order.step_out(stuck)  # This time its caller doesn't give up.
            order.join(stuck)
            order.progress += 1
            if stuck.streams and stuck.phase is not Phase.HELD and not stuck.stands:
                self._refuse(stuck, Stop(Move.DIVERGE))  # The stream's rest was never recorded.
            else:
                self._review(stuck)
                self.moves.append((Move.EXPOSE, stuck))
        elif before[0] == self.progress and self._policy.sends:
            order.relax()
        self._release(Wait.STALL)
        self._advance()
        if before == (self.progress, len(self.moves)):
            self._stuck |= self._policy.was_cut and not self._held
            self._give_up_holding()

    def end(self) -> None:
        """The body's code has ended. A replay still counts the recorded calls that it asked for."""
        self._ended = True
        self._order.log.implied &= self.caught_up
        self._order.log.close()
        for ticket in () if self._policy.sends else list(self._order.in_line.values()):
            if ticket.phase is Phase.HELD and ticket.stands:
                self._fetch(ticket)

    def stop(self, *, thrown_away: bool = False) -> None:
        """The pass is being unwound, so what it does from here is no part of its order."""
        if self._was_cut_on_its_way is None:
            self._was_cut_on_its_way = not self.is_waiting
        self._order.log.close(forget_leaving=thrown_away)

    # Deciding a call

    def _place(self, ticket: Ticket, *, waited: bool) -> None:
        match self._placer.place(ticket, waited=waited):
            case Doubt.FOR_NOW:
                self._held.add(ticket, Doubt.FOR_NOW)
            case Stop() as stop:
                self._refuse(ticket, stop)
            case None:
                self._pacing.asked(ticket)
                if ticket.effect is Effect.WRITE:
                    self._twins.add(ticket)
                pays = ticket.recorded is not None or ticket.call is None
                self._review(ticket)
                if pays:
                    self._pay(ticket)

    def _pay(self, ticket: Ticket) -> None:
        self._unstarted.discard(ticket.key)
        freed = [*self._debts.pay(ticket.path, ticket.key, ticket.recorded)]
        for item in ticket.items:
            freed += self._debts.pay(ticket.path, item)
        if ticket.recorded is not None and ticket.recorded.binding:
            self.gave_up_on_held = False
            self._order.progress += ticket.slot is None
        for reason in freed:
            self._release(reason)

    def _review(self, ticket: Ticket) -> None:
        """Take a call as far as it can go now. Whatever may have freed it calls this."""
        order, slot, sends = self._order, ticket.slot, self._policy.sends
        self._held.remove(ticket)
        if not (ticket.admitted or order.firm_turns):
            order.admit(ticket)
        if slot is not None and ticket.admitted and not slot.is_left:
            is_answered = slot.end is not None and self._known.covers(ticket)
            if sends and not is_answered:
                order.step_out(ticket)  # It is sent, and answered when it returns.
        if ticket.phase is Phase.HELD:
            if isinstance(obstacle := self._obstacles.before(ticket), Stop):
                self._refuse(ticket, obstacle)
            elif obstacle is not None:
                self._held.add(ticket, obstacle)
            elif not ticket.unwanted:
                self._fetch(ticket)
        elif ticket.phase is Phase.READY and ticket.slot is None:
            # The firm turns may depend on a recorded outcome, and never on a new one.
            is_new = sends and not (self._known.covers(ticket) and not ticket.admitted)
            (self._ready_when_caught_up if is_new else self._ready).append(ticket)
        elif ticket.phase is Phase.READY and order.has_turn(ticket) and not (slot and slot.is_left):
            self._deliver(ticket)
        self._expose(ticket)

    def _expose(self, ticket: Ticket) -> None:
        """A cancellation is a turn too, so that it overtakes no answer on its way to its caller."""
        if not ticket.cancelled or ticket.phase in _HANDED_OVER or self._protects(ticket):
            return
        if self._order.is_free:
            ticket.cancelled, self._order.resting = False, True
            self.moves.append((Move.EXPOSE, ticket))
        else:
            self._cancelled.append(ticket)

    def _protects(self, ticket: Ticket) -> bool:
        """Whether the call got further in the run than it has now, or is a write that happened."""
        slot = ticket.slot
        if ticket.unwanted:
            return False
        if ticket.phase is Phase.REFUSED or not ticket.key:
            return ticket.phase is Phase.HELD
        if slot is not None and slot.is_left:
            is_exact = ticket.in_place and slot.ask.lane != UNKNOWN_LANE
            return is_exact and not self._order.has_turn(ticket)
        if slot is not None and slot.end is None:
            return False
        if ticket.effect is Effect.WRITE and (ticket.stands or ticket.phase in _AT_HAND):
            return True
        return ticket.stands if slot is None else ticket.in_place and self._known.covers(ticket)

    def _is_early_read(self, ticket: Ticket, slot: Slot) -> bool:
        """One that only an earlier pass made. The line may be waiting on its caller."""
        is_early = slot.stale or not (slot.firm or ticket.admitted)
        return ticket.effect is Effect.READ and ticket.stands and is_early

    def _give_up_holding(self) -> None:
        if (ticket := next(self._held.waiting_on_code(), None)) is None:
            return
        self._held.remove(ticket)
        if self._policy.sends:
            self._refuse(ticket, Stop(Move.DIVERGE, self._known.first_debt(ticket)))
        elif ticket.call is None and not self._policy.was_cut:
            self._fetch(ticket)
        else:
            self._refuse(ticket, Stop(Move.DIVERGE))

    # Moving a call on

    def _advance(self) -> None:
        order = self._order
        while self._cancelled and order.is_free:
            self._expose(self._cancelled.popleft())
        for ticket in order.advance():
            self._review(ticket)
        if self.caught_up and self._was_behind:
            self._was_behind = False
            for ticket in [t for t in order.in_line.values() if not t.admitted]:
                self._review(ticket)
            self._release(Wait.CATCHING_UP)
            self._advance()
        for ready in (self._ready, self._ready_when_caught_up)[: 1 + self.caught_up]:
            while ready and order.is_free:
                if (ticket := ready.popleft()).phase is Phase.READY:
                    self._deliver(ticket)

    def _fetch(self, ticket: Ticket) -> None:
        self._held.remove(ticket)
        ticket.phase, ticket.pace_us = Phase.FETCHING, self._pacing.time_for(ticket)
        is_awaited = ticket.recorded or ticket.slot or ticket.key in self._known.paths
        if (is_awaited or not self._policy.sends) and ticket.tool != MAP_SEGMENT:
            self._fetching.add(ticket)
        recalls = ticket.stands or (ticket.slot is not None and ticket.call is not None)
        self.moves.append((Move.RECALL if recalls else Move.SEND, ticket))

    def _deliver(self, ticket: Ticket) -> None:
        if not (self._ended or ticket.unwanted):
            ticket.phase, self._order.delivering = Phase.DELIVERING, ticket
            self.moves.append((Move.DELIVER, ticket))

    def _refuse(self, ticket: Ticket, stop: Stop) -> None:
        ticket.phase, ticket.against = Phase.REFUSED, stop.against
        self.moves.append((stop.move, ticket))

    def _release(self, reason: Hashable) -> None:
        for ticket in self._held.release(reason):
            if reason is Doubt.FOR_NOW:
                self._place(ticket, waited=False)
            else:
                self._review(ticket)

    def _closed(self, ticket: Ticket) -> None:
        self._held.remove(ticket)
        self._pacing.closed(ticket)
        if ticket.effect is Effect.WRITE:
            self._twins.remove(ticket)
            self._release(ticket)
        self._advance()


_AT_HAND = (Phase.READY, Phase.DELIVERING)
_HANDED_OVER = (Phase.DELIVERING, Phase.CLOSED)
