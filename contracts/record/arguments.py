"""A call's arguments as one stored object: each member is encoded under its own annotation."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from types import GenericAlias
from typing import Any

from affidavit.contracts.payloads import Ref, read_object, shown, withheld_for
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.rules import holds
from affidavit.contracts.values.codec import decode, decode_plain
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.values.plain import is_plain
from affidavit.contracts.values.typecheck import mismatch


def annotations_of(tool: Tool) -> dict[str, Any]:
    return {parameter.name: parameter.annotation for parameter in tool.function.parameters}


def stored_annotations(tool: Tool) -> dict[str, Any]:
    """With that of `*args`. Any other name is one of `**kwargs`, whose annotation is at `**`."""
    return {"**": Any, **tool.function.variadics, **annotations_of(tool)}


def read_arguments(
    data: bytes, tool: Tool | None = None, reveal: Callable[[str], str] | None = None
) -> dict[str, Any]:
    """A fresh copy. Without the tool, typed values come back as plain ones."""
    fields = read_object(data)
    if is_plain(fields, inf):
        return fields
    members = fields.items()
    if tool is None:
        if withheld_for(fields):
            return {"arguments": decode_plain(fields)}
        return {name: decode_plain(tree) for name, tree in members}
    annotations = stored_annotations(tool)
    rest = annotations["**"]
    return {n: decode(tree, annotations.get(n, rest), reveal=reveal) for n, tree in members}


def holds_tag(data: bytes) -> bool:
    """For JSON that we wrote. If it has none, parsing it is all that decoding it takes."""
    return holds(data, b"$") and holds(data, b'{"$')


def shown_arguments(
    call: Call, payloads: Mapping[Ref, bytes], visibility: str, edited: Ref | None = None
) -> dict[str, Any]:
    """As a person sees them: with what a `partial` has bound."""
    arguments = read_arguments(shown(payloads, edited or call.arguments, visibility))
    bound = read_arguments(shown(payloads, call.bound, visibility)) if call.bound else {}
    return {**bound, **arguments}


def read_result(data: bytes, tool: Tool | None, *, by_person: bool = False) -> Any:
    """A fresh copy of what a call returned: for a stream, the list of its chunks.

    A person who resolves a write from the command line can give only plain JSON, so that is
    fitted to the tool's return type.
    """
    if tool is None:
        return decode_plain(loads(data))
    annotation = (
        GenericAlias(list, tool.function.returns) if tool.streams else tool.function.returns
    )
    value = decode(loads(data), annotation)
    if by_person and mismatch(value, annotation):
        with suppress(Refusal):
            return structure(value, annotation)
    return value
