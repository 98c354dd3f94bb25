"""What a span's attributes say of agents, models and tools.

The names are those of OpenTelemetry's GenAI conventions, OpenLLMetry, OpenInference, Google ADK,
the Vercel AI SDK, Langfuse and LangSmith.
"""

from enum import Enum, auto
from typing import Any

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields, as_text, decoded, member, whole
from affidavit.importers.langchain import plain_messages, tool_message
from affidavit.importers.observations import NOT_REPORTED
from affidavit.importers.spans import Span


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
    "ai.operationId",
    "langfuse.observation.type",
    "langsmith.span.kind",
)
_VERCEL = ("ai.generatetext", "ai.generateobject", "ai.streamtext", "ai.streamobject")
_EMBEDDINGS = ("embeddings", "embedding", "ai.embed.doembed", "ai.embedmany.doembed")
_ANSWERS = (
    *("chat", "text_completion", "generate_content", "completion", "llm", "generation"),
    *(f"{outer}.{inner}" for outer in _VERCEL for inner in ("dogenerate", "dostream")),
)
_GROUPS = ("create_agent", "invoke_workflow", "workflow", "chain", "ai.embed", "ai.embedmany")
_KINDS = {
    **dict.fromkeys((*_ANSWERS, *_EMBEDDINGS), Kind.MODEL),
    **dict.fromkeys(("execute_tool", "tool", "ai.toolcall"), Kind.TOOL),
    **dict.fromkeys(("invoke_agent", "agent", *_VERCEL), Kind.AGENT),
    **dict.fromkeys(_GROUPS, Kind.OTHER),
}
_MODEL = (
    *("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
    *("ai.model.id", "langfuse.observation.model.name"),
)
_AGENT = ("gen_ai.agent.name", "agent.name", "traceloop.entity.name", "ai.telemetry.functionId")
_TOOL = ("gen_ai.tool.name", "ai.toolCall.name", "tool.name", "traceloop.entity.name")
_INPUT = ("langfuse.observation.input", "input.value", "traceloop.entity.input")
_OUTPUT = ("langfuse.observation.output", "output.value", "traceloop.entity.output")
_ADK_CALL = ("gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.tool_response")
_ARGUMENTS = ("gen_ai.tool.call.arguments", "ai.toolCall.args", _ADK_CALL[0], "tool_arguments")
_RESULT = ("gen_ai.tool.call.result", _ADK_CALL[1], "tool_response")
_PROMPT = ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages", "ai.prompt.messages")
_COMPLETION = ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages")
_FINISH = ("gen_ai.response.finish_reasons", "ai.response.finishReason", "llm.finish_reason")
_VERCEL_ANSWER = ("ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
_ADK_SUMMARY = "(merged tools)"
"""ADK adds a span of this name after parallel calls, each of which has its own span."""


def _first(attributes: Fields, *names: str) -> Any:
    return next((attributes[n] for n in names if attributes.get(n) is not None), NOT_REPORTED)


def _operation(span: Span) -> str:
    """The first that is known, or else an empty text."""
    given = (span.attributes.get(name) for name in _OPERATION)
    # The AI SDK's first releases name the operation only in the span's name.
    named = (*given, span.name if span.name.startswith("ai.") else None)
    return next((o.lower() for o in named if isinstance(o, str) and o.lower() in _KINDS), "")


def declares_kind(span: Span) -> bool:
    return bool(_operation(span))


def kind_of(span: Span) -> Kind:
    attributes = span.attributes
    if is_summary(span):
        return Kind.OTHER
    if kind := _KINDS.get(_operation(span)):
        return kind
    if "gen_ai.tool.name" in attributes or span.name.startswith("execute_tool "):
        return Kind.TOOL
    return Kind.OTHER if _first(attributes, *_MODEL) is NOT_REPORTED else Kind.MODEL


def is_summary(span: Span) -> bool:
    return span.attributes.get("gen_ai.tool.name") == _ADK_SUMMARY


def is_embedding(span: Span) -> bool:
    return _operation(span) in _EMBEDDINGS


def usage(attributes: Fields) -> Fields:
    """The attributes, with Langfuse's counts as a total. Those don't overlap, and 0 is unknown."""
    counts = unquoted(attributes.get("langfuse.observation.usage_details"))
    if not isinstance(counts, dict):
        return attributes
    parts = sum(whole(count) or 0 for count in counts.values())
    total = counts.get("total") or counts.get("total_tokens") or parts
    return {**attributes, "gen_ai.usage.total_tokens": total} if total else attributes


def agent_name(span: Span) -> str | None:
    if (name := _first(span.attributes, *_AGENT)) is not NOT_REPORTED:
        return as_text(name)
    return span.name if span.attributes.get("langfuse.observation.type") == "agent" else None


def agent_output(span: Span) -> Any:
    return decoded(_first(span.attributes, "gen_ai.output.messages", *_VERCEL_ANSWER, *_OUTPUT))


def tool_name(span: Span) -> str:
    name = _first(span.attributes, *_TOOL)
    return span.name.removeprefix("execute_tool ") if name is NOT_REPORTED else as_text(name)


def tool_call_id(attributes: Fields) -> str | None:
    given = _first(attributes, "gen_ai.tool.call.id", "ai.toolCall.id", "tool.id")
    if given is NOT_REPORTED:
        given = member(tool_message(_tool_output(attributes)), "tool_call_id")
    return as_text(given) if given else None


def tool_arguments(attributes: Fields) -> Any:
    """As they were written, which may be inside a wrapper."""
    if all(attributes.get(name) in ("{}", {}) for name in _ADK_CALL):
        return NOT_REPORTED  # What ADK writes when it is told to capture no content.
    return decoded(_first(attributes, *_ARGUMENTS, *_INPUT, "gen_ai.input.messages"))


def tool_result(attributes: Fields) -> Any:
    output = _tool_output(attributes)
    return output if (message := tool_message(output)) is None else unquoted(message["content"])


def tool_error(attributes: Fields) -> str | None:
    """LangChain may hand a tool's failure to the model, and end the span as a success."""
    message = tool_message(_tool_output(attributes))
    return as_text(message["content"]) if message and message.get("status") == "error" else None


def _tool_output(attributes: Fields) -> Any:
    if isinstance(text := attributes.get("ai.toolCall.result"), str):
        match unquoted(f"[{text}]"):
            case [value]:
                return value
    match output := decoded(_first(attributes, *_RESULT, "ai.toolCall.result", *_OUTPUT)):
        case {"output": inner, "kwargs": dict()} if len(output) == 2:
            return inner  # OpenLLMetry's wrapper, for LangChain's tools.
    match attributes.get("gen_ai.output.messages"):
        case [{"content": content}] if output is NOT_REPORTED:
            return content
    return output


def model_name(attributes: Fields) -> Any:
    return _first(attributes, *_MODEL)


def response_id(attributes: Fields) -> str | None:
    given = attributes.get("gen_ai.response.id")
    return as_text(given) if given else None


def answer_tools(attributes: Fields) -> set[str]:
    """The names of tools that only give an answer its shape. Pydantic AI never runs them."""
    tools = member(unquoted(attributes.get("model_request_parameters")), "output_tools")
    return {as_text(member(tool, "name")) for tool in tools} if isinstance(tools, list) else set()


def model_arguments(attributes: Fields) -> Fields:
    fallbacks = ("gcp.vertex.agent.llm_request", *_INPUT)
    return _reported(
        model=model_name(attributes), messages=_messages(attributes, _PROMPT, *fallbacks)
    )


def model_result(attributes: Fields) -> Fields:
    fallbacks = ("gcp.vertex.agent.llm_response", *_OUTPUT, "affidavit.call.result")
    return _reported(
        model=_first(attributes, "gen_ai.response.model"),
        messages=_vercel_answer(attributes) or _messages(attributes, _COMPLETION, *fallbacks),
        finish_reasons=unquoted(_first(attributes, *_FINISH)),
    )


def _vercel_answer(attributes: Fields) -> list[Fields]:
    said = _reported(
        content=_first(attributes, *_VERCEL_ANSWER),
        tool_calls=unquoted(_first(attributes, "ai.response.toolCalls", "ai.result.toolCalls")),
    )
    return [{"role": "assistant", **said}] if said else []


def _reported(**members: Any) -> Fields:
    return {name: value for name, value in members.items() if value is not NOT_REPORTED}


def _messages(attributes: Fields, names: tuple[str, ...], *fallbacks: str) -> Any:
    """Messages come as one attribute, or spread over `name.0.role`, `name.0.content` and so on."""
    for name in names:
        if attributes.get(name) is not None:
            return unquoted(attributes[name])
        spread: dict[str, Fields] = {}
        for key in sorted(key for key in attributes if key.startswith(f"{name}.")):
            index, _, part = key.removeprefix(f"{name}.").partition(".")
            if index.isdecimal():
                spread.setdefault(index, {})[part.removeprefix("message.")] = attributes[key]
        if spread:
            return [spread[index] for index in sorted(spread, key=lambda i: (len(i), i))]
    return plain_messages(decoded(_first(attributes, *fallbacks)))
