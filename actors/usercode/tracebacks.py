"""An error's traceback, as far as it lies in users' code."""

import traceback
from collections.abc import Iterator
from types import TracebackType

_PLUMBING = ("affidavit.", "anyio.", "trio.", "asyncio.", "concurrent.futures.", "outcome.")
_LONGEST_CHAIN = 50


def users_traceback(error: BaseException) -> str:
    """The traceback without the runtime's or the event loop's frames."""
    formatted = traceback.TracebackException.from_exception(error)
    _strip(formatted, error, set())
    return "".join(formatted.format())


def _strip(formatted: traceback.TracebackException, error: BaseException, seen: set[int]) -> None:
    if id(error) in seen:
        return
    seen.add(id(error))
    keep = _is_users(error.__traceback__)
    frames = [frame for frame, users in zip(formatted.stack, keep, strict=False) if users]
    formatted.stack = traceback.StackSummary.from_list(frames)
    linked = [(formatted.__cause__, error.__cause__), (formatted.__context__, error.__context__)]
    if isinstance(error, BaseExceptionGroup):
        linked += zip(formatted.exceptions or (), error.exceptions, strict=False)
    for inner_formatted, inner in linked:
        if len(seen) >= _LONGEST_CHAIN:
            formatted.__cause__ = formatted.__context__ = None
        elif inner_formatted is not None and inner is not None:
            _strip(inner_formatted, inner, seen)


def _is_users(entry: TracebackType | None) -> Iterator[bool]:
    while entry is not None:
        yield not str(entry.tb_frame.f_globals.get("__name__")).startswith(_PLUMBING)
        entry = entry.tb_next
