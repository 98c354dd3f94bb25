"""The state machine that decides each call of one execution of a step's or a tool's code.

A call is `HELD` until nothing is in its way, `FETCHING` while it is sent or read from the record,
`READY` until the turns before it are taken, and `CLOSED` once it is delivered or its caller gives
up. Every input may add to `actions`, which the driver carries out. Only `stall` stands for time.

`CallIdentifier` says which call an incoming one is, `Obstacles` what it must wait for, and
`Sequencer` whose turn it is. Only the matcher orders actions.
"""

from collections.abc import Hashable, Sequence

from affidavit.contracts.matching.forks import NO_MOVED_WRITES, MovedWrites
from affidavit.contracts.matching.history import (
    History,
    MatchPolicy,
    RecordedCall,
    is_binding,
    is_own,
)
from affidavit.contracts.matching.holds import DuplicateWrites, HeldCalls, Obstacles, Pacing, Wait
from affidavit.contracts.matching.identification import CallIdentifier
from affidavit.contracts.matching.incoming import MAIN, Action, EndPass, IncomingCall, Phase
from affidavit.contracts.matching.receivers import Ambiguity
from affidavit.contracts.matching.recorded_calls import RecordedCalls
from affidavit.contracts.matching.recorded_order import UNKNOWN_LANE, Slot, order_of
from affidavit.contracts.matching.sequencer import Sequencer, TurnLog
from affidavit.contracts.names import MAP_SEGMENT, parent
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import Call, CallsMatched, CallState, Turn
from affidavit.contracts.vocabulary import CallStatus, Effect


