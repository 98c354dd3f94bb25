"""A copy of one of the SDK's models whose every request is a recorded model call."""

import copy
import inspect
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    OpenAIResponsesWSModel,
    Usage,
)
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest, ModelRetryNormalizedError
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent
from pydantic import TypeAdapter

from affidavit.contracts.values.generated_fields import steady
from affidavit.integrations.clients import sdks
from affidavit.integrations.frameworks.calls import as_json
from affidavit.integrations.frameworks.models import (
    Chunk,
    ModelRequest,
    usage_of,
    without_credentials,
)
from affidavit.integrations.meter.api import dicts_in
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.meter.meter import unsupported
from affidavit.integrations.meter.openai_api import LAST_EVENTS
from affidavit.integrations.openai_agents.errors import ours_in
from affidavit.integrations.prices import provider_at

ON_THE_OPENAI_SDK = (OpenAIResponsesModel, OpenAIChatCompletionsModel)
_USAGE = TypeAdapter(Usage)
_ASKED = inspect.signature(Model.get_response)
_PARTS = {"input_image": "image", "input_file": "file", "input_audio": "audio"}
_OF_THE_RUNNER = ("retry", "preserve_raw_usage", "prompt_cache_key", "extra_args", "extra_body")
_OF_A_RESPONSE = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")


def governed(model: Model, calls: ModelCalls) -> Model:
    """It keeps its class, by which the SDK chooses settings and features."""
    if isinstance(model, OpenAIResponsesWSModel):
        raise unsupported("A WebSocket connection can't be recorded")
    made = copy.copy(model)
    vars(made)["get_retry_advice"] = partial(_retry_advice, model)
    if isinstance(model, ON_THE_OPENAI_SDK) and sdks.can_be_metered(model._client):
        vars(made)["_client"] = sdks.under_a_framework(model._client, calls)
    else:
        vars(made)["get_response"] = partial(_response, model, calls)
        vars(made)["stream_response"] = partial(_events, model, calls)
    return made


def _retry_advice(model: Model, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
    if ours_in(request.error):
        return ModelRetryAdvice(normalized=ModelRetryNormalizedError(is_abort=True))
    return model.get_retry_advice(request)


async def _response(model: Model, calls: ModelCalls, *args: Any, **kwargs: Any) -> ModelResponse:
    async def send() -> list[Chunk]:
        response = await model.get_response(*args, **kwargs)
        answer = {
            "output": [_dumped(item) for item in response.output],
            "counts": _USAGE.dump_python(response.usage, mode="json"),
            "rest": {name: getattr(response, name) for name in _OF_A_RESPONSE},
        }
        return [{**answer, "usage": _usage(response.usage)}]

    [answer] = await _recorded(model, args, kwargs).awaited(calls, send)
    output: list[Any] = [_loaded(ResponseOutputItem, item) for item in answer["output"]]
    return ModelResponse(output, _USAGE.validate_python(answer["counts"]), **answer["rest"])


async def _events(
    model: Model, calls: ModelCalls, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    async def send() -> AsyncGenerator[Chunk, None]:
        # The runner stops reading at a failure, so an event with usage waits for the end.
        last: Chunk = {"usage": usage_of(0, 0)}
        events: Any = model.stream_response(*args, **kwargs)
        async with aclosing(events) if hasattr(events, "aclose") else nullcontext():
            async for event in events:
                chunk: Chunk = {"event": _dumped(event)}
                if control := getattr(event, "_agents_control", None):
                    chunk["decision"] = {
                        "end_turn": control.end_turn,
                        "checkpoint_reason": control.checkpoint_reason,
                    }
                if event.type in LAST_EVENTS and "event" not in last:
                    last = {**chunk, "usage": _usage(event.response.usage)}
                else:
                    yield chunk
        yield last

    async with aclosing(_recorded(model, args, kwargs).streamed(calls, send)) as chunks:
        async for chunk in chunks:
            if "event" in chunk:
                event = _loaded(ResponseStreamEvent, chunk["event"])
                decision = chunk.get("decision")
                yield Model.with_turn_decision(event, **decision) if decision else event


def _recorded(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelRequest:
    asked = _ASKED.bind_partial(model, *args, **kwargs).arguments
    given, schema, tools = asked["model_settings"], asked["output_schema"], asked["tools"]
    settings = {
        **vars(given),
        **(given.extra_args or {}),
        **(given.extra_body or {}),
        "previous_response_id": asked.get("previous_response_id"),
        "conversation": asked.get("conversation_id"),
        "prompt": asked.get("prompt"),
    }
    settings = {
        name: as_json(value)
        for name, value in without_credentials(settings).items()
        if value is not None and name not in _OF_THE_RUNNER and not name.startswith("_")
    }
    functions = [
        *(
            [tool.qualified_name, tool.description, tool.params_json_schema]
            for tool in tools
            if isinstance(tool, FunctionTool)
        ),
        *([h.tool_name, h.tool_description, h.input_json_schema] for h in asked["handoffs"]),
    ]
    # Only by name, since their settings can hold credentials.
    hosted = [tool.name for tool in tools if not isinstance(tool, FunctionTool)]
    options = {
        "instructions": asked["system_instructions"],
        "settings": settings,
        "tools": functions,
        "hosted_tools": hosted,
        "output": schema and not schema.is_plain_text() and schema.json_schema(),
    }
    items = [asked["input"]] if isinstance(asked["input"], str) else as_json(asked["input"])
    name, address = getattr(model, "model", None), getattr(model, "base_url", None)
    kinds = (str(part.get("type")) for part in dicts_in(items))
    return ModelRequest(
        model=name if isinstance(name, str) else type(model).__name__,
        provider=provider_at(str(address)) if address else None,
        messages=steady(items),
        options={key: value for key, value in options.items() if value},
        settings=settings,
        parts=[_PARTS[kind] for kind in kinds if kind in _PARTS],
        tools=["function"] * len(functions) + hosted,
    )


def _usage(used: Any) -> dict[str, int]:
    if used is None:
        return usage_of(0, 0)
    details = used.input_tokens_details
    return usage_of(
        used.input_tokens,
        used.output_tokens,
        cache_read_tokens=getattr(details, "cached_tokens", None),
        cache_write_tokens=getattr(details, "cache_write_tokens", None),
    )


def _dumped(item: Any) -> Any:
    return item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _loaded(kinds: Any, dumped: Any) -> Any:
    """As the openai SDK reads a reply, which may lack fields or have more."""
    return construct_type(type_=kinds, value=dumped)
