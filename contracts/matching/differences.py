"""Saying how a call or a value differs from the recorded one."""

import reprlib
from collections.abc import Iterable, Mapping

from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.names import step_name
from affidavit.contracts.payloads import Ref
from affidavit.contracts.phrases import cut_at_difference
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.values.difference import first_difference
from affidavit.contracts.values.jsontext import loads

_EXCERPT = 118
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


def briefs(before: object, after: object) -> tuple[str, str]:
    """Both in a few words. Of two long texts, the part at which they first differ."""
    if type(before) is str and type(after) is str:
        old, new = cut_at_difference(before, after, _EXCERPT)
        return repr(old), repr(new)
    return _brief_of(before), _brief_of(after)


def _brief_of(value: object) -> str:
    try:
        return _brief.repr(value)
    except ValueError:  # Python won't write out an integer of thousands of digits.
        return "<a value too large to show>"


def _values(recorded: Call, made: Call, payloads: Mapping[Ref, bytes]) -> tuple[bytes, bytes]:
    """The arguments of each, or where those are the same, what their partials have bound."""
    if recorded.arguments == made.arguments and recorded.bound and made.bound:
        return payloads[recorded.bound], payloads[made.bound]
    return payloads[recorded.arguments], payloads[made.arguments]


def describe_ambiguity(incoming: IncomingCall) -> str:
    if incoming.call is None:
        return (
            f"The record can't say which object {incoming.tool} is called on here. Give the "
            "tool an identity= that tells its objects apart, such as `lambda self, ...: self.id`"
        )
    return (
        f"{in_step(incoming.call.step)} a call to {incoming.tool} has changed, and the record "
        "can't say which reply is its own: trio tasks or threads made several at once, in no "
        "fixed order. The items of ctx.map are told apart"
    )


def describe_divergence(
    made: Call | None, recorded: Call | None, payloads: Mapping[Ref, bytes]
) -> str:
    """A sentence on a call that was made but not recorded, the reverse, or one in its place."""
    call = made or recorded
    assert call is not None
    where = in_step(call.step)
    if recorded is None:
        return f"{where} the call to {call.tool} is not in the record"
    if made is None:
        return f"{where} the recorded call to {call.tool} ({recorded.id[:8]}) was not made"
    if made is recorded:
        return f"{where} the call to {made.tool} is in the record, but at another place"
    # Another step's arguments are never quoted, since that step may be more hidden.
    if (made.step, made.tool) == (recorded.step, recorded.tool) and (
        found := first_difference(*map(loads, _values(recorded, made, payloads)))
    ):
        path, (before, after) = found[0], briefs(*found[1:])
        return (
            f"{where} the call to {made.tool} ({recorded.id[:8]}) differs at {path}: "
            f"the record has {before}, and now it is {after}"
        )
    if (made.path, made.tool) == (recorded.path, recorded.tool) and made.receiver:
        return (
            f"{where} {made.tool} is called on another object than the recorded call "
            f"({recorded.id[:8]}). If it is the same, give the tool an identity= that takes self"
        )
    return describe_replacement(made, recorded, "the record")


def describe_replacement(made: Call, recorded: Call, source: str) -> str:
    """`source` is how the message names the record that has `recorded`."""
    if recorded.path == made.path:
        elsewhere = ""
    elif (name := step_name(recorded.step)) != step_name(made.step):
        elsewhere = f" in step {name!r}"
    else:
        elsewhere = " in another part of that step"
    return (
        f"{in_step(made.step)} {made.tool} is called where {source} has a call to "
        f"{recorded.tool} ({recorded.id[:8]}){elsewhere}"
    )


def in_step(path: str) -> str:
    return f"In step {step_name(path)!r},"
