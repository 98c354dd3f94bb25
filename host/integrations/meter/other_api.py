"""A request in a framework's own terms, for a model that uses neither OpenAI's nor Anthropic's SDK.

Its body has the model's settings, `parts` with the type of each piece of content, `tools` with the
type of each tool, and `text` with all that the model reads.
"""

from collections.abc import Sequence

from affidavit.integrations.meter.api import Api, Body, Bounds, Usage, by_kind, limit_of

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def _bounds(body: Body, tools: Sequence[Body], bounds: Bounds) -> None:
    bounds.output_tokens = limit_of(body, *OUTPUT_LIMITS)
    bounds.choices = limit_of(body, "n") or 1
    bounds.variants = [{"service_tier": str(body.get("service_tier") or "default")}]


OTHER = Api(
    path="",
    provider=None,
    prompt="parts",
    fields=by_kind(
        harmless="""frequency_penalty include_usage logit_bias ls_structured_output_format
        max_retries metadata model parallel_tool_calls presence_penalty prompt_cache_retention
        reasoning response_format response_include seed stop stop_sequences store stream temperature
        text thinking tool_choice top_k top_logprobs top_p truncation verbosity""",
        priced=f"{' '.join(OUTPUT_LIMITS)} n parts service_tier tools",
        hidden_input="""cached_content google_cached_content openai_previous_response_id
        previous_interaction_id previous_response_id xai_previous_response_id""",
        unbounded="context_management",
        side_effect="""background conversation mcp_servers openai_background openai_conversation_id
        prompt""",
    ),
    items=by_kind(
        harmless="function_call reasoning text thinking tool_call tool_use",
        hidden_input="""audio audio-url binary document document-url file image image-url image_url
        media uploaded-file video video-url""",
    ),
    tools=by_kind(
        harmless="function memory",
        unbounded="""file_search google_search tool_search url_context web_fetch web_search
        web_search_preview x_search""",
    ),
    usage_fields=by_kind(
        priced="""cache_read_tokens cache_write_tokens input_audio_tokens input_tokens
        output_audio_tokens output_tokens"""
    ),
    bounds=_bounds,
    usage=lambda reply: [Usage(reply["usage"])],
)
COUNTING = Api(path="count", provider=None, free=True)
