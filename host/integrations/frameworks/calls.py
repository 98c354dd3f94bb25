"""Running a framework's own tool as a recorded call.

The call goes to a wrapper tool from `ToolTable`, which is given the framework's code as a closure.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum
from functools import partial
from traceback import walk_tb
from typing import Any, NoReturn

from attrs import field, frozen
from pydantic_core import to_jsonable_python

from affidavit.actors.executors.step_api import Step, call_async, refused, says_nothing_happened
from affidavit.contracts.calls import ToolError
from affidavit.contracts.class_names import stored_as
from affidavit.contracts.secrets.rules import MASK
from affidavit.contracts.values.generated_fields import steady
from affidavit.contracts.vocabulary import Effect
from affidavit.integrations.frameworks.edits import ArgumentEditor
from affidavit.integrations.own_tools import tool_of

_POLL_SECONDS = 0.1
_ADAPTERS = ("agents", "fastmcp", "langchain", "langgraph", "mcp", "pydantic_ai")
"""These packages, and any whose name is one of these and a suffix, are not a tool's own code."""


@stored_as("affidavit.integrations.frameworks", "NoAnswer")
class NoAnswer(Exception):
    """A write told the model to try again, without showing that it had not happened itself."""


@frozen
class WrappedCall:
    """One call of a wrapper tool. Each method takes the code to run as `send`.

    `send` may return any value that can be stored, and the caller gets a copy from the record.
    """

    wrapper: Callable[..., Any]
    """A plain `def` tool that returns what its closure does. The runtime awaits a coroutine."""
    arguments: dict[str, Any]
    """As JSON data, for the record, rules and guards. The closure has the real ones."""
    editor: ArgumentEditor = field(factory=ArgumentEditor)
    """The closure must put its `values` in place of those."""

    @property
    def writes(self) -> bool:
        return tool_of(self.wrapper).spec.effect is Effect.WRITE

    def blocking(self, send: Callable[[], Any]) -> Any:
        with self._editing():
            return self.wrapper(partial(self._send, send), **self.arguments)

    async def in_thread(self, send: Callable[[], Any]) -> Any:
        """`send` gets one of the runtime's threads, so the runtime knows for how long it runs."""
        with self._editing():
            return await call_async(
                tool_of(self.wrapper), (partial(self._send, send),), self.arguments
            )

    async def awaited(self, send: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """`send` runs on the caller's loop, which in a `def` step is not the runtime's."""
        if Step.required("A governed tool").on_loop:
            return await self.in_thread(send)
        return await self.in_thread(partial(run_on, asyncio.get_running_loop(), send))

    def check_nothing_happened(self, error: Exception, *kinds: type[Exception]) -> None:
        """Raise `NoAnswer` unless `error` shows that a write didn't happen.

        `kinds` are the framework's errors that are told to the model. One shows it only if the
        tool's own code raised it, with no other error behind it that `raises=` doesn't declare.
        """
        raises = tool_of(self.wrapper).raises
        cause: BaseException = error
        seen = {id(error)}
        while self.writes and not says_nothing_happened(cause, raises):
            # `raise ... from None` hides the context from tracebacks, but keeps it.
            behind = cause.__cause__ or cause.__context__
            if not isinstance(cause, kinds) or id(behind) in seen:
                raise NoAnswer(f"{error} ({type(cause).__name__})") from error
            if behind is None:
                if _is_an_adapters(cause):
                    raise NoAnswer(str(error)) from error
                return
            seen.add(id(cause := behind))

    def _editing(self) -> AbstractContextManager[None]:
        step = Step.here()
        return step.edited_by(self.editor) if step else nullcontext()

    def _send(self, send: Callable[[], Any], recorded: dict[str, Any]) -> Any:
        if tool_of(self.wrapper).identity and any(
            recorded.get(name) != value
            for name, value in (self.arguments | self.editor.changes).items()
        ):
            raise ToolError(
                "It was approved or sent with other arguments, which its identity= leaves out. "
                "Only an af.tool can be given those again."
            )
        return send()


def as_json(arguments: Any) -> Any:
    """Validated arguments as JSON data. One that has no such form refuses the call."""
    match arguments:
        case str() if type(arguments) is str:
            return arguments  # It may hold a lone surrogate, which pydantic can't write.
        case dict() if all(type(key) is str for key in arguments):
            return {key: as_json(value) for key, value in arguments.items()}
        case list() | tuple():
            return [as_json(item) for item in arguments]
    return to_jsonable_python(arguments, bytes_mode="base64", fallback=_unrecordable)


def _unrecordable(value: object) -> NoReturn:
    raise refused(
        "a tool",
        "value.unsupported",
        f"An argument of type {type(value).__name__} can't be recorded, so the tool was not run. "
        "Name it in the tool's unrecorded=.",
    )


def as_saved(data: Any) -> Any:
    """The arguments to record for a write that saves `data` to the user's own memory.

    They are the same on each pass. They hold no mask, since a pasted key must not get the save
    refused.
    """
    return json.loads(MASK.sub("(masked)", json.dumps(steady(data))))


def with_plain_text(result: Any) -> Any:
    """Frameworks hand out text as subclasses of `str`, which the store would refuse."""
    if type(result) in (list, tuple):
        return type(result)(map(with_plain_text, result))
    if type(result) is dict:
        return {key: with_plain_text(value) for key, value in result.items()}
    is_text = isinstance(result, str) and not isinstance(result, Enum)
    return str.__str__(result) if is_text else result


async def uncancellable(work: Coroutine[Any, Any, Any]) -> Any:
    """Await work that runs in a thread, which goes on even if its caller is cancelled.

    The runtime must see a write as running for as long as it is.
    """
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


def run_on(loop: asyncio.AbstractEventLoop, send: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """From another thread, run `send` on `loop`, and block until it ends or the loop stops."""
    future = asyncio.run_coroutine_threadsafe(send(), loop)
    while not wait([future], _POLL_SECONDS).done:
        if not loop.is_running() and future.cancel():
            raise RuntimeError("The step's own event loop stopped during the call.")
    return future.result()


def _is_an_adapters(error: BaseException) -> bool:
    """Whether a framework or an MCP library raised it, and not the tool's own code."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    package = modules[-1].partition(".")[0] if modules else ""
    return any(package == name or package.startswith(f"{name}_") for name in _ADAPTERS)
