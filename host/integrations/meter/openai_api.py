"""OpenAI's API, and the servers that copy it."""

from collections.abc import Sequence
from decimal import Decimal

from affidavit.integrations.meter.api import (
    DEFINITION_TOKENS,
    Api,
    Body,
    Bounds,
    Event,
    Usage,
    by_kind,
    counts,
    limit_of,
    part_of,
    size_of,
)

_SHARED_HARMLESS = """
    model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_retention
    safety_identifier store stream stream_options temperature tool_choice top_logprobs top_p user
"""
_CHAT_FIELDS = by_kind(
    harmless=_SHARED_HARMLESS
    + """audio frequency_penalty function_call functions logit_bias logprobs modalities
    presence_penalty reasoning_effort response_format seed stop verbosity"""
    # Of vLLM, Ollama and OpenRouter.
    + " chat_template_kwargs min_p reasoning repetition_penalty top_k usage",
    priced="""max_completion_tokens max_tokens messages n prediction prompt_cache_options
    service_tier tools web_search_options""",
    # Of Azure, OpenRouter, xAI and Alibaba: each has the server search, or pick another model.
    unbounded="data_sources plugins models search_parameters enable_search",
)
_RESPONSE_FIELDS = by_kind(
    harmless=_SHARED_HARMLESS
    + """access_programs background_options betas image include instructions storage_routing text
    truncation""",
    priced="""input max_output_tokens max_tool_calls multi_agent prompt_cache_options reasoning
    service_tier tools""",
    hidden_input="previous_response_id",
    unbounded="context_management",
    # A stored prompt can bring tools that the request doesn't show.
    side_effect="background conversation prompt",
)
_ITEMS = by_kind(
    harmless="""additional_tools apply_patch_call apply_patch_call_output computer_call
    configuration_update current_time_reminder custom_tool_call custom_tool_call_output
    function_call function_call_output input_text local_shell_call local_shell_call_output message
    output_text reasoning reasoning_deadline reasoning_text refusal shell_call shell_call_output
    text tool_search_call tool_search_output""",
    hidden_input="""agent_message clock_call clock_call_output code_interpreter_call compaction
    computer_call_output computer_screenshot encrypted_content file file_search_call
    image_generation_call image_url input_audio input_file input_image input_video_reference
    item_reference mcp_approval_request mcp_call mcp_list_tools multi_agent_call
    multi_agent_call_output program program_output video_metadata_call video_metadata_call_output
    video_read_call video_read_call_output web_search_call""",
    unbounded="compaction_trigger",
    side_effect="mcp_approval_response",
)
_TOOLS = by_kind(
    harmless="function custom namespace client_tool_search",
    priced="""apply_patch computer computer_use_preview local_shell file_search tool_search
    web_search web_search_preview""",
    unbounded="clock video_read",
    side_effect="code_interpreter image_generation mcp programmatic_tool_calling shell",
)
_USAGE_FIELDS = by_kind(
    harmless="""accepted_prediction_tokens image_tokens reasoning_tokens rejected_prediction_tokens
    text_tokens ttl_30m_tokens""",
    priced="""audio_tokens cache_write_tokens cache_write_tokens_details cached_tokens
    completion_tokens completion_tokens_details cost input_tokens input_tokens_details output_tokens
    output_tokens_details prompt_tokens prompt_tokens_details total_tokens ttl_12h_tokens""",
)
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_WEB_SEARCH_TOKENS = 128_000
"""The context of a web search, whatever the model's own."""
_MOST_FILE_RESULTS, _CHUNK_TOKENS = 50, 4096
_TWELVE_HOURS = Decimal("1.6")
"""Such a cache write costs twice the input rate, and the listed one 1.25 times."""
_SEARCHING_MODELS = ("-search", "deep-research", "sonar", ":online")


def _item_kind(item: Body) -> str:
    kind = str(item.get("type") or "message")
    given_by_id = item.keys() - {"type"} == {"id"} or item.get("audio")
    is_held = kind == "reasoning" and not item.get("encrypted_content")
    return "item_reference" if given_by_id or is_held else kind


def _tool_kind(tool: Body) -> str:
    match tool:
        case {"type": "shell", "environment": {"type": "local"}}:
            return "local_shell"
        case {"type": "tool_search", "execution": "client"}:
            return "client_tool_search"
    return str(tool.get("type") or "custom")


def _shared_bounds(body: Body, bounds: Bounds) -> None:
    # With no tier, the project's own setting decides.
    tier = body.get("service_tier") or "auto"
    bounds.variants = [{"service_tier": str(tier)}]
    if tier == "auto":
        bounds.variants = [{}, {"service_tier": "priority"}]
    if part_of(body, "prompt_cache_options").get("ttl") == "12h":
        bounds.surcharge = _TWELVE_HOURS
    searches = any(word in str(body.get("model")) for word in _SEARCHING_MODELS)
    if searches or body.get("web_search_options") is not None:
        bounds.unbounded = "has the provider search as often as it sees fit"
        bounds.unpriced.append("the model's own searches")


def _chat_bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    _shared_bounds(body, bounds)
    limit = limit_of(body, "max_completion_tokens", "max_tokens")
    if limit is not None and body.get("prediction"):
        # Predicted tokens that the model rejects are charged as output.
        limit += size_of(body["prediction"])
    bounds.output_tokens, bounds.choices = limit, limit_of(body, "n") or 1
    _tool_bounds(body, tools, bounds)


