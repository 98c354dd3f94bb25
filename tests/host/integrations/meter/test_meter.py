from decimal import Decimal

import pytest

import affidavit as af
from affidavit.integrations.meter.anthropic_api import MESSAGES
from affidavit.integrations.meter.meter import Meter, is_free
from affidavit.integrations.meter.openai_api import CHAT, RESPONSES
from affidavit.integrations.prices import Price

HI = [{"role": "user", "content": "hi"}]
ASKED = {
    CHAT.path: {"model": "gpt-4o", "messages": HI, "max_tokens": 100},
    RESPONSES.path: {"model": "gpt-4o", "input": HI, "max_output_tokens": 100},
    MESSAGES.path: {"model": "claude-haiku-4-5", "messages": HI, "max_tokens": 100},
}
MCP = {"type": "mcp", "server_label": "shop"}
CODE = {"type": "tool_definition", "definition": {"type": "code_execution_20260120"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def quote(api, meter=None, **fields):
    return (meter or Meter({})).quote(api, ASKED[api.path] | fields, None)


def cost(api, usage, asked=(), meter=None, **reply):
    billing = quote(api, meter, **dict(asked)).billing
    return (meter or Meter({})).cost(billing, {"usage": usage, **reply})


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (RESPONSES, {"tools": [MCP]}),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [MCP]}]}),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        (RESPONSES, {"tools": [{"type": "function_of_a_new_kind"}]}),
        (RESPONSES, {"input": [{"type": "additional_tools", "tools": [MCP]}]}),
        (RESPONSES, {"input": [{"type": "tool_search_output", "tools": [MCP]}]}),
        (
            RESPONSES,
            {"input": [{"type": "configuration_update", "tools": {"add": [{"definition": MCP}]}}]},
        ),
        (RESPONSES, {"input": [{"type": "mcp_approval_response", "approve": True}]}),
        (RESPONSES, {"conversation": "conv_1"}),
        (MESSAGES, {"messages": [{"content": [{"type": "tool_addition", "tool": CODE}]}]}),
        (
            MESSAGES,
            {"messages": [{"content": [{"type": "compaction", "tool_changes": [{"tool": CODE}]}]}]},
        ),
    ],
)
def test_a_tool_that_the_provider_runs_is_refused_wherever_it_is_declared(api, fields):
    with pytest.raises(af.Refusal) as refused:
        quote(api, **fields)
    assert refused.value.code == "call.unsupported"


def test_a_tool_that_is_declared_inline_is_sent_but_has_no_bound():
    meter = Meter({}, {"mcp_server"})
    assert quote(RESPONSES, meter, tools=[MCP]).reserve.usd is None
    used = {"input_tokens": 10, "output_tokens": 10}
    assert cost(RESPONSES, used, {"tools": [MCP]}, meter).estimated


def test_a_tools_own_schema_is_not_taken_for_tools():
    schema = {"type": "object", "properties": {"tools": {"type": "mcp"}}}
    tools = [{"type": "function", "name": "f", "parameters": schema}]
    asked = [{"type": "function_call_output", "call_id": "c", "output": '{"type": "mcp"}'}]
    assert quote(RESPONSES, tools=tools, input=asked).reserve.tokens < 2000


@pytest.mark.parametrize(
    ("api", "fields", "advice"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "Set max_tool_calls"),
        (MESSAGES, {"tools": [SEARCH]}, "Set max_uses"),
        (MESSAGES, {"tools": [{"type": "web_search_20260209", "max_uses": 1}]}, "allowed_callers"),
        (CHAT, {"model": "gpt-5-search-api"}, "search"),
        (CHAT, {"data_sources": [{"type": "azure_search"}]}, "data_sources"),
    ],
)
def test_a_search_that_nothing_bounds_has_no_reserve(api, fields, advice):
    quoted = quote(api, **fields)
    assert quoted.reserve.usd is None and advice in quoted.unreserved().message


@pytest.mark.parametrize("searches", [1, 3])
def test_a_bounded_search_is_reserved_for_at_its_worst(searches):
    """Each result fills the context window, and the model is asked again after each."""
    worst = {"input_tokens": 1000 + 128_000 * searches, "output_tokens": 100}
    asked = {"tools": [{"type": "web_search"}], "max_tool_calls": searches}
    output = [{"type": "web_search_call"}] * searches
    spent = cost(RESPONSES, worst, asked, output=output, service_tier="priority")
    assert spent.usd < quote(RESPONSES, **asked).reserve.usd < spent.usd * Decimal("1.05")

    worst = {
        "input_tokens": 1000,
        "cache_creation_input_tokens": 200_000 * searches,
        "cache_creation": {"ephemeral_1h_input_tokens": 200_000 * searches},
        "output_tokens": 100 * (searches + 1),
        "server_tool_use": {"web_search_requests": searches},
        "inference_geo": "us",
    }
    asked = {"tools": [SEARCH | {"max_uses": searches}]}
    spent = cost(MESSAGES, worst, asked)
    assert spent.usd < quote(MESSAGES, **asked).reserve.usd < spent.usd * Decimal("1.05")


