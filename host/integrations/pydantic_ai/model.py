"""A pydantic-ai model whose every request is a recorded model call."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any, NoReturn

from attrs import evolve
from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_jsonable_python

from affidavit.actors.executors.step_api import Step, refused
from affidavit.integrations.clients import sdks
from affidavit.integrations.frameworks.models import (
    Chunk,
    ModelRequest,
    Ordinals,
    usage_of,
    without_credentials,
)
from affidavit.integrations.meter.api import dicts_in
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.prices import provider_at

_OF_A_MESSAGE = ("kind", "instructions")
_VARYING_IN_A_PART = ("timestamp", "metadata", "tool_call_id")
_LINKS = ("image-url", "audio-url", "video-url", "document-url", "uploaded-file", "binary")


def steady_messages(dumped: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Messages without the times and ids that differ on each pass.

    Only the envelope is touched: a `timestamp` in a tool's result is the model's to read.
    """
    ids = Ordinals()
    return [
        {
            **{key: message[key] for key in _OF_A_MESSAGE if message.get(key) is not None},
            "parts": [_steady_part(part, ids) for part in message["parts"]],
        }
        for message in dumped
    ]


def steady(tree: Any) -> Any:
    """JSON data with every list of messages in it made steady."""
    match tree:
        case [{"kind": "request" | "response", "parts": list()}, *_]:
            return steady_messages(tree)
        case {"kind": "request" | "response", "parts": list()}:
            return steady_messages([tree])[0]
        case list():
            return [steady(item) for item in tree]
        case dict():
            return {key: steady(value) for key, value in tree.items()}
    return tree


def _steady_part(part: dict[str, Any], ids: Ordinals) -> dict[str, Any]:
    kept = {k: v for k, v in part.items() if v is not None and k not in _VARYING_IN_A_PART}
    if part.get("tool_call_id") and part.get("tool_name"):
        kept["call"] = ids[part["tool_call_id"]]
    return kept


def governed(model: Model, calls: ModelCalls) -> Model:
    if is_governed(model):
        return model
    if isinstance(model, FallbackModel):
        # Each member has its own price, and each try its own cost.
        model = copy.copy(model)
        model.models = [governed(member, calls) for member in model.models]
        return model
    if Step.required("A governed model").has_format_1_calls:
        return GovernedModel(model, calls)
    if isinstance(model, WrapperModel) and _can_be_metered(model):
        model = copy.copy(model)
        model.wrapped = governed(model.wrapped, calls)
        return model
    return _metered(model, calls) or GovernedModel(model, calls)


def is_governed(model: object) -> bool:
    if isinstance(model, FallbackModel):
        return all(map(is_governed, model.models))
    if isinstance(model, WrapperModel):
        return isinstance(model, GovernedModel) or is_governed(model.wrapped)
    return sdks.is_under_a_framework(getattr(model, "client", None))