def _response_bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    _shared_bounds(body, bounds)
    bounds.output_tokens = limit_of(body, "max_output_tokens")
    if part_of(body, "multi_agent").get("enabled"):
        bounds.unbounded = "lets the provider start any number of agents"
    if part_of(body, "reasoning").get("mode") == "pro":
        bounds.unbounded = "lets the provider try as often as it sees fit"
    _tool_bounds(body, tools, bounds)


def _tool_bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    for tool in tools:
        kind = _tool_kind(tool)
        if kind == "file_search":
            results = limit_of(tool, "max_num_results") or _MOST_FILE_RESULTS
            bounds.add_search_result(results * _CHUNK_TOKENS)
        elif kind == "tool_search":
            bounds.add_search_result(size_of(body.get("tools")))
        elif kind.startswith("web_search"):
            bounds.add_search_result(_WEB_SEARCH_TOKENS)
            bounds.unpriced += [kind] if "preview" in kind else []
        else:
            bounds.add_input(DEFINITION_TOKENS)
            continue
        bounds.searches = limit_of(body, "max_tool_calls") or 0
        if not bounds.searches:
            bounds.unbounded = "has the provider search as often as it sees fit. Set max_tool_calls"


def _embedding_bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    bounds.input_tokens, bounds.output_tokens = size_of(body), 0


def _usage(reply: Body, read: str, written: str) -> list[Usage]:
    usage = reply["usage"]
    inputs, outputs = part_of(usage, f"{read}_details"), part_of(usage, f"{written}_details")
    items = [item.get("type") for item in reply.get("output") or ()]
    details = counts(
        cache_read_tokens=inputs.get("cached_tokens"),
        cache_write_tokens=inputs.get("cache_write_tokens"),
        input_audio_tokens=inputs.get("audio_tokens"),
        output_audio_tokens=outputs.get("audio_tokens"),
        web_searches=items.count("web_search_call"),
        storage_searches=items.count("file_search_call"),
    )
    # Some servers count reasoning in the total alone.
    output = max(usage[written] if written else 0, (usage.get("total_tokens") or 0) - usage[read])
    totals = {"input_tokens": usage[read], "output_tokens": output}
    is_long = part_of(inputs, "cache_write_tokens_details").get("ttl_12h_tokens")
    return [Usage(totals | details, surcharge=_TWELVE_HOURS if is_long else Decimal(1))]


def _chat_gather(events: Sequence[Event]) -> Body:
    """Some servers report a running total, which is the cost only if the stream wasn't cut."""
    last: Body = [event["data"] for event in events if part_of(event, "data").get("usage")][-1]
    finished = all(choice.get("finish_reason") for choice in last.get("choices") or ())
    return last if finished or any(map(_is_done, events)) else {}


def _is_done(event: Event) -> bool:
    return str(event.get("text")).startswith("[DONE]")


def _asks_for_usage(body: Body) -> bool:
    return bool(part_of(body, "stream_options").get("include_usage"))


def _with_usage(body: Body) -> Body:
    if not body.get("stream") or _asks_for_usage(body):
        return body
    return {**body, "stream_options": {**part_of(body, "stream_options"), "include_usage": True}}


def _as_asked(body: Body, event: Event) -> bool:
    """The chunk of usage has no choices, and would break code that reads `chunk.choices[0]`."""
    data = part_of(event, "data")
    return _asks_for_usage(body) or not data.get("usage") or bool(data.get("choices"))


def _ends_response(event: Event) -> bool:
    return part_of(event, "data").get("type") in LAST_EVENTS


CHAT = Api(
    path="chat/completions",
    provider="openai",
    fields=_CHAT_FIELDS,
    items=_ITEMS,
    tools=_TOOLS,
    usage_fields=_USAGE_FIELDS,
    item_kind=_item_kind,
    tool_kind=_tool_kind,
    bounds=_chat_bounds,
    usage=lambda reply: _usage(reply, "prompt_tokens", "completion_tokens"),
    gather=_chat_gather,
    ends=_is_done,
    as_sent=_with_usage,
    as_asked=_as_asked,
)
RESPONSES = Api(
    path="responses",
    provider="openai",
    prompt="input",
    fields=_RESPONSE_FIELDS,
    items=_ITEMS,
    tools=_TOOLS,
    usage_fields=_USAGE_FIELDS,
    item_kind=_item_kind,
    tool_kind=_tool_kind,
    bounds=_response_bounds,
    usage=lambda reply: _usage(reply, "input_tokens", "output_tokens"),
    gather=lambda events: next(filter(_ends_response, events), {})["data"]["response"],
    ends=_ends_response,
)
EMBEDDINGS = Api(
    path="embeddings",
    provider="openai",
    fields=by_kind(harmless="dimensions encoding_format input model user"),
    usage_fields=_USAGE_FIELDS,
    bounds=_embedding_bounds,
    usage=lambda reply: _usage(reply, "prompt_tokens", ""),
)
APIS = (
    CHAT,
    RESPONSES,
    EMBEDDINGS,
    Api(path="responses/input_tokens", provider="openai", free=True),
    Api(path="moderations", provider="openai", free=True),
)
