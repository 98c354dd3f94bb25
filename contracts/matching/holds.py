"""What keeps a call from being sent or answered, for now or for the rest of its pass."""

from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto

from affidavit.contracts.matching.forks import MovedWrites
from affidavit.contracts.matching.history import ANOTHER_ATTEMPT, MatchPolicy, RecordedCall
from affidavit.contracts.matching.incoming import MAIN, Action, EndPass, IncomingCall, Phase
from affidavit.contracts.matching.receivers import base_label
from affidavit.contracts.matching.recorded_calls import RecordedCalls
from affidavit.contracts.matching.recorded_order import RecordedOrder
from affidavit.contracts.matching.sequencer import Sequencer
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import CallStatus, Effect, TurnKind


class HeldCalls:
    """The calls that are held, each under the one thing that it waits for."""

    def __init__(self) -> None:
        self._held: dict[Hashable, dict[IncomingCall, None]] = {}

    def __contains__(self, reason: Hashable) -> bool:
        return reason in self._held

    def __bool__(self) -> bool:
        return bool(self._held)

    def add(self, incoming: IncomingCall, reason: Hashable) -> None:
        incoming.held_by = reason
        self._held.setdefault(reason, {})[incoming] = None

    def remove(self, incoming: IncomingCall) -> None:
        if self._held and (held := self._held.get(incoming.held_by)) is not None:
            held.pop(incoming, None)
            if not held:
                del self._held[incoming.held_by]
        incoming.held_by = None

    def release(self, reason: Hashable) -> Iterable[IncomingCall]:
        return self._held.pop(reason, ())

    def first_waiting_on_code(self) -> IncomingCall | None:
        """One that waits for what the code may never do, and not for another write to return."""
        for reason, calls in self._held.items():
            if not isinstance(reason, IncomingCall):
                return next(iter(calls))
        return None


class DuplicateWrites:
    """Finds an equal, earlier write whose outcome the caller may not have seen.

    The earlier write is still in flight, or its caller cancelled it in an earlier pass.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[object, ...], list[IncomingCall]] = {}
        self._given_up: dict[tuple[object, ...], IncomingCall] = {}

    def add(self, incoming: IncomingCall) -> None:
        if not incoming.repeatable:
            sameness = _sameness(incoming)
            same = self._open.setdefault(sameness, [])
            for other in (*same[:2], self._given_up.pop(sameness, None)):
                if other is not None and other.key != incoming.key:
                    incoming.duplicate_of = other
                    break
            same.append(incoming)

    def remove(self, incoming: IncomingCall) -> None:
        """If it didn't happen, the next equal write takes its place."""
        same = self._open.get(sameness := _sameness(incoming), [])
        if incoming not in same:
            return
        same.remove(incoming)
        if incoming.happened and incoming.recorded and incoming.recorded.state.given_up:
            self._given_up[sameness] = incoming
        if not same:
            del self._open[sameness]
        elif not incoming.happened:
            for other in same:
                if other.duplicate_of is incoming:
                    other.duplicate_of = incoming.duplicate_of or (
                        None if other is same[0] else same[0]
                    )


def _sameness(incoming: IncomingCall) -> tuple[object, ...]:
    label = base_label(incoming.call.receiver) if incoming.call else ""
    return incoming.path, incoming.tool, incoming.digest, label


class Pacing:
    """How long a recorded answer is delayed, so that other tasks get as far as they did in the run.

    It matters for a failure and for the last answer, since either may end the step and those tasks.
    """

    def __init__(
        self, policy: MatchPolicy, order: RecordedOrder, own: Mapping[str, RecordedCall]
    ) -> None:
        self._policy = policy
        self._failures: dict[IncomingCall, None] = {}
        self._last, self._total_us = None, 0
        if policy.sends:
            return
        keys = [turn.key for turn, _ in order.turns if turn.kind is TurnKind.ANSWER]
        self._last = keys[-1] if keys and not policy.was_cut else None
        timed = [own[key].state for key in keys if key in own and _took_us(own[key].state)]
        began_us = min((state.ended_us - _took_us(state) for state in timed), default=0)
        span_us = max((state.ended_us for state in timed), default=0) - began_us
        self._total_us = min(span_us, sum(map(_took_us, timed)))

    @property
    def is_worth_a_pass(self) -> bool:
        return not self._policy.paced and 0 < self._total_us <= self._policy.may_pace_us

    def asked(self, incoming: IncomingCall) -> None:
        if (
            incoming.from_record
            and incoming.recorded
            and incoming.recorded.state.status is CallStatus.FAILED
        ):
            self._failures[incoming] = None

    def closed(self, incoming: IncomingCall) -> None:
        self._failures.pop(incoming, None)

    def time_for(self, incoming: IncomingCall) -> int:
        policy = self._policy
        matters = policy.paced or self._failures or incoming.key == self._last
        if policy.sends:  # A fork gives the work beside an inherited failure the time that it had.
            matters = incoming in self._failures and bool(
                incoming.recorded and incoming.recorded.inherited
            )
        if not (matters and incoming.recorded and incoming.from_record):
            return 0
        return _took_us(incoming.recorded.state)


def _took_us(state: CallState) -> int:
    """Zero for a result that the run itself got from a record, and for a person's answer."""
    was_awaited = (state.source is None or state.status is CallStatus.FAILED) and state.by is None
    return max(0, state.ended_us - (state.sent_us or state.started_us)) if was_awaited else 0