@pytest.mark.parametrize(
    ("api", "tool"),
    [
        (RESPONSES, {"type": "shell", "environment": {"type": "local"}}),
        (RESPONSES, {"type": "apply_patch"}),
        (MESSAGES, {"type": "bash_20250124", "name": "bash"}),
    ],
)
def test_a_tool_that_the_provider_describes_is_reserved_for(api, tool):
    assert 8192 < quote(api, tools=[tool]).reserve.tokens < 12_000


def test_a_tool_search_needs_a_limit_only_if_the_provider_runs_it():
    search = {"type": "tool_search"}
    assert quote(RESPONSES, tools=[search]).reserve.usd is None
    assert quote(RESPONSES, tools=[search], max_tool_calls=2).reserve.usd > 0
    assert quote(RESPONSES, tools=[search | {"execution": "client"}]).reserve.usd > 0


def test_dearer_options_raise_the_reserve_and_endless_ones_leave_none():
    plain = quote(CHAT).reserve
    predicted = quote(CHAT, prediction={"type": "content", "content": "x" * 1000}).reserve
    assert predicted.tokens > plain.tokens + 2000
    assert quote(CHAT, prompt_cache_options={"ttl": "12h"}).reserve.usd > plain.usd * Decimal("1.5")
    assert quote(RESPONSES, reasoning={"mode": "pro"}).reserve.usd is None
    compacting = {"edits": [{"type": "compact_20260112"}]}
    assert quote(MESSAGES, context_management=compacting).reserve.usd is None


def test_a_file_search_is_bounded_by_its_results():
    tools = [{"type": "file_search", "max_num_results": 2}]
    assert 8192 < quote(RESPONSES, tools=tools, max_tool_calls=1).reserve.tokens < 12_000


def test_with_no_tier_the_reserve_covers_the_one_that_a_project_may_be_set_to():
    reserves = [quote(CHAT, service_tier=tier).reserve.usd for tier in ("default", "auto")]
    assert reserves[1] > reserves[0] * Decimal("1.6")


def test_each_model_of_a_fallback_is_charged_at_its_own_price():
    first = {
        "type": "message",
        "model": "claude-opus-5",
        "input_tokens": 1000,
        "output_tokens": 500,
    }
    last = {"input_tokens": 1000, "output_tokens": 5}
    parts = [first, {"type": "fallback_message", "model": "claude-haiku-4-5", **last}]
    spent = cost(MESSAGES, last | {"iterations": parts}, {"fallbacks": "default"})
    assert (spent.tokens, spent.usd * 10**6, spent.estimated) == (2505, 17_500 + 1025, False)


def test_compaction_is_added_to_the_totals():
    used = {"input_tokens": 10, "output_tokens": 10}
    assert cost(MESSAGES, used | {"iterations": [used | {"type": "compaction"}]}).tokens == 40


@pytest.mark.parametrize(
    ("api", "more", "reply"),
    [
        (MESSAGES, {"inference_geo": "us"}, {}),
        (MESSAGES, {"newly_invented_tokens": 7}, {}),
        (RESPONSES, {}, {"service_tier": "newly_invented"}),
        (
            RESPONSES,
            {"input_tokens_details": {"cache_write_tokens_details": {"ttl_12h_tokens": 9}}},
            {},
        ),
    ],
)
def test_what_the_prices_do_not_cover_is_charged_high_as_an_estimate(api, more, reply):
    used = {"input_tokens": 1000, "output_tokens": 100}
    plain, dear = cost(api, used), cost(api, used | more, **reply)
    assert (plain.estimated, dear.estimated) == (False, True) and dear.usd > plain.usd


def test_a_search_is_not_free_because_the_users_own_price_leaves_it_out():
    meter = Meter({"gpt-4o": Price(input="0", output="0")})
    used = {"input_tokens": 10, "output_tokens": 10}
    spent = cost(RESPONSES, used, meter=meter, output=[{"type": "web_search_call"}])
    assert spent.estimated and spent.usd >= Decimal("0.01")


def test_no_call_costs_less_than_the_provider_says():
    used = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 930, "cost": 0.5}
    spent = cost(CHAT, used)
    assert (spent.tokens, spent.output_tokens, spent.usd) == (930, 910, Decimal("0.5"))


def test_a_request_that_a_content_filter_stops_is_not_free():
    assert is_free(400, {"error": {"code": "invalid_value"}})
    assert not is_free(400, {"error": {"code": "content_filter"}})


def test_a_dearer_model_than_the_request_named_is_charged_as_itself():
    used, asked = {"prompt_tokens": 20, "completion_tokens": 5}, {"model": "gpt-4o-mini"}
    dearer, same = (cost(CHAT, used, asked, model=m) for m in ("gpt-4o", "gpt-4o-mini-2024-07-18"))
    assert (dearer.usd * 10**6, dearer.model, dearer.estimated) == (100, "gpt-4o", True)
    assert (same.usd * 10**6, same.model, same.estimated) == (6, "gpt-4o-mini", False)
