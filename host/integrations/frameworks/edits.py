"""A person's edit of a call that a model asked for: making it, and telling the model of it."""

import json
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from attrs import define, field
from pydantic_core import to_jsonable_python

from affidavit.contracts.calls import ToolError
from affidavit.contracts.values.locations import Trail

_JSON_TYPES = {
    "integer": int,
    "number": float,
    "string": str,
    "boolean": bool,
    "array": list,
    "object": dict,
}


@define
class ArgumentEditor:
    """Holds an edit to a framework's schema and validators. By default nothing can be edited."""

    given: Mapping[str, Any] = field(factory=dict)
    """The model's arguments, as the framework has validated them."""
    schema: Callable[[], Mapping[str, Any]] = dict
    """Gives their JSON schema."""
    validate: Callable[[dict[str, Any]], Mapping[str, Any]] = dict
    changes: dict[str, Any] = field(factory=dict, init=False)
    """The edit that is on record, as JSON data."""
    _values: dict[str, Any] = field(factory=dict, init=False)

    def types(self) -> Mapping[str, Any]:
        properties = self.schema().get("properties", {})
        return {name: _annotation(properties.get(name), was) for name, was in self.given.items()}

    def fit(self, changes: dict[str, Any]) -> dict[str, Any]:
        validated = self.validate({**self.given, **changes})
        self._values = {name: validated[name] for name in changes}
        return _as_data(self._values)

    def use(self, changes: dict[str, Any]) -> None:
        self.changes = changes

    def defaulted(self, arguments: Any) -> Iterator[Trail]:
        schema = self.schema()
        return _defaulted(arguments, schema, schema.get("$defs", {}))

    def values(self) -> dict[str, Any]:
        """The changes as the tool's own code takes them. A resend must have just the same."""
        if not self.changes:
            return {}
        if self.changes != _as_data(self._values) and self.changes != self.fit(self.changes):
            raise ToolError("Its validators no longer give the edited arguments that were sent.")
        return self._values


def notice(tool: str, changes: Mapping[str, Any]) -> str:
    """Recorded model calls quote these words, so they can't change."""
    listed = json.dumps(
        to_jsonable_python(changes, fallback=str), ensure_ascii=False, sort_keys=True
    )
    return f"A person approved the call to {tool} with these arguments changed: {listed}"


def _defaulted(value: Any, schema: Any, definitions: Mapping[str, Any]) -> Iterator[Trail]:
    if not isinstance(schema, Mapping):
        return
    named = definitions.get(str(schema.get("$ref")).rpartition("/")[2], {})
    for each in (*schema.get("anyOf", ()), *named.get("anyOf", ())):
        yield from _defaulted(value, each, definitions)
    fields = {**named, **schema}
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ((index, *t) for t in _defaulted(item, fields.get("items"), definitions))
    for name, member in value.items() if isinstance(value, dict) else ():
        part = fields.get("properties", {}).get(name)
        if isinstance(part, Mapping) and "default" in part and part["default"] == member:
            yield (name,)
        yield from ((name, *trail) for trail in _defaulted(member, part, definitions))


def _as_data(values: dict[str, Any]) -> dict[str, Any]:
    data: dict[str, Any] = to_jsonable_python(values, bytes_mode="base64")
    return data


def _annotation(schema: Any, value: object) -> Any:
    """Only a simple type. The framework's own validation judges the rest."""
    if isinstance(value, Decimal | Enum):  # A schema has these as a float, or as any text.
        members = schema.get("anyOf", ()) if isinstance(schema, dict) else ()
        return type(value) | None if {"type": "null"} in members else type(value)
    kind = schema.get("type") if isinstance(schema, dict) and "format" not in schema else None
    return _JSON_TYPES.get(kind, Any) if isinstance(kind, str) else Any
