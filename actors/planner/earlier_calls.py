"""Which earlier calls a guard sees. The verifier is told only what has changed since it asked."""

from collections import Counter
from weakref import WeakKeyDictionary

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.inherited_calls import InheritedCalls
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import is_tool_call, sent_calls
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.vocabulary import Visibility


class EarlierCallTracker:
    """Remembers what the verifier was sent for each pass, for as long as its token lives."""

    def __init__(self, fold: Fold, inherited: InheritedCalls) -> None:
        self._fold = fold
        self._inherited = inherited
        self._own: WeakKeyDictionary[m.Token, _OwnCalls] = WeakKeyDictionary()
        self._recorded: WeakKeyDictionary[m.Token, _RecordedCalls] = WeakKeyDictionary()

    def before(self, call: e.Call, token: m.Token) -> tuple[m.EarlierCalls, Visibility]:
        """The calls of the token's step, and how hidden they are. The verifier must be sent them.

        A replay answers calls in another order than they were sent, so it asks the record.
        """
        as_of = self._inherited.guarded_at(call.id)
        if as_of is None:
            if token not in self._own:
                self._own[token] = _OwnCalls(self._fold, self._inherited, token.step)
            return self._own[token].without(call.id, token)
        if token not in self._recorded:
            self._recorded[token] = _RecordedCalls(self._inherited, token.step)
        return self._recorded[token].as_of(as_of, token)


class _OwnCalls:
    def __init__(self, fold: Fold, inherited: InheritedCalls, step: str) -> None:
        self._fold = fold
        self._inherited = inherited
        self._stale = {state.call.id for state in fold.calls_under(step)}
        self._shown: dict[str, Visibility] = {}
        self._counts = Counter[Visibility]()

    def without(self, guarded: str, token: m.Token) -> tuple[m.EarlierCalls, Visibility]:
        calls = self._fold.calls
        stale = self._stale | self._fold.take_changed_calls(token.step) | {guarded}
        self._stale = {guarded}
        changed = sent_calls(calls[i] for i in stale if i != guarded and i in calls)
        were_shown = [call_id for call_id in stale if call_id in self._shown]
        for call_id in were_shown:
            self._counts[self._shown.pop(call_id)] -= 1
        for state in changed:
            visibility = self._shown[state.call.id] = self._inherited.visibility_of(state.call.step)
            self._counts[visibility] += 1
        removed = tuple(sorted(i for i in were_shown if i not in self._shown))
        return m.EarlierCalls(token, tuple(changed), removed), Visibility.narrowest(*+self._counts)


class _RecordedCalls:
    def __init__(self, inherited: InheritedCalls, step: str) -> None:
        self._unsent: list[e.CallState] = []
        self._undone: list[e.CallState] = []
        """Sent and answered, but void or denied in the end. Each is seen only while in flight."""
        self._first_opened: dict[Visibility, int] = {}
        for state in sorted(inherited.recorded_under(step), key=lambda state: state.opened):
            if sent_calls([state]):
                self._unsent.append(state)
            elif state.tries and is_tool_call(state.call):
                (self._undone if state.closed else self._unsent).append(state)
            else:
                continue
            self._first_opened.setdefault(inherited.visibility_of(state.call.step), state.opened)

    def as_of(self, seq: int, token: m.Token) -> tuple[m.EarlierCalls, Visibility]:
        changed = (*self._unsent, *(state for state in self._undone if state.closed >= seq))
        removed = tuple(state.call.id for state in self._undone if state.closed < seq)
        self._unsent = []
        seen = (visibility for visibility, opened in self._first_opened.items() if opened < seq)
        return m.EarlierCalls(token, changed, removed, seq), Visibility.narrowest(*seen)
