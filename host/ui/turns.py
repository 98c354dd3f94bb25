"""The conversation before a request, for its card."""

from collections.abc import Sequence

import affidavit as af
from affidavit.contracts.chats import messages_in
from affidavit.ui.speech import Line, as_value, lines_of, messages_in_reply


async def conversations_before(
    runtime: af.Runtime, requests: Sequence[af.Request], most: int = 6
) -> list[list[Line]]:
    """For each, its session's last messages, then its run's latest model call or its inputs."""
    contexts = await runtime.request_contexts(requests, last=most)
    return [_lines(context, most) for context in contexts]


def _lines(context: af.RequestContext, most: int) -> list[Line]:
    earlier = [line for line in lines_of(context.items) if line.kind != "system"]
    sent = [*messages_in(dict(context.sent or {}))][-4 * most :]
    said = lines_of([*sent, *messages_in_reply(context.reply)])
    own = [line for line in said if line.kind != "system"]
    if not (sent or context.has_appended):
        own = [as_value(name, value) for name, value in context.inputs.items()] + own
    return _last(_joined(earlier, own, context.has_appended), most)


def _joined(items: list[Line], own: list[Line], has_appended: bool) -> list[Line]:
    """A model is mostly sent the session's items, and what it said may since have been appended."""
    old, new = ([(line.kind, line.text) for line in lines] for lines in (items, own))
    for start in range(1 - len(old), len(new)) if old else ():
        # Laid over each other from here, the two agree for as far as both go.
        ours, theirs = old[max(0, -start) :], new[max(0, start) :]
        shared = min(len(ours), len(theirs))
        if ours[:shared] == theirs[:shared] and (has_appended or shared < len(theirs)):
            return items[: max(0, -start)] + own + items[len(new) - start :]
    return items + own


def _last(lines: list[Line], most: int) -> list[Line]:
    """What the person last said is kept, however many calls have followed it."""
    if len(lines) <= most or most < 2:
        return lines[max(0, len(lines) - most) :]
    asked = [line for line in lines[:-most] if line.kind == "user"][-1:]
    if asked and all(line.kind != "user" for line in lines[-most:]):
        return [*asked, *lines[1 - most :]]
    return lines[-most:]