class Matcher:
    def __init__(
        self,
        step: str,
        root: str,
        policy: MatchPolicy,
        history: History,
        moved: MovedWrites = NO_MOVED_WRITES,
        outer: "Matcher | None" = None,
    ) -> None:
        """`root` is the path of the step or of the tool call, and `outer` matched that call."""
        self.actions: list[tuple[Action, IncomingCall]] = []
        self.gave_up_on_held = False
        """The code gave up on a held call, and has asked for no binding one since."""
        self._root, self._policy = root, policy
        self._record: RecordedCalls = RecordedCalls(
            root, history, policy, outer._record if outer else None
        )
        self._own, self._outstanding = self._record.calls, self._record.outstanding
        order = order_of(history, policy, self._own)
        log = TurnLog(
            order.stored,
            implied=order.implied and history.format > 1,
            outdated=bool(self._own) and not order.stored,
        )
        self._sequencer = Sequencer(root, order, log, self._own)
        children = history.children if order.implied or policy.was_cut else ()
        self._unstarted = {child: None for child, _ in children if is_own(parent(child), root)}
        """Child flows that may have no turn, in format 1 or in an attempt that was cut early."""
        self._unmade = dict.fromkeys(sorted(policy.artifact_paths))
        self._pacing = Pacing(policy, order, self._own)
        self._identifier = CallIdentifier(
            step, policy, history, self._record, self._sequencer, moved
        )
        self._obstacles = Obstacles(policy, self._record, self._sequencer, moved, self._pacing)
        self._duplicates = DuplicateWrites()
        self._held = HeldCalls()
        # These are nearly always empty, when a deque takes 760 bytes and a set 216.
        self._cancelled: list[IncomingCall] = []
        self._ready: list[IncomingCall] = []
        self._ready_when_caught_up: list[IncomingCall] = []
        self._fetching: dict[IncomingCall, None] = {}
        """The record's own calls that are under way. Other turns may depend on them."""
        self._was_behind = not self.caught_up
        self._parked = self._stuck = self._ended = self._has_parked_call = False
        self._was_stopped_midway: bool | None = None
        """Set by `stop`: whether the pass was still getting through its record then."""

    # What the driver can ask

    @property
    def progress(self) -> int:
        """Grows whenever the pass gets further through its record."""
        return self._sequencer.progress

    @property
    def caller_is_running(self) -> bool:
        """The caller that got the last answer has yet to yield, so no other is delivered."""
        return self._sequencer.caller_is_running

    @property
    def caught_up(self) -> bool:
        """Whether all the required turns have been taken."""
        return not self._sequencer.required_turns

    @property
    def is_waiting(self) -> bool:
        """Only the user's code can get the pass any further, so a `stall` may come due."""
        sequencer = self._sequencer
        waits = (
            sequencer.waiting
            or self._held.first_waiting_on_code()
            or self._ready_when_caught_up
            or self._parked
            or self._policy.was_cut
        )
        return bool(waits) and sequencer.is_free and not self._fetching

    @property
    def extra_patience_us(self) -> int:
        """How long the code took to reach its next turn in the run, as for a timeout of its own."""
        return head.waited_us if (head := self._sequencer.head) else 0

    @property
    def cannot_go_on(self) -> bool:
        """The pass can get no further, and is to be unwound."""
        if self._policy.was_cut and not self._stuck:
            return self._has_run_out and not self._unmade
        return self._stuck or (self._parked and self.caught_up and not self._looks_for_more)

    @property
    def _looks_for_more(self) -> bool:
        """One task of a trial is parked, and another may yet ask for more of the record."""
        return self._policy.trial and self._record.lacks_any(self._policy.owed or ())

    @property
    def only_children_parked(self) -> bool:
        """If that is why it `cannot_go_on`, its other branches may, until the code is at rest."""
        return self._policy.sends and not (self._stuck or self._has_parked_call)

    @property
    def _has_run_out(self) -> bool:
        return not (
            self._sequencer.head or self._fetching or self._unstarted or self.caller_is_running
        )

    @property
    def expects_signal(self) -> bool:
        """Whether a fork's code has yet to ask for a `receive` that it has inherited."""
        return any(not recorded.asked for recorded in self._record.inherited_receives)

    def gap_us(self, incoming: IncomingCall) -> int | None:
        """For a call that is being delivered, how long its caller had before the next answer."""
        return self._sequencer.gap_after(incoming)

    def has_path(self, path: str) -> bool:
        return path in self._record.paths

    def awaits(self, path: str, arguments: Ref) -> bool:
        return self._record.awaits(path, arguments)

    def start_order(self, incoming: IncomingCall) -> Sequence[int]:
        """The positions of a map's items. If they have been reordered, they start as they did."""
        if not incoming.reordered:
            return range(len(incoming.items))
        return self._sequencer.start_order(incoming.items)

    def unasked(self, item: str | None = None) -> Call | None:
        """The first binding call that the code, or that map item, has left out."""
        return self._record.unasked(item)

    def skipped(self) -> tuple[str, ...]:
        return self._record.skipped()

    def matched(self) -> CallsMatched:
        return self._identifier.matched()

    def may_send(self, incoming: IncomingCall) -> bool:
        """A trial sends only reads, and only while they may lead to more of its record."""
        return not self._policy.trial or self._record.is_read_for(self._policy.owed, incoming)

    def take_turns(self, *, ended: bool = False) -> tuple[int, tuple[Turn, ...]] | None:
        """What the record lacks of this pass's order. `ended` says that its attempt is over."""
        # A pass that may yet diverge mustn't spoil the recorded order.
        may_diverge = self._sequencer.has_left_order and self._outstanding.not_inherited
        if self._policy.sends and (ended or (self.caught_up and not may_diverge)):
            return self._sequencer.log.take(ended=ended)
        return None

    # What the driver reports

    def ask(self, incoming: IncomingCall) -> None:
        self._sequencer.open(incoming)
        self._identify(incoming, waited=False)
        if incoming.receiver is not None:
            self._release(Ambiguity.FOR_NOW)
        self._advance()

    def visit(self, path: str) -> None:
        """A map item begins. The binding calls that it made in any pass become outstanding."""
        self._outstanding.visit(path)

    def list_turns(self) -> None:
        """The code has a wait that code around it may race, so its answer must wait for a turn."""
        self._sequencer.log.implied = False

    def made(self, path: str) -> None:
        self._unmade.pop(path, None)

    def fetched(self, incoming: IncomingCall, state: CallState | None = None) -> None:
        """A `SEND` or a `RECALL` has ended, with the call in this state."""
        self._sequencer.progress += incoming in self._fetching
        self._fetching.pop(incoming, None)
        if state is not None:
            incoming.happened = state.status is CallStatus.RETURNED
            if incoming.path != self._root and not incoming.from_record:
                # A map that is cancelled and asked for again is held to this.
                self._record.remember(RecordedCall(state, None, is_binding(state), asked=True))

    def make_anew(self, incoming: IncomingCall) -> None:
        """A `RECALL` has found that the inherited outcome no longer stands."""
        self.fetched(incoming)
        incoming.recorded, incoming.from_record = None, False
        if incoming.phase is Phase.FETCHING:
            incoming.phase = Phase.HELD
            self._sequencer.leave_order(incoming)
            self._take_further(incoming)
            self._advance()

    def ready(self, incoming: IncomingCall) -> None:
        """The outcome is at hand, and its caller is waiting for it."""
        if incoming.phase is Phase.FETCHING:
            incoming.phase = Phase.READY
            self._take_further(incoming)
            self._advance()

    def delivered(self, incoming: IncomingCall, count: int = 0, waited_us: int = 0) -> None:
        """The caller has the outcome. For a map, `count` is how many items it started.

        `waited_us` is how long that took, if the code's own task went on by itself meanwhile.
        """
        self._sequencer.answered(incoming, count, waited_us)
        self._closed(incoming)

    def caller_yielded(self, at_us: int) -> None:
        self._sequencer.caller_yielded(at_us)
        self._advance()

    def cancel(self, incoming: IncomingCall) -> bool:
        """Whether to cancel the caller now. If not, `DELIVER` or `LET_CANCEL` follows."""
        if not self._defers_cancellation(incoming):
            is_going_out = incoming.effect is Effect.WRITE and incoming.phase is Phase.FETCHING
            has_turn = self._sequencer.is_free or self._sequencer.delivering is incoming
            if has_turn or self._ended or is_going_out:
                return True
            incoming.cancelled = incoming.cancel_is_final = True
            self._cancelled.append(incoming)
            return False
        incoming.cancelled = True
        if self.caught_up and incoming.slot and not incoming.slot.was_given_up:
            # An earlier attempt's order isn't worth a wait for code that may be cancelled too.
            self._sequencer.leave_order(incoming)
            self._take_further(incoming)
            self._advance()
        return not incoming.cancelled

    def leave(self, incoming: IncomingCall, at_us: int, count: int = 0) -> None:
        """The caller gave up without the outcome, after `count` chunks or items."""
        recorded, slot = incoming.recorded, incoming.slot
        if incoming.phase is Phase.HELD and incoming.key and not (slot and slot.was_given_up):
            is_held_back = self._obstacles.outstanding_before(incoming) is not None
            self.gave_up_on_held |= is_held_back and not self._was_stopped_midway
        if not self._sequencer.left(incoming, at_us, count) and incoming.key:
            incoming.counts.give_back(incoming.tool, *incoming.counted)
        if recorded is not None and recorded.binding and may_have_written(recorded.state):
            self._outstanding.mark_unasked(recorded)
        self._closed(incoming)

    def park(self, incoming: IncomingCall, *, in_doubt: bool = False) -> None:
        """The call can't go on in this pass. Later ones that a person has approved still may.

        A child flow that is `in_doubt` ends the pass as a call does, unless it was given up.
        """
        slot, policy = incoming.slot, self._policy
        blocks_order = slot is not None and slot.end is not None and not slot.was_given_up
        is_wanted = incoming.phase is not Phase.CLOSED and not (slot and slot.was_given_up)
        self._parked = True
        self._has_parked_call |= incoming.effect is not None or (in_doubt and is_wanted)
        self._stuck |= blocks_order or not (policy.sends or policy.was_cut)
        self._stuck |= policy.trial and incoming.caller is MAIN and self._sequencer.has_one_lane

    def stall(self) -> None:
        """The code has gone for `divergence_seconds` without doing what its record says."""
        sequencer, before = self._sequencer, (self.progress, len(self.actions))
        if self._policy.was_cut and self._has_run_out:
            self._stuck = True  # What is still unmade was made by a tool, or is a difference.
            return
        if Ambiguity.FOR_NOW in self._held:
            for incoming in self._held.release(Ambiguity.FOR_NOW):
                self._identify(incoming, waited=True)
            sequencer.progress += 1
        elif early := [
            each for slot, each in sequencer.waiting.items() if self._is_early_read(each, slot)
        ]:
            for incoming in early:
                sequencer.leave_order(incoming)
                self._take_further(incoming)
        elif Wait.CATCHING_UP in self._held:
            # What the order waits for may come only after a new call.
            sequencer.make_advisory()
            self._advance()
            if before == (self.progress, len(self.actions)):
                return self.stall()
        elif stuck := sequencer.skip_missing():
            sequencer.log.implied = False
            sequencer.leave_order(stuck)  # This time its caller doesn't give up.
            sequencer.take_slot(stuck)
            sequencer.progress += 1
            if stuck.streams and stuck.phase is not Phase.HELD and not stuck.from_record:
                # The rest of the stream was never recorded.
                self._refuse(stuck, EndPass(Action.DIVERGE))
            else:
                self._take_further(stuck)
                self.actions.append((Action.LET_CANCEL, stuck))
        elif before[0] == self.progress and self._policy.sends:
            sequencer.make_advisory()
        self._release(Wait.STALL)
        self._advance()
        if before == (self.progress, len(self.actions)):
            self._stuck |= self._policy.was_cut and not self._held
            self._stuck |= (
                self._policy.trial and self._parked and not self._held.first_waiting_on_code()
            )
            self._give_up_holding()

    def end(self) -> None:
        """The code has ended. A replay still counts the recorded calls that it asked for."""
        self._ended = True
        self._sequencer.log.implied &= self.caught_up
        self._sequencer.log.close()
        for incoming in () if self._policy.sends else list(self._sequencer.waiting.values()):
            if incoming.phase is Phase.HELD and incoming.from_record:
                self._fetch(incoming)

    def stop(self, *, thrown_away: bool = False) -> None:
        """The pass is being unwound, so what it does from here is no part of its order."""
        if self._was_stopped_midway is None:
            self._was_stopped_midway = not self.is_waiting
        self._sequencer.log.close(forget_leaving=thrown_away)

    # Deciding a call

    def _identify(self, incoming: IncomingCall, *, waited: bool) -> None:
        match self._identifier.identify(incoming, waited=waited):
            case Ambiguity.FOR_NOW:
                self._held.add(incoming, Ambiguity.FOR_NOW)
            case EndPass() as stop:
                self._refuse(incoming, stop)
            case None:
                self._pacing.asked(incoming)
                if incoming.effect is Effect.WRITE:
                    self._duplicates.add(incoming)
                counts_as_asked = incoming.recorded is not None or incoming.call is None
                self._take_further(incoming)
                if counts_as_asked:
                    self._mark_asked(incoming)

    def _mark_asked(self, incoming: IncomingCall) -> None:
        self._unstarted.pop(incoming.key, None)
        self._record.unasked_children.pop(incoming.key, None)
        freed = [*self._outstanding.mark_asked(incoming.path, incoming.key, incoming.recorded)]
        for item in incoming.items:
            freed += self._outstanding.mark_asked(incoming.path, item)
        if incoming.recorded is not None and incoming.recorded.binding:
            self.gave_up_on_held = False
            self._sequencer.progress += incoming.slot is None
        if self._policy.trial:
            freed.append(incoming.key)
        for reason in freed:
            self._release(reason)

    def _take_further(self, incoming: IncomingCall) -> None:
        """Take a call as far as it can go now. Whatever may have freed it calls this."""
        sequencer, slot, sends = self._sequencer, incoming.slot, self._policy.sends
        self._held.remove(incoming)
        if not (incoming.ask_is_logged or sequencer.required_turns):
            sequencer.log_ask(incoming)
        if slot is not None and incoming.ask_is_logged and not slot.was_given_up:
            is_answered = slot.end is not None and self._record.covers(incoming)
            if sends and not is_answered:
                sequencer.leave_order(incoming)  # It is sent, and answered when it returns.
        if incoming.phase is Phase.HELD:
            if isinstance(obstacle := self._obstacles.obstacle_for(incoming), EndPass):
                self._refuse(incoming, obstacle)
            elif obstacle is not None:
                self._held.add(incoming, obstacle)
            elif not incoming.cancel_is_final:
                self._fetch(incoming)
        elif incoming.phase is Phase.READY and incoming.slot is None:
            # The required turns may depend on a recorded outcome, and never on a new one.
            is_new = sends and not (self._record.covers(incoming) and not incoming.ask_is_logged)
            (self._ready_when_caught_up if is_new else self._ready).append(incoming)
        elif (
            incoming.phase is Phase.READY
            and sequencer.has_turn(incoming)
            and not (slot and slot.was_given_up)
        ):
            self._deliver(incoming)
        if incoming.cancelled:
            self._let_cancel(incoming)

    def _let_cancel(self, incoming: IncomingCall) -> None:
        """A cancellation is a turn too, so that it overtakes no answer on its way to its caller."""
        is_put_off = incoming.cancelled and incoming.phase not in _HANDED_OVER
        if not is_put_off or self._defers_cancellation(incoming):
            return
        if self._sequencer.is_free:
            incoming.cancelled, self._sequencer.caller_is_running = False, True
            self.actions.append((Action.LET_CANCEL, incoming))
        else:
            self._cancelled.append(incoming)

    def _defers_cancellation(self, incoming: IncomingCall) -> bool:
        """Whether the call got further in the run than it has now, or is a write that happened."""
        slot = incoming.slot
        if incoming.cancel_is_final:
            return False
        if incoming.phase is Phase.REFUSED or not incoming.key:
            return incoming.phase is Phase.HELD
        if slot is not None and slot.was_given_up:
            is_exact = incoming.in_task_order and slot.ask.lane != UNKNOWN_LANE
            return is_exact and not self._sequencer.has_turn(incoming)
        if slot is not None and slot.end is None:
            return False
        if incoming.effect is Effect.WRITE and (incoming.from_record or incoming.phase in _AT_HAND):
            return True
        if slot is None:
            return incoming.from_record
        return incoming.in_task_order and self._record.covers(incoming)

    def _is_early_read(self, incoming: IncomingCall, slot: Slot) -> bool:
        """One that only an earlier pass made. The order may be waiting on its caller."""
        is_early = slot.stale or not (slot.required or incoming.ask_is_logged)
        return incoming.effect is Effect.READ and incoming.from_record and is_early

    def _give_up_holding(self) -> None:
        if (incoming := self._held.first_waiting_on_code()) is None:
            return
        self._held.remove(incoming)
        if self._policy.sends:
            against = self._obstacles.replaced_in_trial(incoming)
            against = against or self._record.likely_counterpart(incoming)
            self._refuse(incoming, EndPass(Action.DIVERGE, against))
        elif incoming.call is None and not self._policy.was_cut:
            self._fetch(incoming)
        else:
            self._refuse(incoming, EndPass(Action.DIVERGE))

    # Moving a call on

    def _advance(self) -> None:
        sequencer = self._sequencer
        while self._cancelled and sequencer.is_free:
            self._let_cancel(self._cancelled.pop(0))
        for incoming in sequencer.advance():
            self._take_further(incoming)
        if self._was_behind and self.caught_up:
            self._was_behind = False
            for incoming in [t for t in sequencer.waiting.values() if not t.ask_is_logged]:
                self._take_further(incoming)
            self._release(Wait.CATCHING_UP)
            self._advance()
        while (
            ready := self._ready or (not sequencer.required_turns and self._ready_when_caught_up)
        ) and sequencer.is_free:
            if (incoming := ready.pop(0)).phase is Phase.READY:
                self._deliver(incoming)

    def _fetch(self, incoming: IncomingCall) -> None:
        self._held.remove(incoming)
        incoming.phase, incoming.pace_us = Phase.FETCHING, self._pacing.time_for(incoming)
        is_awaited = incoming.recorded or incoming.slot or incoming.key in self._record.paths
        if (is_awaited or not self._policy.sends) and incoming.tool != MAP_SEGMENT:
            self._fetching[incoming] = None
        recalls = incoming.from_record or (incoming.slot is not None and incoming.call is not None)
        self.actions.append((Action.RECALL if recalls else Action.SEND, incoming))

    def _deliver(self, incoming: IncomingCall) -> None:
        if not (self._ended or incoming.cancel_is_final):
            incoming.phase, self._sequencer.delivering = Phase.DELIVERING, incoming
            self.actions.append((Action.DELIVER, incoming))

    def _refuse(self, incoming: IncomingCall, stop: EndPass) -> None:
        incoming.phase, incoming.against = Phase.REFUSED, stop.against
        self.actions.append((stop.action, incoming))

    def _release(self, reason: Hashable) -> None:
        for incoming in self._held.release(reason):
            if reason is Ambiguity.FOR_NOW:
                self._identify(incoming, waited=False)
            else:
                self._take_further(incoming)

    def _closed(self, incoming: IncomingCall) -> None:
        self._held.remove(incoming)
        self._pacing.closed(incoming)
        if incoming.effect is Effect.WRITE:
            self._duplicates.remove(incoming)
            self._release(incoming)
        self._advance()


_AT_HAND = (Phase.READY, Phase.DELIVERING)
_HANDED_OVER = (Phase.DELIVERING, Phase.CLOSED)
