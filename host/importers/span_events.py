"""Messages kept in a span's events, as the attributes that would otherwise hold them."""

import re

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields

_MESSAGE = re.compile(r"gen_ai\.(system|developer|user|assistant|tool)\.message")
_WITH_ATTRIBUTES = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"


def with_events(attributes: Fields, events: list[Fields]) -> Fields:
    """Each event has its name under `event.name`. The span's own attributes come first.

    What finds no place is kept under `span.events`, to be searched for calls.
    """
    match unquoted(attributes.get("events")):
        case [{"event.name": _}, *_] as listed:  # Logfire has them in one attribute.
            events = [*events, *(event for event in listed if isinstance(event, dict))]
    found: Fields = {}
    others: list[Fields] = []
    for event in events:
        name = str(event.get("event.name"))
        if role := _MESSAGE.fullmatch(name):
            _add(found, _INPUT, [{"role": role[1], **_body(event)}], others)
        elif name == "gen_ai.choice":
            _add(found, _OUTPUT, [_choice(_body(event))], others)
        elif name in _WITH_ATTRIBUTES:
            for key, value in event.items():
                if key != "event.name":
                    _add(found, key, unquoted(value), others)
        else:
            others.append(event)
    others += ({key: value} for key, value in found.items() if key in attributes)
    return {**found, **attributes, **({"span.events": others} if others else {})}


def _add(found: Fields, key: str, value: object, others: list[Fields]) -> None:
    if key not in found:
        found[key] = list(value) if isinstance(value, list) else value
    elif isinstance(found[key], list) and isinstance(value, list):
        found[key] += value
    else:
        others.append({key: value})


def _body(event: Fields) -> Fields:
    """An event has no body as a log record does, so writers spread it or quote it."""
    body = {k: unquoted(v) for k, v in event.items() if not k.startswith(("event.", "gen_ai."))}
    quoted = unquoted(event.get("gen_ai.event.content", {}))
    return body | (quoted if isinstance(quoted, dict) else {"content": quoted})


def _choice(body: Fields) -> Fields:
    message = unquoted(body.pop("message", {}))
    said = message if isinstance(message, dict) else {"content": message}
    return {"role": "assistant", **body, **said}
