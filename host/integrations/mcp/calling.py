"""Talking to an MCP server: listing its tools, and calling one."""

import json
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeAlias

from mcp import Client
from mcp.types import CallToolResult, TextContent, Tool

from affidavit.actors.executors.access import current, sole
from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest
from affidavit.integrations.mcp.parameters import Parameters

Server: TypeAlias = Any
"""An open `mcp.Client`, or what one is made from: `StdioServerParameters`, a URL or a server."""

IDEMPOTENCY_KEY = "affidavit/idempotencyKey"
"""Where in a request's `_meta` the server finds the call's key."""
_MOST_PAGES = 1000


class ServerError(Exception):
    """The server marked its result `isError`. A write may have taken effect before it failed."""

    def __init__(self, message: str, structured_content: Any = None) -> None:
        super().__init__(message)
        self.structured_content = structured_content


def contract_of(listed: Tool) -> str:
    return digest(encode([listed.name, listed.input_schema, listed.output_schema]))


def check_reusable(server: Server) -> None:
    if isinstance(server, AbstractAsyncContextManager) and not isinstance(server, Client):
        raise Refusal(
            "option.invalid",
            "An MCP transport can be opened only once, and each call would need it again. Open a "
            "Client on it, and give that.",
        )


def connection(server: Server) -> AbstractAsyncContextManager[Client]:
    return nullcontext(server) if isinstance(server, Client) else Client(server)


async def list_tools(client: Client) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if (cursor := page.next_cursor) is None:
            return tools
    raise Refusal("tool.invalid", f"The server's list of tools has over {_MOST_PAGES} pages.")


async def execute(
    listed: Tool, server: Server, parameters: Parameters, given: Mapping[str, Any]
) -> Any:
    """Only what fails before the request is sent is a `ToolError`, which says nothing happened."""
    arguments = parameters.arguments(given)
    sent, result = False, None
    try:
        if problem := parameters.problem(arguments):
            raise ValueError(f"its arguments don't fit its schema, at {problem}")
        if server is None:
            raise ValueError("its tools were loaded without a server")
        meta: Any = {IDEMPOTENCY_KEY: current().idempotency_key}
        async with connection(server) as client:
            await _check_unchanged(listed, client)
            sent = True
            result = await client.call_tool(listed.name, arguments, meta=meta)
    except Exception as error:
        if not sent:
            why = str(sole(error)) or type(sole(error)).__name__
            raise ToolError(f"MCP tool {listed.name!r} was not called: {why}") from error
        if result is None:
            raise
        # The answer came, and only closing the connection failed.
    return _value(listed, result)


async def _check_unchanged(listed: Tool, client: Client) -> None:
    """A plan, or a person's approval, may be older than the server that is answering now."""
    now = next((one for one in await list_tools(client) if one.name == listed.name), None)
    if now is None or contract_of(now) != contract_of(listed):
        change = "no longer has it" if now is None else "has changed its schema"
        raise ValueError(f"the server {change}. Discover its tools again.")


def _value(listed: Tool, result: CallToolResult) -> Any:
    blocks = [b.text if isinstance(b, TextContent) else plain(b) for b in result.content]
    if result.is_error:
        content = result.structured_content
        said = "\n".join(map(str, blocks)) or (content and json.dumps(content))
        raise ServerError(said or f"{listed.name} failed, and gave no reason", content)
    match result.structured_content:
        case None:
            return blocks[0] if len(blocks) == 1 else blocks or None
        case {"result": value, **rest} if not rest and _wraps_its_result(listed):
            return value
    return result.structured_content


def _wraps_its_result(listed: Tool) -> bool:
    """As servers do to return what isn't an object."""
    return list((listed.output_schema or {}).get("properties", ())) == ["result"]


def plain(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
