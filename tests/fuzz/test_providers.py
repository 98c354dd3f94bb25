"""What model providers and MCP servers send, and what a program asks of them."""

import json
from contextlib import suppress
from decimal import Decimal

import httpx2
import openai
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mcp.types import Tool

import affidavit as af
from affidavit.integrations.mcp import Toolset
from affidavit.integrations.mcp.parameters import Parameters
from affidavit.integrations.meter.anthropic_api import MESSAGES
from affidavit.integrations.meter.meter import Meter
from affidavit.integrations.meter.openai_api import CHAT, RESPONSES
from affidavit.integrations.openai import govern
from tests.fuzz.documents import costly, reshaped, retyped

METER = Meter({})
ASK = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
TOOLS = [{"type": "function", "name": "pay"}, {"type": "web_search_20250305", "max_uses": 2}]
REQUESTS = {
    CHAT.path: {"model": "gpt-4o", "messages": ASK, "max_tokens": 50, "n": 2, "tools": TOOLS[:1]},
    RESPONSES.path: {"model": "gpt-4o", "input": ASK, "max_output_tokens": 50, "tools": TOOLS[:1]},
    MESSAGES.path: {
        "model": "claude-haiku-4-5",
        "messages": ASK,
        "max_tokens": 50,
        "tools": TOOLS[1:],
    },
}
CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}
COUNTS = {"input_tokens": 900, "output_tokens": 40}
REPLIES = {
    CHAT.path: {
        "model": "gpt-4o",
        "choices": [CHOICE],
        "usage": {"prompt_tokens": 900, "completion_tokens": 40, "prompt_tokens_details": {}},
    },
    RESPONSES.path: {
        "output": [{"type": "message"}],
        "usage": {**COUNTS, "input_tokens_details": {}},
    },
    MESSAGES.path: {"usage": {**COUNTS, "cache_creation": {}, "server_tool_use": {}}},
}
WORDS = (
    *("max_tool_calls", "service_tier", "speed", "prediction", "reasoning", "thread", "tool"),
    *("file_search", "web_search", "max_num_results", "mcp", "image_url", "add", "audio", "id"),
    *("cached_tokens", "total_tokens", "audio_tokens", "cost", "iterations", "priority", "error"),
    *("cache_read_input_tokens", "cache_write_tokens", "web_search_requests", "tool_calls"),
)
apis = pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES], ids=lambda api: api.path)


@apis
def test_any_request_is_refused_or_has_no_reserve_or_one_that_covers_its_output(api):
    @given(reshaped(REQUESTS[api.path], words=WORDS))
    def check(body):
        try:
            quote = METER.quote(api, body, None)
        except af.Refusal as refusal:
            assert refusal.code == "call.unsupported" or str(10**400) in json.dumps(body)
            return
        limit = body.get("max_output_tokens" if api is RESPONSES else "max_tokens")
        if quote.reserve.tokens is None or quote.reserve.usd is None:
            assert quote.lack
        elif type(limit) is int:
            assert quote.reserve.tokens >= min(limit, 2**52) and quote.reserve.usd > 0

    check()


@apis
def test_no_field_beside_a_replys_counts_makes_it_cheaper_than_those_allow(api):
    billing, reply = METER.quote(api, REQUESTS[api.path], None).billing, REPLIES[api.path]
    counts = {name: count for name, count in reply["usage"].items() if type(count) is int}

    @given(reshaped(reply["usage"], words=WORDS))
    def check(usage):
        cost = af.Cost()
        with suppress(Exception):  # A call whose cost can't be read counts at its reserve.
            cost = METER.cost(billing, {**reply, "usage": usage | counts})
        assert cost.tokens is None or cost.tokens >= 940
        assert cost.usd is None or cost.usd >= Decimal("0.0002")

    check()


CHUNKS = [{"choices": [{"index": 0, "delta": {"content": "é"}}]}, REPLIES[CHAT.path], "[DONE]"]


def as_events(chunks):
    return "".join(f"data: {c if c == '[DONE]' else json.dumps(c)}\n\n" for c in chunks)


WHOLE = reshaped(REPLIES[CHAT.path], words=WORDS).map(json.dumps)
STREAMED = reshaped(CHUNKS, words=WORDS).map(as_events)
bodies = st.tuples(st.just(False), WHOLE.map(str.encode)) | st.tuples(
    st.just(True), STREAMED.map(str.encode) | retyped(as_events(CHUNKS))
)


def test_a_governed_client_gives_what_its_own_would_and_no_reply_is_free(host):
    def answer(request):
        kind = "text/event-stream" if sent["stream"] else "application/json"
        return httpx2.Response(200, content=sent["body"], headers={"content-type": kind})

    def ask(client):
        options = {}
        if sent["stream"]:
            options = {"stream": True, "stream_options": {"include_usage": True}}
        try:
            reply = client.chat.completions.create(**REQUESTS[CHAT.path], **options)
            parts = reply if sent["stream"] else [reply]
            return ascii([p.to_dict(warnings=False) if hasattr(p, "to_dict") else p for p in parts])
        except Exception as error:
            return type(error).__name__

    sent, http = {}, httpx2.Client(transport=httpx2.MockTransport(answer))
    own = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=http)
    governed, flow = govern(own), af.Flow("asks")
    flow.step(lambda: ask(governed), id="ask", tools=[governed])

    @costly
    @given(bodies)
    def check(case):
        sent["stream"], sent["body"] = case
        run, expected = host.run(flow), ask(own)
        assert run.outputs.get("ask") == expected or expected == "UnicodeDecodeError"
        assert run.spent.calls == 1 and run.spent.usd > 0

    check()


SCHEMA = {
    "type": "object",
    "properties": {
        "from": {"type": ["string", "null"], "default": "a", "description": "Who"},
        "x-id": {"$ref": "#/$defs/id"},
        "lines": {"type": "array", "items": {"anyOf": [{"enum": ["a", 1]}, {"type": "object"}]}},
    },
    "required": ["x-id"],
    "$defs": {"id": {"type": "integer"}},
}


@given(reshaped(SCHEMA, words=("$schema", "$id", "oneOf", "self", "ctx", "additionalProperties")))
@example({"properties": {"a": "string"}})
@example({"properties": {"a": {}}, "required": True})
def test_any_schema_is_refused_or_makes_a_tool_that_sends_the_servers_own_names(schema):
    try:
        Toolset([Tool(name="act", input_schema=schema)])
    except af.Refusal as refusal:
        assert "act" in refusal.message
        return
    parameters = Parameters(schema)
    named = [p.name for p in parameters.signature().parameters.values() if p.kind is p.KEYWORD_ONLY]
    listed = {*(schema.get("properties") or ()), *(schema.get("required") or ())}
    assert set(parameters.arguments(dict.fromkeys(named, 1))) == listed
