"""A framework's model may use a governed client of its own, whose calls alone are charged."""

from contextvars import ContextVar

_requests: ContextVar[list[None] | None] = ContextVar("affidavit_metered", default=None)


def watch_for_metered() -> list[None]:
    """It gets an item for each request that this task or thread makes through a governed client."""
    _requests.set(requests := list[None]())
    return requests


def note_metered() -> None:
    if (requests := _requests.get()) is not None:
        requests.append(None)
