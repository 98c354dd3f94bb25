"""Recording an exception, making a copy from the record, and what an error says about its call.

Stored data never causes an import.
"""

import traceback
from collections.abc import Iterator
from types import TracebackType

from affidavit.actors.usercode.errors.reader import ErrorReader, rebuild_format1
from affidavit.actors.usercode.errors.writer import ErrorWriter, message_of
from affidavit.contracts.calls import Denied, ToolError, WorkerLost
from affidavit.contracts.class_names import stored_module
from affidavit.contracts.payloads import storable
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.secrets.details import Detail
from affidavit.contracts.values.jsontext import dumps, loads

_TOOL_TRACEBACK = "__affidavit_traceback__"
_RECORD = "__affidavit_record__"
_HARMLESS = "__affidavit_harmless__"
_SHOWN = ("message", "module", "type", "code", "traceback")

_PLUMBING = ("affidavit.", "anyio.", "trio.", "asyncio.", "concurrent.futures.", "outcome.")
_LONGEST_CHAIN = 50


def unwrap_group(error: BaseException) -> BaseException:
    """The one exception inside task groups' wrappers, if there is just one.

    A group of a class of its own is no wrapper: code catches it by that class.
    """
    while (
        isinstance(error, BaseExceptionGroup)
        and type(error) in (ExceptionGroup, BaseExceptionGroup)
        and len(error.exceptions) == 1
    ):
        error = error.exceptions[0]
    return error


def is_copy(error: BaseException) -> bool:
    """Whether it is another call's error, which says nothing of the tool that it passes through."""
    return _TOOL_TRACEBACK in vars(error)


def error_from_worker(data: bytes, *, denial: bool, harmless: bool) -> Exception:
    """A copy that keeps the worker's record of it, and whether it says that nothing happened."""
    error = rebuild_error(data)
    error = Denied(str(error)) if denial and not is_denial(error) else error
    vars(error).update({_RECORD: data, _HARMLESS: harmless})
    return error


def as_plain_copy(error: BaseException) -> BaseException:
    """Drop what `error_from_worker` added, before users' code gets the error."""
    for mark in (_RECORD, _HARMLESS):
        vars(error).pop(mark, None)
    return error


def says_nothing_happened(error: BaseException, raises: tuple[type[BaseException], ...]) -> bool:
    if _HARMLESS in vars(error):
        return bool(vars(error)[_HARMLESS])
    if isinstance(error, TimeoutError):
        # It is an `OSError`, but listing that must not vouch for a request still under way.
        raises = tuple(cls for cls in raises if cls is not OSError)
    return not is_copy(error) and isinstance(error, (ToolError, *raises))


def was_lost(error: BaseException) -> bool:
    """Whether this work's own worker was lost. A copy is from a tool that has had all its tries."""
    return isinstance(error, WorkerLost) and not is_copy(error)


def is_denial(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Denied) is not None
    return isinstance(error, Denied)


def record_error(error: BaseException, tool: Tool | None = None) -> Detail:
    """A tool's error, with all that is needed to make a copy.

    A record that names a class of the tool's own module says which module that is, so that the
    class is still found after the file has been renamed.
    """
    data, module = _record(error), tool and _module_of(tool)
    if module and dumps(module) in data:
        data = dumps({**loads(data), "tool_module": module})
    return Detail(data)


def _module_of(tool: Tool) -> str:
    return stored_module(str(getattr(tool.function.call, "__module__", "")))


def describe_error(error: BaseException) -> Detail:
    """A step's or a check's error, which is only ever shown, with just its text and class."""
    fields = loads(_record(error))
    return Detail(dumps({key: fields[key] for key in _SHOWN if key in fields}))


def _record(error: BaseException) -> bytes:
    if isinstance(data := vars(error).get(_RECORD), bytes):
        return data
    try:
        return ErrorWriter().record(error, _traceback(error))
    except Exception:
        # An exception's attributes can run any code, and its chain can be of any length.
        return dumps({"message": message_of(error), "module": "", "type": ""})


def rebuild_error(data: bytes, tool: Tool | None = None) -> Exception:
    """A copy of a recorded exception, or a `ToolError` if nothing of its class is loaded."""
    fields, known = loads(bytes(data)), tool.raises if tool else ()
    if "lineage" in fields:
        was = fields.get("tool_module")
        reader = ErrorReader(known, {was: _module_of(tool)} if was and tool else {})
        error, copies = reader.error(fields), reader.copies
    else:
        copies = [error := rebuild_format1(fields, known)]
    # A group's member, or a cause, may be raised on its own, and is as much a copy then.
    for copy in copies:
        vars(copy)[_TOOL_TRACEBACK] = fields.get("traceback")
    return error


def _traceback(error: BaseException) -> str:
    text = users_traceback(error)
    if inner := vars(error).get(_TOOL_TRACEBACK):
        text = f"{inner}\nThe tool's error reached its caller:\n\n{text}"
    return storable(text)


def users_traceback(error: BaseException) -> str:
    """The traceback without the runtime's or the event loop's frames."""
    formatted = traceback.TracebackException.from_exception(error)
    _strip(formatted, error, set())
    return "".join(formatted.format())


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