def _can_be_metered(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return _can_be_metered(model.wrapped)
    return isinstance(model, FallbackModel) or sdks.can_be_metered(getattr(model, "client", None))


def _metered(model: Any, calls: ModelCalls) -> Model | None:
    """A copy whose SDK client sends through the meter, if it has one and gets it as usual."""
    if not (_can_be_metered(model) and hasattr(model, "_provider")):
        return None
    model, client = copy.copy(model), sdks.under_a_framework(model.client, calls)
    model._provider = copy.copy(model._provider)
    model._provider._client = client
    return model if model.client is client else None


class GovernedModel(WrapperModel):
    """Records pydantic-ai's own request and response."""

    def __init__(self, wrapped: Model, calls: ModelCalls) -> None:
        super().__init__(wrapped)
        self._calls = calls

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        given = messages, model_settings, model_request_parameters
        return await self._response(self._recorded(*given), lambda: self.wrapped.request(*given))

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        request = self._recorded(
            request_context.messages,
            request_context.model_settings,
            request_context.model_request_parameters,
        )
        return await self._response(
            evolve(
                request,
                options={**request.options, "compact": instructions},
                settings={**request.settings, "max_tokens": None},
            ),
            lambda: self.wrapped.compact_messages(request_context, instructions=instructions),
        )

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        given = messages, model_settings, model_request_parameters
        request = self._recorded(*given)

        async def send() -> list[Chunk]:
            return [
                {"count": JSON_CODEC.dump(RequestUsage, await self.wrapped.count_tokens(*given))}
            ]

        counting = evolve(request, options={**request.options, "count": True}, counts_only=True)
        [answer] = await counting.awaited(self._calls, send)
        count: RequestUsage = JSON_CODEC.load(RequestUsage, answer["count"])
        return count

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        given = messages, model_settings, model_request_parameters
        request = self._recorded(*given)

        async def send() -> AsyncGenerator[Chunk, None]:
            async with self.wrapped.request_stream(*given, run_context) as stream:
                yield {"response": JSON_CODEC.dump(ModelResponse, replace(stream.get(), parts=[]))}
                async for event in stream:
                    yield {"event": JSON_CODEC.dump(ModelResponseStreamEvent, event)}
            yield _answer(stream.get())

        async with aclosing(request.streamed(self._calls, send)) as chunks:
            opening = JSON_CODEC.load(ModelResponse, (await anext(chunks))["response"])
            prepared = self.wrapped.prepare_request(model_settings, model_request_parameters)[1]
            yield _RecordedStream(opening, prepared, chunks)

    async def batch_create(self, requests: Sequence[Any]) -> NoReturn:
        raise refused(
            "a model",
            "call.ungoverned",
            f"A batch for {self.model_name!r} can't be reserved or recorded, so it was not sent. "
            "Remove BatchModelRequests from the agent.",
        )

    async def _response(
        self, request: ModelRequest, ask: Callable[[], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        async def send() -> list[Chunk]:
            return [_answer(await ask())]

        [answer] = await request.awaited(self._calls, send)
        response: ModelResponse = JSON_CODEC.load(ModelResponse, answer["response"])
        return response

    def _recorded(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelRequest:
        merged = dict(merge_model_settings(self.settings, settings) or {})
        steady = steady_messages(JSON_CODEC.dump(list[ModelMessage], messages))
        options = {
            "settings": without_credentials(merged),
            "instructions": [part.content for part in parameters.instruction_parts or ()],
            "tools": [
                {"name": t.name, "description": t.description, "schema": t.parameters_json_schema}
                for t in (*parameters.function_tools, *parameters.output_tools)
            ],
            # Their settings can hold credentials.
            "native_tools": [native.kind for native in parameters.native_tools],
            "output": parameters.output_object,
            "thinking": parameters.thinking,
        }
        recorded = to_jsonable_python(
            {key: value for key, value in options.items() if value},
            fallback=lambda value: type(value).__name__,
        )
        return ModelRequest(
            model=self.model_name,
            provider=(self.base_url and provider_at(self.base_url)) or self.system,
            messages=steady,
            options=recorded,
            settings=recorded.get("settings", {}),
            parts=[item["kind"] for item in dicts_in(steady) if item.get("kind") in _LINKS],
            tools=["function"] * len(recorded.get("tools", ())) + recorded.get("native_tools", []),
        )


def _answer(response: ModelResponse) -> Chunk:
    used = response.usage
    return {
        "response": JSON_CODEC.dump(ModelResponse, response),
        "usage": usage_of(
            used.input_tokens,
            used.output_tokens,
            cache_read_tokens=used.cache_read_tokens,
            cache_write_tokens=used.cache_write_tokens,
            input_audio_tokens=used.input_audio_tokens,
            output_audio_tokens=used.output_audio_tokens,
        ),
    }


class _RecordedStream(CompletedStreamedResponse):
    """Gives a stream's events as the runtime delivers them, live or from the record."""

    def __init__(
        self,
        opening: ModelResponse,
        parameters: ModelRequestParameters,
        chunks: AsyncGenerator[Chunk, None],
    ) -> None:
        super().__init__(opening, model_request_parameters=parameters, replay_events=[])
        self.state = "complete"
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        if self._event_iterator is None:
            self._event_iterator = self._events()
        return self._event_iterator

    async def close_stream(self) -> None:
        """An agent's `cancel()` arrives as this alone."""
        self._cancelled = True

    def get(self) -> ModelResponse:
        response = super().get()
        return replace(response, parts=self.response.parts) if self._finished else response

    async def _events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for chunk in self._chunks:
            if self.cancelled:
                return
            if "event" not in chunk:
                self.response = JSON_CODEC.load(ModelResponse, chunk["response"])
                self.state = self.response.state
                continue
            event = JSON_CODEC.load(ModelResponseStreamEvent, chunk["event"])
            if event.event_kind == "final_result":
                self.final_result_event = event
            self._parts_manager.apply_event(event)
            yield event
        self._finished = True
