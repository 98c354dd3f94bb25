"""Exceptions as payloads, and back. Stored data never causes an import."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any

from affidavit.actors.links import WorkerLost
from affidavit.contracts.calls import Denied, ToolError
from affidavit.contracts.reading.details import storable
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.jsontext import Json, dumps, loads

_PLUMBING = ("affidavit.", "anyio.", "trio.", "asyncio.", "concurrent.futures.", "outcome.")
_LONGEST_CHAIN = 50
_TOOL_TRACEBACK = "__affidavit_traceback__"
_RECORD = "__affidavit_record__"
_HARMLESS = "__affidavit_harmless__"


def sole(error: BaseException) -> BaseException:
    """The one exception inside task groups' wrappers, if there is just one."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def is_copy(error: BaseException) -> bool:
    """Whether it came from another call. Passing through a tool, it says nothing of that tool."""
    return _TOOL_TRACEBACK in vars(error)


def carried(data: bytes, *, denial: bool, harmless: bool) -> Exception:
    """An error from a worker. It is recorded just as it was there, and judged as it was there."""
    error = rebuild_error(data)
    error = Denied(str(error)) if denial and not isinstance(error, Denied) else error
    vars(error).update({_RECORD: data, _HARMLESS: harmless})
    return error


def delivered(error: BaseException) -> BaseException:
    """A carried error that users' code is about to get. From there on it is any other copy."""
    for mark in (_RECORD, _HARMLESS):
        vars(error).pop(mark, None)
    return error


def says_nothing_happened(error: BaseException, raises: tuple[type[BaseException], ...]) -> bool:
    if _HARMLESS in vars(error):
        return bool(vars(error)[_HARMLESS])
    return not is_copy(error) and isinstance(error, (ToolError, *raises))


def was_lost(error: BaseException) -> bool:
    """Whether this work's own worker was. A copy is of a tool that has had all its tries."""
    return isinstance(error, WorkerLost) and not is_copy(error)


def is_denial(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Denied) is not None
    return isinstance(error, Denied)


def record_error(error: BaseException) -> bytes:
    if isinstance(data := vars(error).get(_RECORD), bytes):
        return data
    try:
        return dumps(_fields(error))
    except Exception:
        # An exception's attributes can run any code, and its chain can be of any length.
        name = type(error).__name__
        return dumps({"message": f"{name}: {safe_text(error)}", "module": "", "type": ""})


def _fields(error: BaseException) -> dict[str, Any]:
    cls, text = type(error), safe_text(error)
    state = {name: value for name, value in vars(error).items() if not name.startswith("__aff")}
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:
        arguments = (*arguments, error.filename, None, error.filename2)
    fields = {
        "message": f"{cls.__name__}: {text}" if text else cls.__name__,
        "traceback": _users_traceback(error),
        "module": cls.__module__,
        "type": cls.__qualname__,
        "text": text,
        "args": _encoded(arguments),
        "state": {name: tree for name, value in state.items() if (tree := _encoded([value]))},
    }
    if isinstance(error, Refusal):
        fields.update(message=text, code=error.code)
    return fields


def rebuild_error(data: bytes, known: tuple[type[BaseException], ...] = ()) -> Exception:
    """A copy of a recorded exception, or a `ToolError` if its class can't give one."""
    fields = loads(data)
    cls = _loaded_class(fields["module"], fields["type"], known)
    error = _instance(cls, fields) if cls else None
    if error is None:
        error = ToolError(fields["message"])
    vars(error)[_TOOL_TRACEBACK] = fields.get("traceback")
    return error


def _instance(cls: type[Exception], fields: dict[str, Any]) -> Exception | None:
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
    return None


def _loaded_class(
    module: str, name: str, known: tuple[type[BaseException], ...]
) -> type[Exception] | None:
    """A script's module is `__main__` on one run and its file's name on the next."""
    for roots in (known, (Exception,)):
        named = [
            cls
            for root in roots
            for cls in family(root)
            if cls.__qualname__ == name and issubclass(cls, Exception)
        ]
        exact = [cls for cls in named if cls.__module__ == module]
        renamed = [cls for cls in named if "__main__" in (module, cls.__module__)]
        if matches := exact or renamed:
            return matches[-1]
    return None


def family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from family(subclass)


def _encoded(value: object) -> Json | None:
    try:
        return encode(value)
    except Exception:
        return None


def safe_text(error: object) -> str:
    try:
        return storable(str(error))
    except Exception:
        return "<its str() failed>"


def _users_traceback(error: BaseException) -> str:
    """The traceback without the runtime's or the event loop's frames."""
    formatted = traceback.TracebackException.from_exception(error)
    _strip(formatted, error, set())
    text = "".join(formatted.format())
    if inner := vars(error).get(_TOOL_TRACEBACK):
        text = f"{inner}\nThe tool's error reached its caller:\n\n{text}"
    return storable(text)


def _strip(formatted: traceback.TracebackException, error: BaseException, seen: set[int]) -> None:
    if id(error) in seen:
        return
    seen.add(id(error))
    keep = _is_users(error.__traceback__)
    frames = [frame for frame, users in zip(formatted.stack, keep, strict=False) if users]
    formatted.stack = traceback.StackSummary.from_list(frames)
    linked = [(formatted.__cause__, error.__cause__), (formatted.__context__, error.__context__)]
    if isinstance(error, BaseExceptionGroup):
        linked += zip(formatted.exceptions or (), error.exceptions, strict=False)
    for inner_formatted, inner in linked:
        if len(seen) >= _LONGEST_CHAIN:
            formatted.__cause__ = formatted.__context__ = None
        elif inner_formatted is not None and inner is not None:
            _strip(inner_formatted, inner, seen)


def _is_users(entry: TracebackType | None) -> Iterator[bool]:
    while entry is not None:
        yield not str(entry.tb_frame.f_globals.get("__name__")).startswith(_PLUMBING)
        entry = entry.tb_next
