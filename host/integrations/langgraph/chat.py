"""A copy of a LangChain chat model whose every request is a recorded model call.

The copy is of a subclass of the model's own class, so that `bind_tools`, `with_structured_output`
and whatever else its provider adds work as they did.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.ai import add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from affidavit.actors.executors.step_api import Step
from affidavit.integrations.clients import sdks
from affidavit.integrations.frameworks.models import (
    Chunk,
    ModelRequest,
    usage_of,
    without_credentials,
)
from affidavit.integrations.langgraph import values
from affidavit.integrations.langgraph.callbacks import MARK, check_graph_is_governed
from affidavit.integrations.meter.api import dicts_in
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.meter.other_api import OUTPUT_LIMITS

M = TypeVar("M", bound=BaseChatModel)

_CLIENTS = {"root_client": "client", "root_async_client": "async_client"}
"""Where `ChatOpenAI` has its SDK's clients, and their `chat.completions`."""
_LAZY_CLIENTS = ("_client", "_async_client")
"""Where `ChatAnthropic` has them."""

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


def _metered(model: Any, base: type, calls: ModelCalls) -> Any:
    """A copy of class `base` whose SDK clients send through the meter, or `None` if it has none."""
    check_graph_is_governed(f"Chat model {base.__name__!r}")
    names = [name for name in (*_CLIENTS, *_LAZY_CLIENTS) if getattr(model, name, None)]
    if Step.required("A governed model").has_format_1_calls or not (
        names and all(sdks.can_be_metered(getattr(model, name)) for name in names)
    ):
        return None
    clients = {name: sdks.under_a_framework(getattr(model, name), calls) for name in names}
    for resource in _CLIENTS.values() if names[0] in _CLIENTS else ():
        # It may be the user's own, and belong to another client.
        if (own := getattr(model, resource, None)) is not None:
            if not sdks.can_be_metered(getattr(own, "_client", None)):
                return None
            clients[resource] = sdks.under_a_framework(own._client, calls).chat.completions
    copy = model.model_copy()
    object.__setattr__(copy, "__class__", base)
    vars(copy).update(clients)
    return copy


def _subclass(base: Any, calls: ModelCalls) -> type:
    def direct(model: Any) -> Any:
        """What to call the provider's own method on, unless the whole request is the call."""
        return model if _sending.get() is model else _metered(model, base, calls)

    def _generate(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        if (model := direct(self)) is not None:
            return base._generate(model, messages, stop=stop, run_manager=run_manager, **kwargs)

        def send() -> list[Chunk]:
            return _answer(_call_provider(base._generate, self, messages, stop, kwargs))

        return _result(_recorded(self, messages, stop, kwargs).blocking(calls, send))

    async def _agenerate(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        if (model := direct(self)) is not None:
            return await base._agenerate(
                model, messages, stop=stop, run_manager=run_manager, **kwargs
            )

        async def send() -> list[Chunk]:
            return _answer(await _call_provider(base._agenerate, self, messages, stop, kwargs))

        return _result(await _recorded(self, messages, stop, kwargs).awaited(calls, send))

    def _stream(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        if (model := direct(self)) is not None:
            yield from base._stream(model, messages, stop=stop, **kwargs)
            return

        def send() -> list[Chunk]:
            parts = list(_call_provider(base._stream, self, messages, stop, kwargs))
            return [*map(_dumped, parts), _stream_usage(parts)]

        request = _recorded(self, messages, stop, {**kwargs, "stream": True})
        yield from (_piece(chunk) for chunk in request.blocking(calls, send) if "message" in chunk)

    async def _astream(
        self: Any, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        if (model := direct(self)) is not None:
            async with aclosing(base._astream(model, messages, stop=stop, **kwargs)) as parts:
                async for part in parts:
                    yield part
            return

        async def send() -> AsyncGenerator[Chunk, None]:
            parts = []
            async for part in _call_provider(base._astream, self, messages, stop, kwargs):
                parts.append(part)
                yield _dumped(part)
            yield _stream_usage(parts)

        request = _recorded(self, messages, stop, {**kwargs, "stream": True})
        async with aclosing(request.streamed(calls, send)) as chunks:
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


def _call_provider(
    method: Callable[..., Any], model: Any, messages: Any, stop: Any, kwargs: Any
) -> Any:
    """Call the provider's own method. The variable ends with the call's task or thread."""
    _sending.set(model)
    return method(model, messages, stop=stop, **kwargs)


def _recorded(
    model: BaseChatModel, messages: list[BaseMessage], stop: Any, kwargs: dict[str, Any]
) -> ModelRequest:
    described = model._get_ls_params(stop=stop, **kwargs)
    given = {"stop": stop, "temperature": described.get("ls_temperature"), **kwargs}
    limit = next(filter(None, map(given.get, OUTPUT_LIMITS)), described.get("ls_max_tokens"))
    settings = without_credentials({**given, "max_tokens": limit})
    options = to_jsonable_python(
        {key: value for key, value in settings.items() if value is not None}, fallback=_described
    )
    steady = values.steady_messages(messages)
    blocks = (block for message in steady for block in message["content"])
    on_the_model = {name: getattr(model, name, None) for name in ("n", "mcp_servers")}
    return ModelRequest(
        model=described.get("ls_model_name") or model._llm_type,
        provider=described.get("ls_provider"),
        messages=steady,
        options=options,
        settings={**on_the_model, **options},
        parts=[str(block.get("type")) for block in blocks if isinstance(block, dict)],
        tools=[_kind_of(tool) for tool in options.get("tools", ())],
    )


def _kind_of(tool: Any) -> str:
    """Providers' formats differ, but a function has parameters, and any other tool is theirs."""
    schemas = (key in part for part in dicts_in(tool) for key in ("parameters", "input_schema"))
    if not isinstance(tool, dict) or any(schemas):
        return "function"
    return str(tool.get("type") or next(iter(tool), ""))


def _described(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return getattr(value, "__qualname__", type(value).__qualname__)


def _dumped(generation: ChatGeneration) -> Chunk:
    return {"message": generation.message, "info": generation.generation_info}


def _piece(chunk: Chunk) -> ChatGenerationChunk:
    message = values.load_message(chunk["message"])
    return ChatGenerationChunk(message=message, generation_info=chunk["info"])


def _answer(result: ChatResult) -> list[Chunk]:
    # With several choices, each carries the usage of the whole request.
    used = getattr(result.generations[0].message, "usage_metadata", None)
    return [*map(_dumped, result.generations), {"output": result.llm_output, "usage": _usage(used)}]


def _result(chunks: Any) -> ChatResult:
    if isinstance(chunks, str | BaseMessage):  # A simulator's.
        message = AIMessage(chunks) if isinstance(chunks, str) else chunks
        return ChatResult(generations=[ChatGeneration(message=message)])
    generations = [
        ChatGeneration(message=values.load_message(chunk["message"]), generation_info=chunk["info"])
        for chunk in chunks[:-1]
    ]
    return ChatResult(generations=generations, llm_output=chunks[-1]["output"])


def _stream_usage(parts: list[ChatGenerationChunk]) -> Chunk:
    used = None
    for part in parts:
        if more := getattr(part.message, "usage_metadata", None):
            used = add_usage(used, more)
    return {"usage": _usage(used)}


def _usage(used: Any) -> dict[str, int] | None:
    if not used:
        return None
    details = used.get("input_token_details") or {}
    return usage_of(
        used["input_tokens"],
        max(used["output_tokens"], used.get("total_tokens", 0) - used["input_tokens"]),
        cache_read_tokens=details.get("cache_read"),
        cache_write_tokens=details.get("cache_creation"),
    )
