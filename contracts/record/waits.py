"""When a wait is met, and which of a step's met waits goes first. The caller says what time it is.

Only recorded times count, so a race has the same winner however late it is looked at.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from attrs import frozen

from affidavit.contracts.limits import MAX_TIMEOUT_SECONDS
from affidavit.contracts.record.events import SignalSent
from affidavit.contracts.record.state import RequestState
from affidavit.contracts.refusals import Refusal

EXPIRY = "approval_timeout"
"""Who is said to have denied a call whose approval came too late, or never."""


@frozen
class Terms:
    """What ends a wait, besides a person."""

    timeout_us: int | None = None
    """Counted from when the wait was first recorded."""
    until_us: int | None = None
    signal: str | None = None

    def deadline_us(self, began_us: int) -> int | None:
        return self.until_us if self.timeout_us is None else began_us + self.timeout_us


NO_TERMS = Terms()


class Met(NamedTuple):
    """How a wait ends if nothing else comes first. That may lie ahead."""

    call: str
    at_us: int
    signal: SignalSent | None = None
    by_deadline: bool = False


def when_met(call: str, state: RequestState, signal: SignalSent | None) -> Met | None:
    """`signal` is the next one of the name that it waits for. One that is late stays for others."""
    deadline_us = state.request.expires_us
    if state.answer is not None:
        return Met(call, state.answered_us)
    if state.withdrawn is not None:
        return None
    if signal is not None and (deadline_us is None or signal.sent_us <= deadline_us):
        return Met(call, signal.sent_us, signal)
    return None if deadline_us is None else Met(call, deadline_us, by_deadline=True)


def earliest(waits: Iterable[Met | None]) -> Met | None:
    """`waits` are in the order asked, which breaks ties."""
    return min(filter(None, waits), key=lambda met: met.at_us, default=None)


def checked_timeout(option: str, timeout: object, code: str = "option.invalid") -> float | None:
    """In seconds."""
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and 0 <= seconds <= MAX_TIMEOUT_SECONDS
    ):
        raise Refusal(
            code,
            f"{option}={timeout!r:.80} is not valid. Give seconds or a timedelta, from zero to "
            "100 years, or None for no deadline.",
        )
    return float(seconds)


def as_microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(min(seconds, MAX_TIMEOUT_SECONDS) * 10**6)
