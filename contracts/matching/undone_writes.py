"""What undos change in a fork: what was undone is made anew, and what stands may pass on."""

from collections.abc import Collection
from types import MappingProxyType

from attrs import evolve

from affidavit.contracts.record.calls import KEEP, UNDO, enclosing_calls
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.state import Record
from affidavit.contracts.record.undos import is_undoing
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import CallStatus, Effect


def without_undone(parent: Record) -> tuple[Record, set[str]]:
    """The record as a fork inherits from it, and the ids of the writes that it makes anew.

    `ctx.undo` and `ctx.keep` are among those, so the fork's code says for itself what is final.
    """
    undos, states = parent.undos, _all_calls(parent)
    undone_at = {_outcome(undos.writes[write]): seq for write, seq in undos.undone.items()}

    def had_an_undone_result(state: CallState) -> bool:
        """It wasn't sent, but given the result of an equal write that has been undone since."""
        was_given = state.reused_from or (state.repeats and not state.tries)
        given_at = state.closed if state.call.id in parent.calls else 0
        return bool(was_given) and given_at < undone_at.get(_outcome(state), 0)

    gone = {
        call.id: call
        for state in states
        if (call := state.call).tool in (UNDO, KEEP)
        or any(i in undos.undone for i in (call.id, *enclosing_calls(call.path)))
        or had_an_undone_result(state)
    }
    if not (gone or undos.writes or any(state.to_undo for state in states)):
        return parent, set()

    def passed_on(state: CallState) -> CallState:
        stands = undos.handed_over and state.call.id in undos.standing
        return evolve(state, to_undo=undos.writes[state.call.id].call if stands else None)

    calls = {
        i: passed_on(state)
        for i, state in parent.calls.items()
        if i not in gone and not is_undoing(state.call.step)
    }
    inherited = {
        i: evolve(event, state=passed_on(event.state))
        for i, event in parent.inherited.items()
        if i not in gone
    }
    anew = {i for i, call in gone.items() if call.effect is Effect.WRITE}
    left = evolve(parent, calls=MappingProxyType(calls), inherited=MappingProxyType(inherited))
    return left, anew


def check_partly_undone(parent: Record, decided: Collection[str]) -> None:
    """A call's result no longer holds once a write inside it is undone, nor can it just be resent.

    `decided` has the writes that the fork was told what to do with.
    """
    undos = parent.undos
    for write, seq in undos.undone.items():
        call = undos.writes[write].call
        for outer in map(parent.calls.get, enclosing_calls(call.path)):
            if outer is None or outer.call.id in decided or outer.call.id in undos.undone:
                continue
            if outer.status is CallStatus.RETURNED and outer.closed < seq:
                raise Refusal(
                    "run.unresolved",
                    f"The call to {outer.call.tool} ({outer.call.id[:8]}) happened, but its write "
                    f"with {call.tool} was undone. Name it in repeat to send it again, or in "
                    "adopt to keep its result.",
                )


def _outcome(state: CallState) -> tuple[str, str, str | None]:
    return state.call.tool, state.call.digest, state.result


def _all_calls(parent: Record) -> list[CallState]:
    unclaimed = (event.state for event in parent.inherited.values())
    return [*parent.undos.writes.values(), *unclaimed, *parent.calls.values()]
