"""What a span's attributes say of agents, models and tools.

The names are those of OpenTelemetry's GenAI conventions, OpenLLMetry, OpenInference and Google ADK.
"""

from enum import Enum, auto
from typing import Any

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import as_text
from affidavit.importers.observations import NOT_REPORTED
from affidavit.importers.spans import Fields, Span


class Kind(Enum):
    MODEL = auto()
    TOOL = auto()
    AGENT = auto()
    OTHER = auto()


_OPERATION = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "llm.request.type",
    "traceloop.span.kind",
)
_EMBEDDINGS = ("embeddings", "embedding")
_ANSWERS = ("chat", "text_completion", "generate_content", "completion", "llm")
_KINDS = {
    **dict.fromkeys((*_ANSWERS, *_EMBEDDINGS), Kind.MODEL),
    **dict.fromkeys(("execute_tool", "tool"), Kind.TOOL),
    **dict.fromkeys(("invoke_agent", "agent"), Kind.AGENT),
    **dict.fromkeys(("create_agent", "invoke_workflow", "workflow", "chain"), Kind.OTHER),
}
_MODEL = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_TOOL = ("gen_ai.tool.name", "tool.name", "traceloop.entity.name")
_INPUT = ("input.value", "traceloop.entity.input")
_OUTPUT = ("output.value", "traceloop.entity.output")
_ARGUMENTS = ("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "tool_arguments")
_RESULT = ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "tool_response")
_PROMPT = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages")
_COMPLETION = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_ADK_SUMMARY = "(merged tools)"
"""ADK adds a span of this name after parallel calls, each of which has its own span."""


def _first(attributes: Fields, *names: str) -> Any:
    return next((attributes[n] for n in names if attributes.get(n) is not None), NOT_REPORTED)


def _operation(attributes: Fields) -> str:
    return str(_first(attributes, *_OPERATION)).lower()


def kind_of(span: Span) -> Kind:
    attributes = span.attributes
    if attributes.get("gen_ai.tool.name") == _ADK_SUMMARY:
        return Kind.OTHER
    if kind := _KINDS.get(_operation(attributes)):
        return kind
    if "gen_ai.tool.name" in attributes or span.name.startswith("execute_tool "):
        return Kind.TOOL
    return Kind.OTHER if _first(attributes, *_MODEL) is NOT_REPORTED else Kind.MODEL


def is_embedding(span: Span) -> bool:
    return _operation(span.attributes) in _EMBEDDINGS


def agent_name(span: Span) -> str | None:
    name = _first(span.attributes, "gen_ai.agent.name", "agent.name", "traceloop.entity.name")
    return None if name is NOT_REPORTED else as_text(name)


def agent_output(span: Span) -> Any:
    return unquoted(_first(span.attributes, "gen_ai.output.messages", *_OUTPUT))


def tool_name(span: Span) -> str:
    name = _first(span.attributes, *_TOOL)
    return span.name.removeprefix("execute_tool ") if name is NOT_REPORTED else as_text(name)


def tool_call_id(attributes: Fields) -> Any:
    return _first(attributes, "gen_ai.tool.call.id")


def tool_arguments(attributes: Fields) -> Any:
    return unquoted(_first(attributes, *_ARGUMENTS, *_INPUT))


def tool_result(attributes: Fields) -> Any:
    return unquoted(_first(attributes, *_RESULT, *_OUTPUT))


def model_arguments(attributes: Fields) -> Fields:
    return _reported(
        model=_first(attributes, *_MODEL),
        messages=_messages(attributes, _PROMPT, "gcp.vertex.agent.llm_request", *_INPUT),
    )


def model_result(attributes: Fields) -> Fields:
    return _reported(
        model=_first(attributes, "gen_ai.response.model"),
        messages=_messages(attributes, _COMPLETION, "gcp.vertex.agent.llm_response", *_OUTPUT),
        finish_reasons=unquoted(_first(attributes, "gen_ai.response.finish_reasons")),
    )


def _reported(**members: Any) -> Fields:
    return {name: value for name, value in members.items() if value is not NOT_REPORTED}


def _messages(attributes: Fields, names: tuple[str, ...], *fallbacks: str) -> Any:
    """Messages come as one attribute, or spread over `name.0.role`, `name.0.content` and so on."""
    for name in names:
        if attributes.get(name) is not None:
            return unquoted(attributes[name])
        spread: dict[str, Fields] = {}
        for key in sorted(key for key in attributes if key.startswith(f"{name}.")):
            index, _, member = key.removeprefix(f"{name}.").partition(".")
            if index.isdecimal():
                spread.setdefault(index, {})[member.removeprefix("message.")] = attributes[key]
        if spread:
            return [spread[index] for index in sorted(spread, key=lambda i: (len(i), i))]
    return unquoted(_first(attributes, *fallbacks))
