"""Reading the whole of a request, by its API's tables, into what it can use and do."""

import re
from collections.abc import Iterator

from affidavit.integrations.meter.api import Api, Body, Bounds, Kind, dicts_in, size_of

# Providers put text of their own before a prompt, and more if it has tools.
_TEMPLATE_TOKENS = 128
_TOOL_PROMPT_TOKENS = 1024
_INSIDE_AN_ITEM = ("content", "output", "tool_changes")
_AROUND_A_TOOL = ("tools", "add", "definition", "reference")
_DATE = re.compile(r"_\d{4}[\d_]*$")


def bounds_of(api: Api, body: Body) -> Bounds:
    bounds = Bounds(size_of(body) + _TEMPLATE_TOKENS)
    for name, value in body.items():
        if name not in api.fields and value is not None:
            bounds.unpriced.append(name)
        elif value:
            _note(bounds, api.fields[name], name, f"{name}=")
    items = list(dicts_in(body.get(api.prompt), _INSIDE_AN_ITEM))
    for name in dict.fromkeys(map(api.item_kind, items)):
        if name not in api.items:
            bounds.unpriced.append(name)
        _note(bounds, api.items.get(name, Kind.HIDDEN_INPUT), name, f"the item {name!r:.60}")
    tools = list(tools_in(body, items))
    bounds.add_input(_TOOL_PROMPT_TOKENS if tools or body.get("functions") else 0)
    priced = []
    for tool in tools:
        name = family(api.tool_kind(tool))
        kind = api.tools.get(name, Kind.SIDE_EFFECT)
        _note(bounds, kind, name, f"the tool {name!r:.60}")
        priced += [tool] if kind is Kind.PRICED else []
    api.bounds(body, priced, bounds)
    return bounds


def tools_in(body: Body, items: list[Body]) -> Iterator[Body]:
    """Items can declare tools too, and one tool can hold others."""
    places = [body.get("tools"), *(item.get(key) for item in items for key in ("tools", "tool"))]
    for found in dicts_in(places, _AROUND_A_TOOL):
        if "type" in found or not found.keys() & {*_AROUND_A_TOOL, "remove"}:
            yield found


def family(tool_type: str) -> str:
    return _DATE.sub("", tool_type)


def _note(bounds: Bounds, kind: Kind, name: str, said: str) -> None:
    if kind is Kind.HIDDEN_INPUT:
        bounds.add_input(None)
    elif kind is Kind.UNBOUNDED:
        bounds.unbounded = f"has {said}, with which the provider does as much as it sees fit"
    elif kind is Kind.SIDE_EFFECT:
        bounds.side_effects[name] = said
