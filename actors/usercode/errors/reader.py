"""Making a copy of an exception from its record, without running its class's constructor."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import BuiltinFunctionType, GenericAlias
from typing import Any

from affidavit.actors.usercode.errors.classes import (
    class_for,
    classes_named,
    copy_class,
    value_class,
)
from affidavit.actors.usercode.errors.libraries import NOT_KEPT, http_object, validation_error
from affidavit.actors.usercode.errors.writer import safe_text, slots_of
from affidavit.contracts.calls import ToolError
from affidavit.contracts.class_names import is_ours
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode
from affidavit.contracts.values.jsontext import Json

_LOST = object()
_ARGS = vars(BaseException)["args"]
_CAUSE = vars(BaseException)["__cause__"]


class ErrorReader:
    """Reads one record. Of several classes with one name, it prefers those under `known`."""

    def __init__(self, known: tuple[type, ...], renamed: Mapping[str, str]) -> None:
        """`renamed` has the present names of recorded modules."""

        def now(module: str, name: str) -> str:
            new = renamed.get(module, module)
            return new if new == module or value_class(new, name) else module

        self.copies: list[Exception] = []
        """Every error that it made, at any depth."""
        self._class_for = cache(
            lambda lineage: class_for([(now(m, n), n, shape) for m, n, shape in lineage], known)
        )
        self._value_class = cache(lambda module, name: value_class(now(module, name), name))

    def error(self, fields: Json) -> Exception:
        error = None
        with suppress(Exception):  # The class may have changed in any way since.
            error = self._copy(fields)
        self.copies.append(ToolError(fields["message"]) if error is None else error)
        return self.copies[-1]

    def _copy(self, fields: Json) -> Exception:
        cls, text = self._class_for(tuple(map(tuple, fields["lineage"]))), fields["text"]
        if cls is Refusal:
            return Refusal(fields["code"], text)
        parts = {name: self._part(part) for name, part in fields["attributes"].items()}
        lost = [name for name, part in parts.items() if part is _LOST]
        if cls is None:
            cls, text, arguments = ToolError, fields["message"], (fields["message"],)
        else:
            arguments = self._arguments(fields)

        def made(cls: Any) -> Exception:
            error: Exception = _instance(cls, arguments, fields.get("options"))
            slots = dict(slots_of(cls))
            for name, part in parts.items():
                if part is not _LOST and name in slots:
                    slots[name].__set__(error, part)
                elif part is not _LOST:
                    vars(error)[name] = part
            return error

        if lost or safe_text(error := made(cls)) != text:
            try:
                error = made(copy_class([cls], lost=lost, text=text))
            except TypeError:  # It can't be subclassed.
                error = made(cls)
        if isinstance(cause := self._part(fields.get("cause")), BaseException):
            _CAUSE.__set__(error, cause)
        return error

    def _arguments(self, fields: Json) -> tuple[Any, ...]:
        if "members" in fields:
            return fields["title"], [self.error(member) for member in fields["members"]]
        if "lines" in fields:
            return tuple(map(self._line, fields["lines"]))
        arguments = self._part(fields["args"])
        return (fields["text"],) if arguments is _LOST else tuple(arguments)

    def _line(self, parts: Json) -> dict[str, Any]:
        line = {key: self._part(part, NOT_KEPT) for key, part in parts.items() if key != "ctx"}
        if "ctx" in parts:
            line["ctx"] = {key: self._part(part, NOT_KEPT) for key, part in parts["ctx"].items()}
        return line

    def _part(self, part: Json, otherwise: object = _LOST) -> Any:
        with suppress(Exception):  # It wasn't kept, or its class or library isn't loaded.
            return self._whole(part)
        return otherwise

    def _whole(self, part: Json) -> Any:
        match part:
            case {"value": [tree, *names]}:
                classes = tuple(self._value_class(*name) for name in names)
                if None in classes:
                    raise LookupError("Its class isn't loaded.")
                return decode(tree, GenericAlias(tuple, classes) if classes else Any)
            case {"error": fields}:
                return self.error(fields)
            case {"http": [library, kind, parts]}:
                return http_object(library, kind, decode(parts))
            case {"list": items}:
                return list(map(self._whole, items))
            case {"tuple": items}:
                return tuple(map(self._whole, items))
            case {"dict": pairs}:
                return {self._whole(key): self._whole(item) for key, item in pairs}
        raise LookupError("It wasn't kept.")


def _instance(cls: Any, arguments: tuple[Any, ...], options: list[Any] | None) -> Any:
    """`options` are those of a `ValidationError`, whose arguments are its `errors()`."""
    if options is not None and hasattr(cls, "from_exception_data"):
        return validation_error(cls, options, list(arguments))
    # The base that gives it its layout, which is not always the first in its order of methods.
    native = cls
    while not isinstance(vars(native).get("__new__"), BuiltinFunctionType):
        native = native.__base__
    error = native.__new__(cls, *arguments)
    _ARGS.__set__(error, arguments)
    return error


def rebuild_format1(fields: dict[str, Any], known: tuple[type, ...]) -> Exception:
    """For a record in format 1, which has no bases, members or cause."""
    found = classes_named(fields["module"], fields["type"], (known, (Exception,)))
    # Only a refusal has a code, and this format names no bases for a subclass that has gone.
    if "code" in fields and (found[-1] is Refusal if found else is_ours(fields["module"])):
        return Refusal(fields["code"], fields["text"])
    if not found:
        return ToolError(fields["message"])
    cls: type[Exception] = found[-1]
    with suppress(Exception):
        arguments: Any = decode(fields["args"]) if fields["args"] else (fields["text"],)
        # Only a built-in constructor is known to take `args` back.
        native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        error = cls.__new__(cls, *arguments)
        native.__init__(error, *arguments)  # type: ignore[misc]
        for name, tree in fields["state"].items():
            vars(error)[name] = decode(tree)[0]
        str(error)
        return error
    return ToolError(fields["message"])
