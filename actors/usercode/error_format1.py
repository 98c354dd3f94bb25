"""Errors as format 1 stored them. Payloads are hashed, so no migration can rewrite these."""

from contextlib import suppress
from typing import Any

from affidavit.actors.usercode.error_classes import namesakes
from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode


def rebuild_format1(fields: dict[str, Any], known: tuple[type, ...]) -> Exception:
    found = namesakes(fields["module"], fields["type"], (known, (Exception,)))
    if not found:
        return ToolError(fields["message"])
    cls: type[Exception] = found[-1]
    if cls is Refusal:
        return Refusal(fields["code"], fields["text"])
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
