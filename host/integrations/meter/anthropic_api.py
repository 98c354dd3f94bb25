"""Anthropic's Messages API."""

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
)

_FIELDS = by_kind(
    harmless="""betas billing_policy cache_control diagnostics fallback_credit_token metadata model
    output_config resumption server_timeout_minutes service_tier stop_sequences stream system
    temperature thinking tool_choice top_k top_p user_profile_id workspace_id""",
    priced="context_management inference_geo max_tokens messages speed thread tools",
    unbounded="compaction fallbacks",
    side_effect="container mcp_servers",
)
_ITEMS = by_kind(
    harmless="""fallback message redacted_thinking server_tool_use text thinking tool_addition
    tool_reference tool_removal tool_result tool_search_tool_result tool_search_tool_result_error
    tool_search_tool_search_result tool_use""",
    hidden_input="""advisor_redacted_result advisor_result advisor_tool_result
    advisor_tool_result_error bash_code_execution_output bash_code_execution_result
    bash_code_execution_tool_result bash_code_execution_tool_result_error browser_state
    code_execution_output code_execution_result code_execution_tool_result
    code_execution_tool_result_error compaction container_upload document
    encrypted_code_execution_result image mcp_tool_listing mcp_tool_result mcp_tool_use
    search_result text_editor_code_execution_create_result
    text_editor_code_execution_str_replace_result text_editor_code_execution_tool_result
    text_editor_code_execution_tool_result_error text_editor_code_execution_view_result
    web_fetch_result web_fetch_tool_result web_fetch_tool_result_error web_search_result
    web_search_tool_result web_search_tool_result_error""",
)
_TOOLS = by_kind(
    harmless="custom tool_definition tool_reference",
    priced="bash browser_toolset computer computer_toolset memory text_editor web_fetch web_search",
    unbounded="advisor tool_search_tool_bm25 tool_search_tool_regex wait",
    side_effect="code_execution mcp_tool_reference mcp_toolset mcp_toolset_reference",
)
_USAGE_FIELDS = by_kind(
    harmless="""ephemeral_5m_input_tokens fallback_credit output_tokens_details reason
    remove_to_redeem status thinking_tokens web_fetch_requests""",
    priced="""cache_creation cache_creation_input_tokens cache_read_input_tokens
    ephemeral_1h_input_tokens inference_geo input_tokens iterations model output_tokens
    server_tool_use service_tier speed type web_search_requests""",
)
_IN_ONE_REGION = Decimal("1.1")
_DIRECT_SEARCHES = ("web_search_20250305", "web_fetch_20250910")
"""Later ones run code between searches, unless they may only be called directly."""


def _bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    bounds.output_tokens = 0 if body.get("max_tokens") == 0 else limit_of(body, "max_tokens")
    bounds.variants = [{"speed": str(body["speed"])} if body.get("speed") else {}]
    # With no region, the workspace's own setting decides.
    if body.get("inference_geo") != "global":
        bounds.surcharge = _IN_ONE_REGION
    if part_of(body, "thread").get("type", "create") != "create":
        bounds.add_input(None)
    if "compact" in str(body.get("context_management")):
        bounds.unbounded = "has the provider compact its context as often as it sees fit"
    for tool in tools:
        if not tool["type"].startswith("web_"):
            bounds.add_input(DEFINITION_TOKENS)
            continue
        # Nothing limits a result's size: `max_content_tokens` doesn't hold for a PDF.
        bounds.add_search_result(None)
        bounds.searches += (uses := limit_of(tool, "max_uses")) or 0
        if not uses:
            bounds.unbounded = "has the provider search as often as it sees fit. Set max_uses"
        elif tool["type"] not in _DIRECT_SEARCHES and tool.get("allowed_callers") != ["direct"]:
            bounds.unbounded = (
                'has the provider run code between searches. Set allowed_callers=["direct"]'
            )


def _usage(reply: Body) -> list[Usage]:
    """The totals leave out compaction, advisors, and each model that a fallback passed over."""
    total = reply["usage"]
    parts = total.get("iterations") or []
    answering = [part for part in parts if part.get("type") in ("message", "fallback_message")]
    if sum(map(_tokens, answering)) < _tokens(total):
        parts = [total, *(part for part in parts if part not in answering)]
    in_one_region = total.get("inference_geo") not in (None, "", "global", "not_available")
    searches = part_of(total, "server_tool_use").get("web_search_requests")
    return [
        Usage(
            _counts(part) | counts(web_searches=searches if part is parts[0] else 0),
            part.get("model"),
            _IN_ONE_REGION if in_one_region else Decimal(1),
        )
        for part in parts
    ]


def _counts(usage: Body) -> dict[str, int]:
    cached = counts(
        cache_read_tokens=usage.get("cache_read_input_tokens"),
        cache_write_tokens=usage.get("cache_creation_input_tokens"),
    )
    return {
        # Here, unlike anywhere else, `input_tokens` leaves out the cached ones.
        "input_tokens": usage["input_tokens"] + sum(cached.values()),
        "output_tokens": usage["output_tokens"],
        **cached,
        **counts(
            cache_write_1h_tokens=part_of(usage, "cache_creation").get("ephemeral_1h_input_tokens")
        ),
    }


def _tokens(usage: Body) -> int:
    counted = _counts(usage)
    return counted["input_tokens"] + counted["output_tokens"]


def _gather(events: Sequence[Event]) -> Body:
    """The counts are running totals, which are the cost only if the stream wasn't cut."""
    usage: Body = {}
    model = None
    for event in events:
        if event["event"] in ("message_start", "message_delta"):
            message = event["data"].get("message", event["data"])
            model, reported = message.get("model", model), message["usage"]
            usage.update((key, count) for key, count in reported.items() if count is not None)
    return {"usage": usage, "model": model} if any(map(_ends, events)) else {}


def _ends(event: Event) -> bool:
    return event.get("event") == "message_stop"


MESSAGES = Api(
    path="v1/messages",
    provider="anthropic",
    fields=_FIELDS,
    items=_ITEMS,
    tools=_TOOLS,
    usage_fields=_USAGE_FIELDS,
    bounds=_bounds,
    usage=_usage,
    gather=_gather,
    ends=_ends,
)
APIS = (MESSAGES, Api(path="v1/messages/count_tokens", provider="anthropic", free=True))
