"""`Toolset`: a server's tools, declared as `af.tool` would declare them."""

import inspect
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

from mcp.types import ListToolsResult, Tool

from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.vocabulary import Effect
from affidavit.declaring.tools import tool
from affidavit.integrations.mcp.calling import (
    Server,
    check_reusable,
    connection,
    contract_of,
    execute,
    list_tools,
    plain,
)
from affidavit.integrations.mcp.parameters import Parameters
from affidavit.integrations.own_tools import identified_by, tool_of

Governed: TypeAlias = Callable[..., Awaitable[Any]]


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
        _check_known(options or (), wanted)
        self._listing = {name: listed[name] for name in sorted(wanted)}
        self._tools = {
            name: _governed(
                one,
                server,
                _options(one, (options or {}).get(name, {}), prefix, trust_hints=trust_hints),
            )
            for name, one in self._listing.items()
        }
        self.__affidavit_tools__ = tuple(self._tools.values())

    def __getitem__(self, name: str) -> Governed:
        _check_known([name], self._tools)
        return self._tools[name]

    def __getattr__(self, name: str) -> Governed:
        tools: dict[str, Governed] = vars(self).get("_tools", {})
        if name not in tools:
            raise AttributeError(f"There is no MCP tool {name!r} here.{suggestion(name, tools)}")
        return tools[name]

    def __iter__(self) -> Iterator[Governed]:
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


def _governed(listed: Tool, server: Server, options: Mapping[str, Any]) -> Governed:
    parameters = Parameters(listed.input_schema)

    # This function's text is part of each plan's identity, so it does nothing but delegate.
    async def call(**given: Any) -> Any:
        return await execute(listed, server, parameters, given)

    call.__name__ = call.__qualname__ = options["name"]
    call.__doc__ = "\n\n".join(filter(None, (listed.description, parameters.documentation())))
    call.__signature__ = parameters.signature()  # type: ignore[attr-defined]
    governed: Governed = tool(**options)(call)
    return identified_by(governed, tool_of(governed).spec.source, contract_of(listed))
