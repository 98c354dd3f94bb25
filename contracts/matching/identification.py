"""Which call an incoming one is: its id, its record, and its place in the recorded order."""

from functools import cached_property
from typing import Literal

from attrs import evolve

from affidavit.contracts.matching.failures import RecordedOutcomes
from affidavit.contracts.matching.forks import MovedWrites
from affidavit.contracts.matching.history import (
    History,
    MatchPolicy,
)
from affidavit.contracts.matching.incoming import Action, EndPass, IncomingCall
from affidavit.contracts.matching.pairing import Pairing
from affidavit.contracts.matching.receivers import Ambiguity, Receivers
from affidavit.contracts.matching.recorded_calls import RecordedCalls
from affidavit.contracts.matching.sequencer import Sequencer
from affidavit.contracts.names import branch_path, lineage
from affidavit.contracts.record.calls import call_id, same_bound
from affidavit.contracts.record.events import Call, CallsMatched
from affidavit.contracts.vocabulary import Effect


class CallIdentifier:
    def __init__(
        self,
        step: str,
        policy: MatchPolicy,
        history: History,
        record: RecordedCalls,
        sequencer: Sequencer,
        moved: MovedWrites,
    ) -> None:
        self._step, self._policy = step, policy
        self._record, self._sequencer, self._moved = record, sequencer, moved
        self._is_format_1 = history.format == 1 and not history.order.is_known
        self._history, self._recorded_at_first = history, tuple(record.calls.values())

    @cached_property
    def _outcomes(self) -> RecordedOutcomes:
        return RecordedOutcomes(self._history, self._policy)

    @cached_property
    def _receivers(self) -> Receivers:
        order, calls = self._history.order, (r.state.call for r in self._recorded_at_first)
        return Receivers(calls, (*order.turns, *order.earlier))

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing(self._policy, self._history, self._record.calls)

    @cached_property
    def _asked(self) -> dict[str, None]:
        """In a trial, the recorded calls that were asked for, even if the pass then stopped."""
        return {}

    def matched(self) -> CallsMatched:
        """What a trial has found."""
        return CallsMatched(tuple(self._asked), tuple(self._pairing.found.items()))

    def identify(
        self, incoming: IncomingCall, *, waited: bool
    ) -> EndPass | Literal[Ambiguity.FOR_NOW] | None:
        """Fill in `incoming`. After `Ambiguity.FOR_NOW`, call it again once more is known."""
        label = ""
        if incoming.receiver is not None:
            found = self._receivers.label(incoming, incoming.receiver, waited=waited)
            if isinstance(found, Ambiguity):
                return found if found is Ambiguity.FOR_NOW else EndPass(Action.AMBIGUOUS)
            label = found
        self._name(incoming, label)
        if stop := self._find_record(incoming):
            return stop
        self._sequencer.take_slot(incoming)
        if self._policy.trial and (stop := self._note_in_trial(incoming)):
            return stop
        if incoming.slot is None and self._sequencer.head is not None and self._policy.sends:
            self._note_departure(incoming)
        return None

    def _name(self, incoming: IncomingCall, label: str) -> None:
        """Give it the `key` that the same call has on every pass. `label` is its object's."""
        path, tool, digest = incoming.path, incoming.tool, incoming.digest
        number = incoming.counts.take(tool, digest + label)
        incoming.counted = digest + label, number
        if incoming.effect is None:
            incoming.key = branch_path(path, tool, digest, number)
            return
        if incoming.receiver is not None:
            number = self._receivers.occurrence(incoming, label, number)
        key = incoming.key = call_id(path, tool, digest, number)
        incoming.call = Call(
            *(key, self._step, path, tool, incoming.effect, digest, incoming.arguments, number),
            bound=incoming.bound,
            receiver=label,
            returns=incoming.returns,
            undo=incoming.undo,
            undoes=incoming.undoes,
        )

    def _find_record(self, incoming: IncomingCall) -> EndPass | None:
        call, is_paired = incoming.call, False
        if call and call.effect is Effect.MODEL and (self._policy.pairs or self._policy.trial):
            key = self._pairing.id_for(call, incoming)
            if isinstance(key, EndPass):
                return key
            incoming.key, incoming.call = key, evolve(call, id=key)
            is_paired = self._pairing.is_paired(call)
        recorded = (
            None if incoming.tool in self._policy.fresh else self._record.calls.get(incoming.key)
        )
        if recorded is None:
            return None
        if call and not (is_paired or same_bound(recorded.state.call, call)):
            if recorded.inherited is None or not self._policy.sends:
                return EndPass(Action.DIVERGE, recorded.state.call)
            self._sequencer.skip_call(incoming.key)
            return None
        later_maps = (key for key, _ in self._record.outstanding.around(incoming.path))
        incoming.recorded, incoming.from_record = (
            recorded,
            self._outcomes.answers_again(recorded, later_maps),
        )
        self._moved.claim(incoming.key)
        return None

    def _note_in_trial(self, incoming: IncomingCall) -> EndPass | None:
        """New code is expected to differ, so a trial doesn't wait to see whether it does."""
        if incoming.recorded or incoming.slot:
            self._asked[incoming.key] = None
        elif incoming.effect is Effect.READ and self._sequencer.required_turns:
            self._sequencer.make_advisory()
        elif incoming.effect is Effect.WRITE and (
            slot := self._sequencer.replaced_by(incoming, in_any_task=False)
        ):
            recorded = self._record.calls[slot.ask.key]
            if slot.ask.key in (self._policy.owed or ()):
                return EndPass(Action.DIVERGE, recorded.state.call)
        return None

    def _note_departure(self, incoming: IncomingCall) -> None:
        """If a call with no recorded turn shows that the pass goes another way, stop waiting."""
        sequencer = self._sequencer
        if items := {item for item in incoming.items if item in self._record.paths}:
            calls = (recorded.state.call for recorded in self._record.calls.values())
            if not self._is_format_1:
                sequencer.stop_waiting_for(
                    {"", *(c.tool for c in calls if items & {*lineage(c.path)})}
                )
            sequencer.make_advisory()
        elif not self._record.covers(incoming):
            slot = sequencer.replaced_by(incoming, in_any_task=not sequencer.required_turns)
            if slot is not None and not self._record.calls[slot.ask.key].binding:
                sequencer.skip(slot)
                sequencer.make_advisory()