class Wait(Enum):
    """What a call can wait for, besides an outstanding call, an equal write or its object."""

    TURN = auto()
    """Its turn in the recorded order."""
    CATCHING_UP = auto()
    """The last of the required turns."""
    STALL = auto()
    """`divergence_seconds` without progress."""


class Obstacles:
    """Decides whether a call goes now, waits, or ends its pass."""

    def __init__(
        self,
        policy: MatchPolicy,
        record: RecordedCalls,
        sequencer: Sequencer,
        moved: MovedWrites,
        pacing: Pacing,
    ) -> None:
        self._policy, self._record, self._sequencer = policy, record, sequencer
        self._moved, self._pacing = moved, pacing

    def obstacle_for(self, incoming: IncomingCall) -> EndPass | Hashable | None:
        """`None` if the call can go now, an `EndPass` if it never can, or what it waits for."""
        slot, recorded = incoming.slot, incoming.recorded
        if incoming.effect is None and self._record.covers(incoming):
            return None
        if slot is not None:
            # A stream's chunks were seen long before its end.
            unseen = slot.end is not None and slot.end.kind is TurnKind.LEAVE
            has_chunks = incoming.streams and recorded and recorded.state.result and not unseen
            # The run ended without this answer, which a replay counts and doesn't deliver.
            is_due = not slot.was_given_up and (
                slot.end is None or self._sequencer.has_turn(incoming)
            )
            goes = incoming.ask_is_logged and (has_chunks or (incoming.from_record and is_due))
            return None if goes else Wait.TURN
        if incoming.from_record or incoming.tool in self._policy.fresh:
            return None
        if not self._policy.sends:
            return self._unrecorded_in_replay(incoming)
        if self._sequencer.required_turns:
            return Wait.CATCHING_UP
        if recorded is not None and recorded.state.tries and not _is_void(recorded.state):
            return None
        if incoming.duplicate_of is not None and incoming.duplicate_of.phase is not Phase.CLOSED:
            return incoming.duplicate_of
        if incoming.call is not None and self._may_be_a_copy(incoming):
            if recorded is None and self._adopt(incoming, incoming.call):
                return None
            if same_write_elsewhere := self._moved.same_write_elsewhere(incoming.call):
                return EndPass(Action.DIVERGE, same_write_elsewhere)
        if (reason := self.outstanding_before(incoming)) is not None:
            return reason
        return replaced.id if (replaced := self.replaced_in_trial(incoming)) else None

    def replaced_in_trial(self, incoming: IncomingCall) -> Call | None:
        """The owed call that a new write waits for, and is compared with if that never comes.

        Another task may yet ask for it, so to refuse at once would make the upgrade a race.
        """
        owed = self._policy.owed
        if not owed or incoming.effect is not Effect.WRITE or incoming.recorded is not None:
            return None
        if incoming.caller is MAIN and self._sequencer.has_one_lane:
            return None
        return self._record.owed_instead(owed, incoming)

    def outstanding_before(self, incoming: IncomingCall) -> Hashable | None:
        binds = incoming.child_has_effects or incoming.effect in (Effect.WRITE, Effect.MODEL)
        if self._record.covers(incoming) or not binds:
            return None
        writes = incoming.child_has_effects or self._may_be_a_copy(incoming)
        reason = self._record.outstanding.reason_to_hold(
            incoming.path, incoming.tool, incoming.digest, writes=writes
        )
        if reason is None and writes and self._record.is_outstanding_outside(incoming):
            return Wait.STALL
        return reason

    def _may_be_a_copy(self, incoming: IncomingCall) -> bool:
        """Whether it could repeat an inherited write, unless the fork was told to repeat that."""
        if incoming.key not in self._policy.repeats:
            return incoming.effect is Effect.WRITE
        recorded = self._record.calls.get(incoming.key)
        # If it is inherited, an earlier fork has repeated it.
        return recorded is not None and recorded.inherited is not None

    def _adopt(self, incoming: IncomingCall, call: Call) -> bool:
        if inherited_call := self._moved.adopt(call):
            incoming.recorded, incoming.from_record = (
                RecordedCall(inherited_call.state, inherited_call),
                True,
            )
            self._sequencer.skip_call(inherited_call.state.call.id)
        return incoming.from_record

    def _unrecorded_in_replay(self, incoming: IncomingCall) -> EndPass | Wait | None:
        """Decide a call that the replayed run never sent.

        Answers come at once, so unchanged code can get further than it did before a timeout or
        another task stopped it. A read waits to see whether it is stopped again. For a write that
        is too lenient, so the step is replayed a second time at the pace of the run.
        """
        policy = self._policy
        replaced = self._sequencer.replaced_by(incoming, in_any_task=not policy.was_cut)
        if policy.attempt != ANOTHER_ATTEMPT and replaced is None:
            if policy.was_cut or incoming.recorded or incoming.effect not in (Effect.WRITE, None):
                return Wait.STALL
            if self._pacing.is_worth_a_pass:
                return EndPass(Action.PACE)
        # A new child flow is run, and its steps show how it differs.
        return None if incoming.call is None else EndPass(Action.DIVERGE)


def _is_void(state: CallState) -> bool:
    return state.status in (CallStatus.REQUESTED, CallStatus.VOID)
