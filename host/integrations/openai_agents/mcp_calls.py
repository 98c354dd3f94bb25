"""The request that an MCP tool makes of its server, as a recorded call."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from agents.mcp import server as servers
from agents.mcp import util
from attrs import frozen
from mcp.types import CallToolResult

from affidavit.integrations.frameworks.relay import Entry, NoAnswer, as_json
from affidavit.integrations.openai_agents.requests import ToolRequest


@frozen
class _Invocation:
    entry_for: Callable[[dict[str, Any]], Entry]
    request: ToolRequest

    async def call(self, call_tool: Any, name: str, arguments: dict[str, Any], **meta: Any) -> Any:
        _invocation.set(None)  # This task is the request's own.
        server = getattr(call_tool, "__self__", None)
        if isinstance(server, servers._MCPServerWithClientSession):
            # Inside a write, this complaint to the model would leave its outcome unknown.
            server._validate_required_parameters(name, arguments)
        entry = self.entry_for(arguments)

        async def send() -> Any:
            token = _unsent.set([name] if entry.writes else None)
            try:
                result = await call_tool(name, arguments, **meta)
            finally:
                _unsent.reset(token)
            dumped = result.model_dump(mode="json", by_alias=True, exclude_unset=True)
            if entry.writes and dumped.get("isError"):
                raise NoAnswer(f"The server answered with an error: {dumped['content']!r:.300}")
            return dumped

        with self.request.calling(writes=entry.writes):
            answer = await entry.awaited(send)
        return _as_result(answer)


_invocation: ContextVar[_Invocation | None] = ContextVar("invocation", default=None)
_unsent: ContextVar[list[str] | None] = ContextVar("unsent", default=None)
"""Within a write, its name until it has been sent. The SDK's tasks share the list."""


@contextmanager
def recorded(entry_for: Callable[[dict[str, Any]], Entry], request: ToolRequest) -> Iterator[None]:
    token = _invocation.set(_Invocation(entry_for, request))
    try:
        yield
    finally:
        _invocation.reset(token)


def _as_result(answer: Any) -> CallToolResult:
    """A person, `reconcile` or `simulate` may give just what the model is to read."""
    if not (isinstance(answer, dict) and isinstance(answer.get("content"), list)):
        text = answer if isinstance(answer, str) else json.dumps(as_json(answer))
        answer = {"content": [{"type": "text", "text": text}]}
    return CallToolResult.model_validate(answer)


def install() -> None:
    start = vars(util)["_start_if_active"]
    attempt = servers._MCPServerWithClientSession._call_tool_with_session

    def start_recorded(call_tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if invocation := _invocation.get():
            call_tool = partial(invocation.call, call_tool)
        return start(call_tool, *args, **kwargs)

    @wraps(attempt)
    async def attempt_once(*args: Any, **kwargs: Any) -> Any:
        if (unsent := _unsent.get()) is not None:
            if not unsent:
                # The one error that ends each of the SDK's retry loops.
                raise servers._MCPToolDefinitionError("The write got no answer, and isn't resent.")
            unsent.clear()
        return await attempt(*args, **kwargs)

    vars(util)["_start_if_active"] = start_recorded
    servers._MCPServerWithClientSession._call_tool_with_session = attempt_once  # type: ignore[method-assign]
