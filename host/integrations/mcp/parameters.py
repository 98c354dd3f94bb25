"""From an MCP tool's input schema to a Python signature, and from a call back to its arguments."""

import inspect
import keyword
import operator
import re
import unicodedata
from collections.abc import Mapping
from functools import reduce
from types import GenericAlias, NoneType
from typing import Any, Literal

from attrs import frozen
from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped, unused-ignore]
from referencing import Registry

_SCALARS: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": NoneType,
    "object": dict[str, Any],
}
_NEVER_RECORDED = ("self", "cls")
_DEEPEST = 8
_MORE_NAMES = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "patternProperties"}
"""With one of these, a schema takes arguments that its own `properties` don't list."""


_READABLE = Draft202012Validator(
    {
        "properties": {
            "$schema": {"type": "string"},
            "$id": {"type": "string"},
            "required": {"type": ["array", "null"], "items": {"type": "string"}},
            # PHP writes an empty object as a list.
            "properties": {"anyOf": [{"type": ["object", "null"]}, {"const": []}]},
        }
    }
)
"""What a signature needs of a schema. Many servers' are invalid further in, and work."""


def unreadable_part(schema: Mapping[str, Any]) -> str | None:
    return next((str(error.path[0]) for error in _READABLE.iter_errors(schema)), None)


class _Omitted:
    def __repr__(self) -> str:
        return "<omitted>"


_OMITTED = _Omitted()
"""The default where the server can tell `null` from a missing argument."""


@frozen
class _Property:
    key: str
    parameter: inspect.Parameter
    description: str
    none_omits: bool


class Parameters:
    """All are keyword-only, since a server may list its properties in any order."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        # With no registry of its own, a validator would fetch whatever URL a `$ref` names.
        validator = validators.validator_for(schema, Draft202012Validator)
        self._validator = validator(schema, registry=Registry())
        required = set(schema.get("required") or ())
        listed = {**dict.fromkeys(sorted(required), True), **(schema.get("properties") or {})}
        self._properties = {
            name: self._property(key, name, listed[key], required=key in required)
            for key, name in _python_names(list(listed)).items()
        }

    def signature(self) -> inspect.Signature:
        parameters = [found.parameter for found in self._properties.values()]
        schema = self._schema
        if schema.get("additionalProperties", False) is not False or schema.keys() & _MORE_NAMES:
            rest = _unused("more", set(self._properties))
            parameters.append(inspect.Parameter(rest, inspect.Parameter.VAR_KEYWORD))
        return inspect.Signature(parameters, return_annotation=Any)

    def documentation(self) -> str:
        """In the form that agent frameworks read descriptions from."""
        lines = [
            f"    {name}: {' '.join(found.description.split())}"
            for name, found in self._properties.items()
            if found.description
        ]
        return "\n".join(["Args:", *lines]) if lines else ""

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Under the server's names, and without those that the caller left out."""
        known = self._properties
        arguments = {name: value for name, value in given.items() if name not in known}
        for name, found in known.items():
            value = given.get(name, _OMITTED)
            if value is not _OMITTED and not (value is None and found.none_omits):
                arguments[found.key] = value
        return arguments

    def problem(self, value: Any, schema: Any = None) -> str | None:
        """Why `value` doesn't fit the whole schema, or the given part of it."""
        try:
            validator = self._validator if schema is None else self._validator.evolve(schema=schema)
            error = next(validator.iter_errors(value), None)
        except Exception:  # Such as a remote `$ref`, or a pattern that Python can't read.
            return None
        return None if error is None else f"{error.json_path}: {error.message}"

    def _property(self, key: str, name: str, schema: Any, *, required: bool) -> _Property:
        fields = schema if isinstance(schema, dict) else {}
        annotation, default = self._annotation(schema, 0), inspect.Parameter.empty
        none_omits = not required and self.problem(None, schema) is not None
        if not required:
            default = fields.get("default", _OMITTED)
            if isinstance(default, list | dict | _Omitted) or self.problem(default, schema):
                default = None if none_omits else _OMITTED  # type: ignore[assignment]
        if default is None and annotation is not Any:
            annotation = annotation | None
        parameter = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )
        return _Property(key, parameter, str(fields.get("description", "")), none_omits)

    def _annotation(self, schema: Any, depth: int) -> Any:
        match schema:
            case _ if depth > _DEEPEST:
                return Any
            case {"$ref": str(reference)} if reference.startswith("#/"):
                return self._annotation(self._referred(reference), depth + 1)
            case {"enum": [*values]} if values and all(type(v) in (str, int) for v in values):
                return Literal[tuple(values)]
            case {"type": [*kinds]}:
                return self._either([{**schema, "type": kind} for kind in kinds], depth)
            case {"type": "array"}:
                return GenericAlias(list, self._annotation(schema.get("items"), depth + 1))
            case {"type": str(kind)}:
                return _SCALARS.get(kind, Any)
            case {"anyOf": [*options]} | {"oneOf": [*options]}:
                return self._either(options, depth)
        return Any

    def _either(self, options: list[Any], depth: int) -> Any:
        members = [self._annotation(option, depth + 1) for option in options]
        return reduce(operator.or_, members) if members and Any not in members else Any

    def _referred(self, reference: str) -> Any:
        part: Any = self._schema
        for key in reference.split("/")[1:]:
            part = part.get(key) if isinstance(part, dict) else None
        return part


def _python_names(keys: list[str]) -> dict[str, str]:
    """A name that Python allows stays as it is. `from` becomes `from_`, and `x-id` `x_id`."""
    names = {key: key for key in keys if _is_allowed(key)}
    for key in sorted(set(keys) - set(names)):
        name = re.sub(r"\W|^(?=\d)", "_", key, flags=re.ASCII)
        names[key] = _unused(name, set(names.values()))
    return {key: names[key] for key in keys}


def _unused(name: str, taken: set[str]) -> str:
    while name in taken or not _is_allowed(name):
        name += "_"
    return name


def _is_allowed(name: str) -> bool:
    reserved = keyword.iskeyword(name) or name in _NEVER_RECORDED
    return name.isidentifier() and unicodedata.is_normalized("NFKC", name) and not reserved
