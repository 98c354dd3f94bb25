"""The name under which a tool call is recorded, given what a model wrote."""

import re

from affidavit.contracts.names import checked_name
from affidavit.contracts.refusals import Refusal
from affidavit.importers.observations import Gaps

GARBLED = "(garbled)"
TURNS = {"system": "system", "developer": "system", "user": "customer", "assistant": "model"}
"""By role, the tool under whose name a message is recorded."""

# Some frameworks name tools in plain words, so spaces and most punctuation are in order.
_MARKUP = re.compile(r"""[<>|{}\[\]"`=\\]|\w\(|^[\s']|\s$|^(functions|multi_tool_use)[.:]""")
_NAMESPACE = re.compile(r"[.:/]|__")


def tool_name(given: object, gaps: Gaps, place: str) -> str:
    """A garbled name could stand for any tool. It may quote arguments, so no event holds it."""
    try:
        name = checked_name("a tool's name", given)
    except Refusal:
        name = GARBLED
    if name == GARBLED or _MARKUP.search(name):
        gaps.add_unread(place, "A tool's name is garbled")
        return GARBLED
    if name in TURNS.values():
        # Or else a tool could speak for the customer.
        gaps.add(f"A tool named {name!r} is recorded as 'tool:{name}'", place)
        return f"tool:{name}"
    return name


def stem(name: str) -> str:
    """What is left of a name without its namespace, capitals and punctuation."""
    return "".join(filter(str.isalnum, _NAMESPACE.split(name)[-1])).casefold() or name
