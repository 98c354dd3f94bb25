"""`Toolset`: a server's tools, declared as `af.tool` would declare them."""

import inspect
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

from mcp import Client
from mcp.types import CallToolResult, ListToolsResult, TextContent, Tool

from affidavit.actors.executors.step_api import current, unwrap_group
from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import digest
from affidavit.contracts.vocabulary import Effect
from affidavit.flows.tools import tool
from affidavit.integrations.mcp.parameters import Parameters, unreadable_part
from affidavit.integrations.own_tools import identified_by, tool_of

Server: TypeAlias = Any
"""An open `mcp.Client`, or what one is made from: `StdioServerParameters`, a URL or a server."""
ServerTool: TypeAlias = Callable[..., Awaitable[Any]]
IDEMPOTENCY_KEY = "affidavit/idempotencyKey"
"""Where in a request's `_meta` the server finds the call's key."""
_MOST_PAGES = 1000


class ServerError(Exception):
    """The server marked its result `isError`. A write may have taken effect before it failed."""

    def __init__(self, message: str, structured_content: Any = None) -> None:
        super().__init__(message)
        self.structured_content = structured_content


class Choices(TypedDict, total=False):
    only: Iterable[str]
    options: Mapping[str, Mapping[str, Any]]
    trust_hints: bool
    prefix: str


class Toolset:
    """Give it to a step as `tools=`, and call `toolset.name(...)` or `toolset["name"](...)`.

    Every tool is a write, unless its `options` (those of `af.tool`, by the server's name for the
    tool) say otherwise, or `trust_hints` lets the server say. `only` picks among the tools, and
    `prefix` starts their names. With no `server` they can be replayed and simulated, not executed.
    An `undo` may be the server's name for another of its tools, which `only` need not list.
    """

    def __init__(
        self,
        listing: Iterable[Tool],
        server: Server = None,
        *,
        only: Iterable[str] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        trust_hints: bool = False,
        prefix: str = "",
    ) -> None:
        check_reusable(server)
        listed = {one.name: one for one in listing}
        wanted = list(listed) if only is None else [only] if isinstance(only, str) else list(only)
        _check_known(wanted, listed)
        given = options or {}
        undos = {name: undo for name in given if isinstance(undo := _undo(given[name]), str)}
        _check_known(undos.values(), listed)
        _check_known(given, needed := {*wanted, *undos.values()})
        self._listing = {name: listed[name] for name in sorted(needed)}
        made: dict[str, ServerTool] = {}
        for name in sorted(needed, key=undos.__contains__):
            own = _options(listed[name], given.get(name, {}), prefix, trust_hints=trust_hints)
            if name in undos:
                if undos[name] in undos:
                    message = f"MCP tool {undos[name]!r} is an undo, so it can't have one."
                    raise Refusal("tool.invalid", message)
                own["undo"] = made[undos[name]]
            made[name] = _governed(listed[name], server, own)
        self._tools = {name: made[name] for name in sorted(wanted)}
        self.__affidavit_tools__ = tuple(self._tools.values())

    def __getitem__(self, name: str) -> ServerTool:
        _check_known([name], self._tools)
        return self._tools[name]

    def __getattr__(self, name: str) -> ServerTool:
        tools: dict[str, ServerTool] = vars(self).get("_tools", {})
        if name not in tools:
            raise AttributeError(f"There is no MCP tool {name!r} here.{suggestion(name, tools)}")
        return tools[name]

    def __iter__(self) -> Iterator[ServerTool]:
        return iter(self.__affidavit_tools__)

    def __len__(self) -> int:
        return len(self._tools)


async def discover(server: Server, **choices: Unpack[Choices]) -> Toolset:
    """Ask a server for its tools. Unless it is an open `Client`, each call connects anew."""
    check_reusable(server)
    async with connection(server) as client:
        listing = await list_tools(client)
    return Toolset(listing, server, **choices)


def save(toolset: Toolset, path: str | os.PathLike[str]) -> None:
    """Write the tools' descriptions as JSON, so that `load` needs no server."""
    listing = [plain(one) for one in toolset._listing.values()]
    text = json.dumps({"tools": listing}, indent=2, ensure_ascii=False)
    Path(path).write_text(text + "\n", encoding="utf-8")


def load(
    path: str | os.PathLike[str], server: Server = None, **choices: Unpack[Choices]
) -> Toolset:
    """The tools that `save` wrote. The server isn't reached until one of them is executed."""
    try:
        listing = ListToolsResult.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Refusal(
            "tool.invalid", f"{path} holds no list of MCP tools ({error}). Write it with `save`."
        ) from None
    return Toolset(listing.tools, server, **choices)


def _check_known(names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise Refusal(
                "tool.unknown",
                f"There is no MCP tool {name!r:.80} among {sorted(known)!r:.400}."
                + suggestion(str(name), known),
            )


def _undo(options: object) -> object:
    return options.get("undo") if isinstance(options, Mapping) else None


def _options(
    listed: Tool, given: Mapping[str, Any], prefix: str, *, trust_hints: bool
) -> dict[str, Any]:
    known = [p.name for p in inspect.signature(tool).parameters.values() if p.name != "bare"]
    if not isinstance(given, Mapping) or set(given) - set(known):
        raise Refusal(
            "tool.invalid",
            f"MCP tool {listed.name!r} can't have the options {given!r:.200}. Give a dict of "
            f"af.tool's: {', '.join(known)}.",
        )
    hints = listed.annotations if trust_hints else None
    effect = given.get("effect", Effect.READ if hints and hints.read_only_hint else Effect.WRITE)
    return {
        "effect": effect,
        "name": prefix + listed.name.replace("/", "_"),
        "idempotent": bool(effect == Effect.WRITE and hints and hints.idempotent_hint),
        **given,
    }


def _governed(listed: Tool, server: Server, options: Mapping[str, Any]) -> ServerTool:
    if part := unreadable_part(listed.input_schema):
        raise Refusal(
            "tool.invalid",
            f"The input schema of MCP tool {listed.name!r:.80} has a {part!r} that is not valid. "
            "Mend it in the server, or leave the tool out with only=.",
        )
    parameters = Parameters(listed.input_schema)

    # This function's text is part of each plan's identity, so it does nothing but delegate.
    async def call(**given: Any) -> Any:
        return await execute(listed, server, parameters, given)

    call.__name__ = call.__qualname__ = options["name"]
    call.__doc__ = "\n\n".join(filter(None, (listed.description, parameters.documentation())))
    call.__signature__ = parameters.signature()  # type: ignore[attr-defined]
    governed: ServerTool = tool(**options)(call)
    return identified_by(governed, tool_of(governed).spec.source, contract_of(listed))


def contract_of(listed: Tool) -> str:
    """A digest of a tool's name and schemas, which is part of each plan that grants it."""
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
            why = str(unwrap_group(error)) or type(unwrap_group(error)).__name__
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
