"""Telling apart the objects that a method is called on.

A call's id holds no object, so equal calls on several objects differ only in their occurrence.
Each is recorded with its object's label, and a later pass gives an object the occurrences that
bear its label. A label is `NAME.STATE`: digests of the attributes that name the object, and of all
of them. One that the record lacks is another object's, unless only its state has changed.
"""

from collections.abc import Iterable
from enum import Enum, auto

from attrs import define, field

from affidavit.contracts.matching.incoming import MAIN, IncomingCall, Receiver
from affidavit.contracts.record.calls import call_id
from affidavit.contracts.record.events import Call, Turn
from affidavit.contracts.vocabulary import Effect, TurnKind

_UNLABELLED = ""
"""What format 1 recorded."""


class Ambiguity(Enum):
    FOR_NOW = auto()
    """The recorded object may yet turn up."""
    FOR_GOOD = auto()


@define
class _Group:
    """The calls of one method with the same arguments on one path."""

    occurrences: dict[str, list[int]] = field(factory=dict)
    recorded: tuple[str, ...] = ()
    used: set[int] = field(factory=set)
    next_free: int = 0
    objects: dict[str, dict[int, tuple[int, Receiver]]] = field(factory=dict)
    """By label, the objects seen in this pass, each with its number."""


class Receivers:
    def __init__(self, calls: Iterable[Call], turns: Iterable[Turn]) -> None:
        self._on_lookalikes = {t.key for t in turns if t.kind is TurnKind.ASK and t.count}
        self._groups: dict[tuple[str, str, str], _Group] = {}
        self._recorded: set[str] = set()
        self._seen: set[str] = set()
        self._taken_for: dict[str, str] = {}
        for call in sorted(calls, key=lambda call: call.occurrence):
            group = self._groups.setdefault((call.path, call.tool, call.digest), _Group())
            group.occurrences.setdefault(call.receiver, []).append(call.occurrence)
            group.used.add(call.occurrence)
            self._recorded.add(base_label(call.receiver))
        for group in self._groups.values():
            group.recorded = tuple({base_label(label): None for label in group.occurrences})

    def label(self, incoming: IncomingCall, receiver: Receiver, *, waited: bool) -> str | Ambiguity:
        """The label under which the record knows, or is to know, this object."""
        group = self._groups.setdefault((incoming.path, incoming.tool, incoming.digest), _Group())
        label, in_sequence = receiver.label, incoming.caller is MAIN
        self._seen.add(label)
        alike = group.objects.setdefault(label, {})
        number, _ = alike.setdefault(receiver.identity, (len(alike), receiver))
        if label in self._taken_for.values():
            return Ambiguity.FOR_GOOD
        if _UNLABELLED in group.recorded:
            alone = len(group.objects) == 1 and not number
            return _UNLABELLED if alone or in_sequence else Ambiguity.FOR_GOOD
        if label not in self._recorded and label not in self._taken_for:
            missing = set(group.recorded) - self._seen
            if missing and (missing := missing - set(receiver.others())):
                if not (in_sequence or waited):
                    return Ambiguity.FOR_NOW
                namesakes = {other for other in group.recorded if _name(other) == _name(label)}
                if len(namesakes) != 1 or namesakes - (missing - set(self._taken_for.values())):
                    return Ambiguity.FOR_GOOD
                self._taken_for[label] = namesakes.pop()
        label = self._taken_for.get(label, label)
        second = call_id(incoming.path, incoming.tool, incoming.digest, 1)
        several = number or f"{label}#1" in group.occurrences or second in self._on_lookalikes
        is_risky = incoming.effect is Effect.WRITE or not in_sequence
        if several and label in group.recorded and is_risky:
            return Ambiguity.FOR_GOOD
        return f"{label}#{number}" if number else label

    def occurrence(self, incoming: IncomingCall, label: str, number: int) -> int:
        """The occurrence, in the call's id, of the `number`th such call on this label's object."""
        group = self._groups[incoming.path, incoming.tool, incoming.digest]
        own = group.occurrences.setdefault(label, [])
        while len(own) <= number:
            while group.next_free in group.used:
                group.next_free += 1
            group.used.add(group.next_free)
            own.append(group.next_free)
        return own[number]


def _name(label: str) -> str:
    return label.partition(".")[0]


def base_label(label: str) -> str:
    """Without the number that sets apart objects whose attributes look the same."""
    return label.partition("#")[0]


def number_of(label: str) -> int:
    return int(label.partition("#")[2] or 0)
