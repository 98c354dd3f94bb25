"""Saying how a call or a value differs from the recorded one."""

import reprlib
from collections.abc import Iterable, Mapping

from attrs import evolve

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.values.difference import first_difference
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.verdicts.reports import Difference
from affidavit.contracts.vocabulary import Effect

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def counterpart(made: Call, unmatched: Iterable[CallState]) -> Call | None:
    """The recorded call that stands where `made` was made: the next on its path, if any."""
    ranked = min(
        unmatched,
        key=lambda state: (state.call.path != made.path, state.opened),
        default=None,
    )
    return ranked.call if ranked else None


def brief(value: object) -> str:
    try:
        return _brief.repr(value)
    except ValueError:  # Python won't write out an integer of thousands of digits.
        return "<a value too large to show>"


def _argument_difference(about: Difference, recorded: bytes, replayed: bytes) -> Difference | None:
    found = first_difference(loads(recorded), loads(replayed))
    if found is None:
        return None
    path, before, after = found
    message = (
        f"{about.message} differs at {path}: the record has {brief(before)}, "
        f"and now it is {brief(after)}"
    )
    return evolve(about, message=message, path=path, recorded=before, replayed=after)


def _values(recorded: Call, made: Call, payloads: Mapping[Ref, bytes]) -> tuple[bytes, bytes]:
    """The arguments of each, or where those are the same, what their partials have bound."""
    if recorded.arguments == made.arguments and recorded.bound and made.bound:
        return payloads[recorded.bound], payloads[made.bound]
    return payloads[recorded.arguments], payloads[made.arguments]


def call_difference(
    made: Call | None, recorded: Call | None, payloads: Mapping[Ref, bytes]
) -> Difference:
    """A call that was made but not recorded, or the reverse, or one in place of the other."""
    call = made or recorded
    assert call is not None
    writes = any(side is not None and side.effect is Effect.WRITE for side in (made, recorded))
    kind = "write" if writes else "call"
    where = f"In step {call.step!r},"
    if recorded is None:
        message = f"{where} the call to {call.tool} is not in the record"
    elif made is None:
        message = f"{where} the recorded call to {call.tool} ({recorded.id[:8]}) was not made"
    # Another step's arguments are never quoted, since that step may be more hidden.
    elif (made.step, made.tool) == (recorded.step, recorded.tool) and (
        difference := _argument_difference(
            Difference(
                kind=kind,
                message=f"{where} the call to {made.tool} ({recorded.id[:8]})",
                step=made.step,
                tool=made.tool,
            ),
            *_values(recorded, made, payloads),
        )
    ):
        return difference
    elif (made.path, made.tool) == (recorded.path, recorded.tool) and made.receiver:
        message = (
            f"{where} {made.tool} is called on another object than the recorded call "
            f"({recorded.id[:8]}). If it is the same, give the tool an identity= that takes self"
        )
    else:
        elsewhere = "" if recorded.path == made.path else f" at {recorded.path!r}"
        message = (
            f"{where} {made.tool} is called where the record has a call to "
            f"{recorded.tool} ({recorded.id[:8]}){elsewhere}"
        )
    return Difference(
        kind=kind,
        message=message,
        step=call.step,
        tool=call.tool,
        recorded=recorded and recorded.tool,
        replayed=made and made.tool,
    )
