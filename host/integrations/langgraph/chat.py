"""A copy of a LangChain chat model whose every request is a recorded model call.

The copy is of a subclass of the model's own class, so that `bind_tools`, `with_structured_output`
and whatever else its provider adds work as they did.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from affidavit.actors.executors.calls.authority import refused
from affidavit.integrations.frameworks.models import (
    Chunk,
    ModelCalls,
    ModelRequest,
    dicts_in,
    without_credentials,
)
from affidavit.integrations.langgraph import values
from affidavit.integrations.langgraph.oversight import MARK, check_graph_is_governed

M = TypeVar("M", bound=BaseChatModel)

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_SELF_CONTAINED_BLOCKS = ("text", "tool_use", "tool_call", "function_call", "thinking", "reasoning")

_sending: ContextVar[BaseChatModel | None] = ContextVar("affidavit_sending", default=None)
"""Set inside a call, where one of the model's methods may use another."""


def governed_model(model: M, calls: ModelCalls) -> M:
    if (model.metadata or {}).get(MARK):
        return model
    # An answer from a cache would be missing from the record, or skip a call that is in it.
    copy = model.model_copy(
        update={"cache": False, "metadata": {**(model.metadata or {}), MARK: True}}
    )
    object.__setattr__(copy, "__class__", _subclass(type(model), calls))
    return copy


def _subclass(base: Any, calls: ModelCalls) -> type:
    def _generate(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        if _sending.get() is self:
            return _as(base._generate, self, messages, stop, kwargs)  # type: ignore[no-any-return]
        request = _recorded(self, messages, stop, kwargs)
        return _result(
            calls.blocking(
                request, lambda: _answer(request, _as(base._generate, self, messages, stop, kwargs))
            )
        )

    async def _agenerate(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        async def send() -> list[Chunk]:
            return _answer(request, await _as(base._agenerate, self, messages, stop, kwargs))

        if _sending.get() is self:
            return await _as(base._agenerate, self, messages, stop, kwargs)  # type: ignore[no-any-return]
        request = _recorded(self, messages, stop, kwargs)
        return _result(await calls.awaited(request, send))

    def _stream(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        def send() -> list[Chunk]:
            parts = list(_as(base._stream, self, messages, stop, kwargs))
            return [*map(_dumped, parts), _stream_usage(request, parts)]

        if _sending.get() is self:
            yield from _as(base._stream, self, messages, stop, kwargs)
            return
        request = _recorded(self, messages, stop, {**kwargs, "stream": True})
        yield from (_piece(chunk) for chunk in calls.blocking(request, send) if "message" in chunk)

    async def _astream(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        async def send() -> AsyncGenerator[Chunk, None]:
            parts = []
            async for part in _as(base._astream, self, messages, stop, kwargs):
                parts.append(part)
                yield _dumped(part)
            yield _stream_usage(request, parts)

        if _sending.get() is self:
            async for part in _as(base._astream, self, messages, stop, kwargs):
                yield part
            return
        request = _recorded(self, messages, stop, {**kwargs, "stream": True})
        async with aclosing(calls.streamed(request, send)) as chunks:
            async for chunk in chunks:
                if "message" in chunk:
                    yield _piece(chunk)

    methods: dict[str, Any] = {"_generate": _generate, "_agenerate": _agenerate}
    # LangChain decides whether a model can stream by which methods its class overrides.
    if base._stream is not BaseChatModel._stream:
        methods.update(_stream=_stream, _astream=_astream)
    elif base._astream is not BaseChatModel._astream:
        methods.update(_astream=_astream)
    subclass = type(base.__name__, (base,), {"__module__": base.__module__, **methods})
    for native in ("_stream_chat_model_events", "_astream_chat_model_events"):
        # These would reach the provider by another way. Without them LangChain uses `_stream`.
        type.__setattr__(subclass, native, None)
    return subclass


def _as(method: Callable[..., Any], model: Any, messages: Any, stop: Any, kwargs: Any) -> Any:
    """Call the provider's own method. The variable ends with the call's task or thread."""
    _sending.set(model)
    return method(model, messages, stop=stop, **kwargs)


def _recorded(
    model: BaseChatModel, messages: list[BaseMessage], stop: Any, kwargs: dict[str, Any]
) -> ModelRequest:
    check_graph_is_governed(f"Chat model {type(model).__name__!r}")
    described = model._get_ls_params(stop=stop, **kwargs)
    given = {"stop": stop, "temperature": described.get("ls_temperature"), **kwargs}
    limit = next(filter(None, map(given.get, _OUTPUT_LIMITS)), described.get("ls_max_tokens"))
    settings = without_credentials({**given, "max_tokens": limit})
    options = to_jsonable_python(
        {key: value for key, value in settings.items() if value is not None}, fallback=_described
    )
    native = [tool for tool in options.get("tools", ()) if _is_native(tool)]
    servers = options.get("mcp_servers") or getattr(model, "mcp_servers", None)
    if servers or any(tool.get("type") == "mcp" for tool in native):
        raise refused(
            "a model",
            "call.ungoverned",
            "The provider would call an MCP server's tools itself, out of the runtime's sight, so "
            "the request was not sent. Connect to the server, and put its tools in a ToolNode.",
        )
    steady = values.steady_messages(messages)
    blocks = (
        block for message in steady for block in message["content"] if isinstance(block, dict)
    )
    linked = any(block.get("type") not in _SELF_CONTAINED_BLOCKS for block in blocks)
    return ModelRequest(
        model=described.get("ls_model_name") or model._llm_type,
        provider=described.get("ls_provider"),
        messages=steady,
        options=options,
        output_tokens=limit,
        choices=given.get("n") or getattr(model, "n", None) or 1,
        self_contained=not (linked or native),
    )


def _is_native(tool: Any) -> bool:
    """Whether the provider runs it. Providers' formats differ, but a function has parameters."""
    return isinstance(tool, dict) and not any(
        key in part for part in dicts_in(tool) for key in ("parameters", "input_schema")
    )


def _described(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return getattr(value, "__qualname__", type(value).__qualname__)


def _dumped(generation: ChatGeneration) -> Chunk:
    message = values.dump_message(generation.message)
    return {"message": message, "info": values.plain(generation.generation_info)}


def _piece(chunk: Chunk) -> ChatGenerationChunk:
    message = values.load_message(chunk["message"])
    return ChatGenerationChunk(message=message, generation_info=chunk["info"])


def _answer(request: ModelRequest, result: ChatResult) -> list[Chunk]:
    # With several choices, each carries the usage of the whole request.
    used = getattr(result.generations[0].message, "usage_metadata", None)
    last = {"output": values.plain(result.llm_output), "usage": _usage(request, used)}
    return [*map(_dumped, result.generations), last]


def _result(chunks: list[Chunk]) -> ChatResult:
    generations = [
        ChatGeneration(message=values.load_message(chunk["message"]), generation_info=chunk["info"])
        for chunk in chunks[:-1]
    ]
    return ChatResult(generations=generations, llm_output=chunks[-1]["output"])


def _stream_usage(request: ModelRequest, parts: list[ChatGenerationChunk]) -> Chunk:
    used = None
    for part in parts:
        if more := getattr(part.message, "usage_metadata", None):
            used = add_usage(used, more)
    return {"usage": _usage(request, used)}


def _usage(request: ModelRequest, used: Any) -> Chunk | None:
    if not used:
        return None
    details = used.get("input_token_details") or {}
    return request.usage_of(
        used["input_tokens"],
        used["output_tokens"],
        cache_read_tokens=details.get("cache_read", 0),
        cache_write_tokens=details.get("cache_creation", 0),
    )
