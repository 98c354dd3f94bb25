"""A session as turns, each with its run, and what was said before a request."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

from attrs import frozen

from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import CallState
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import CallStatus, Effect


@frozen(kw_only=True)
class Turn:
    """Items that one run appended together, or a run of the session that has appended none."""

    run: Run
    at: datetime
    """When it appended them, or else when it started."""
    number: int | None
    """Of the append, counted from 0. The parts of a very long append share one."""
    items: tuple[Any, ...]
    """Plain data, with an `af.Withheld` for each that is hidden or erased."""
    replace: bool
    """Later reads start here."""
    inputs: Mapping[str, Any]
    """The run's, if it has appended nothing."""


@frozen(kw_only=True)
class Turns:
    turns: tuple[Turn, ...]
    """Oldest first."""
    older: str | None
    """The `before` that gives the page before this one, if there is one."""


@frozen(kw_only=True)
class RequestContext:
    """What had been said when a request was opened. Each hidden value is an `af.Withheld`."""

    items: tuple[Any, ...] = ()
    """The last items of its run's session, unless the run read them and `sent` has messages."""
    has_appended: bool = False
    """The run itself had appended to the session."""
    sent: Mapping[str, Any] | None = None
    """The arguments of the run's latest model call that had returned."""
    reply: Any = None
    inputs: Mapping[str, Any]


class Place(NamedTuple):
    """Where a page of turns ends. The next has what lies before, among appends and among runs."""

    length: int | None = None
    """It has the appends numbered below this."""
    items: int | None = None
    """Of the last of those, only so many items."""
    run_id: str | None = None

    def __str__(self) -> str:
        return ".".join("" if part is None else str(part) for part in self)

    @classmethod
    def of(cls, text: object) -> Self:
        match text.split(".", 2) if isinstance(text, str) and text.isprintable() else None:
            case [length, items, run_id] if all(map(_is_count, (length, items))):
                return cls(int(length) if length else None, int(items or 0) or None, run_id or None)
        message = f"before={text!r:.80} is not valid. Give the `older` of a page of turns."
        raise Refusal("option.invalid", message)


def _is_count(text: str) -> bool:
    return not text or (text.isdecimal() and len(text) < 16)


def refs_of_inputs(record: Record) -> set[Ref]:
    return {given.value for given in record.flows[ROOT].admission.inputs}


def latest_model_call(record: Record, until_us: int) -> CallState | None:
    """A judge's or an undo's calls are no part of the conversation."""
    returned = (
        state
        for state in record.calls.values()
        if state.call.effect is Effect.MODEL
        and state.status is CallStatus.RETURNED
        and record.steps[state.call.step].started.gives_output
        and state.ended_us <= until_us
    )
    return max(returned, key=lambda state: state.opened, default=None)
