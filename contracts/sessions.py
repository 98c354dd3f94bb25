"""A session's list: which of its appends a read takes, and what a reader may see of them.

Appends are numbered from 0 in the order in which they were recorded. A number is never used again,
even once its append has been erased or dropped.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from attrs import frozen

from affidavit.contracts.limits import checked_count
from affidavit.contracts.payloads import Ref, shown
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.events import (
    RunStarted,
    SessionAppended,
    SessionSignalled,
    SignalSent,
)
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, decode_plain
from affidavit.contracts.values.jsontext import digest, loads
from affidavit.contracts.values.placeholders import Withheld
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Mode, Visibility

Spans: TypeAlias = tuple[tuple[int, int], ...]
"""Numbers of appends, in order, as pairs of the first and the one after the last."""
SIGNAL_CHAIN = "~signal:"
"""With a signal's id, what stands for a run's id in its entry. No run's id can hold a `~`."""


class Append(NamedTuple):
    run_id: str
    event: SessionAppended

    @classmethod
    def of(cls, entry: Entry) -> "Append":
        event = read_event(entry)
        assert isinstance(event, SessionAppended)
        return cls(entry.run_id, event)


class Removal(NamedTuple):
    """Consecutive appends whose runs were erased or dropped."""

    start: int
    stop: int
    replace: bool
    """The first of them replaced all before it, which therefore stays out of sight."""


@frozen
class Reading:
    """The recorded result of `ctx.session.items`, from which every pass gets the same items."""

    spans: Spans
    digest: str
    """Of the appends that it took, so that no others can pass for them."""
    own: tuple[int, ...] = ()
    """The appends whose visibility is `flow`, and which the reading run had made itself."""
    private: tuple[int, ...] = ()
    """In a dry run, those of its own appends that follow the session's."""


def takes_turns(started: RunStarted) -> bool:
    """Whether the run's appends reach its session, so that it must have the session to itself."""
    return started.session is not None and started.mode in (Mode.LIVE, Mode.UNSAFE)


def as_sent(entry: Entry) -> SignalSent:
    """A session's signal, as the run that receives it records it."""
    event = read_event(entry)
    assert isinstance(event, SessionSignalled)
    return SignalSent(event.id, event.name, event.value, entry.at_us)


def checked_last(last: object) -> int | None:
    return None if last is None else checked_count("last", last, least=0)


def latest(newest_first: Iterable[Append], last: int | None) -> list[Append]:
    """The fewest whole appends that hold `last` items, oldest first and back to any `replace`."""
    taken: list[Append] = []
    items = 0
    for append in newest_first if last != 0 else ():
        taken.append(append)
        items += len(append.event.items)
        if append.event.replace or (last is not None and items >= last):
            break
    return taken[::-1]


def kept(length: int, removals: Collection[Removal]) -> Iterator[int]:
    """The numbers that a new read may take, newest first. Removals may overlap."""
    first = max((removal.start for removal in removals if removal.replace), default=0)
    for removal in sorted(removals, key=lambda removal: -removal.stop):
        yield from reversed(range(max(first, removal.stop), length))
        length = min(length, removal.start)
    yield from reversed(range(first, length))


def joined(removals: Iterable[Removal]) -> list[Removal]:
    """The same appends in as few removals as can say it."""
    found: list[Removal] = []
    for removal in sorted(removals):
        if found and found[-1].stop == removal.start and not removal.replace:
            found[-1] = found[-1]._replace(stop=removal.stop)
        else:
            found.append(removal)
    return found


def reading_of(
    shared: Sequence[Append], private: Sequence[Append], mine: Collection[str]
) -> Reading:
    """`mine` has the ids of the reading run, and of those that it forks."""
    numbers = (append.event.number for append in shared)
    spans = joined(Removal(number, number + 1, False) for number in numbers)
    hidden = (a for a in shared if a.event.visibility == Visibility.FLOW and a.run_id in mine)
    return Reading(
        tuple((span.start, span.stop) for span in spans),
        digest_of([*shared, *private]),
        tuple(append.event.number for append in hidden),
        tuple(append.event.number for append in private),
    )


def digest_of(appends: Iterable[Append]) -> str:
    return digest([[append.event.number, *append.event.items] for append in appends])


def refs_of(appends: Iterable[Append]) -> set[Ref]:
    return {ref for append in appends for ref in append.event.items}


def shown_items(
    appends: Iterable[Append], payloads: Mapping[Ref, bytes], own: Collection[int] = ()
) -> list[bytes]:
    """Each item, or its placeholder. As with any artifact, `flow` opens it to its own run alone."""
    items = []
    for _, event in appends:
        is_own = event.visibility == Visibility.FLOW and (event.private or event.number in own)
        visibility = Visibility.OPERATOR if is_own else event.visibility
        items += [shown(payloads, ref, visibility) for ref in event.items]
    return items


def rebuilt(items: Iterable[bytes], annotation: object) -> list[object]:
    """Plain data, or with an `annotation`, values of that type."""
    if annotation is None:
        return [decode_plain(loads(item)) for item in items]
    values = [decode(loads(item), annotation) for item in items]
    for value in values:
        if not isinstance(value, Withheld) and (problem := mismatch(value, annotation)):
            raise Refusal(
                "type.mismatch",
                f"An item of the session doesn't fit the type that it is read as: {problem}. "
                "Give a type that fits every item, or none for plain data.",
            )
    return values
