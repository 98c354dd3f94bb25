import json

import pytest

import affidavit as af
from tests.host.importers.samples import (
    function_call,
    output_text,
    responses_refund,
    saved,
    tokens_in,
    tools_in,
)

ITEMS = responses_refund("yes")
REFUND = function_call("c1", "refund", '{"cents": 5}')
MCP = {"server_label": "shop", "name": "refund", "arguments": '{"cents": 5}'}
ASKED = {"type": "mcp_approval_request", "id": "a1", **MCP}


@pytest.fixture
def read(tmp_path):
    def read(*documents):
        [observation] = af.read_observations(saved(tmp_path, *documents))
        return observation

    return read


def response(key, output, tokens, previous=None, **more):
    fields = {"id": key, "output": output, "usage": {"total_tokens": tokens}, **more}
    return {"object": "response", "previous_response_id": previous, **fields}


@pytest.mark.parametrize(
    "documents",
    [
        [ITEMS],
        ITEMS,
        [{"items": ITEMS}],
        [{"messages": ITEMS}],
        [{"model": "m", "input": ITEMS}],
        [{"instructions": "Ask first.", "input": "yes", "output": ITEMS[2:]}],
        [[*ITEMS[:2], response("r1", ITEMS[2:4], 7), ITEMS[4], response("r2", ITEMS[5:], 8, "r1")]],
    ],
)
def test_items_read_as_the_same_chat_would_however_they_are_held(read, documents):
    observation = read(*documents)
    [step] = observation.steps
    assert tools_in(observation) == ["system", "customer", "model", "refund", "model"]
    assert (step.calls[1].result["content"], step.output) == ("yes", "Refunded.")
    assert (step.calls[3].arguments, step.calls[3].result) == ({"cents": 5}, "done")
    assert step.calls[2].result["tool_calls"][0]["function"]["name"] == "refund"
    assert (observation.gaps, observation.unread) == ((), ())


def test_a_replys_text_and_parallel_calls_are_one_turn(read):
    other = function_call("c2", "notify", "{}")
    observation = read([ITEMS[2], output_text("One"), REFUND, output_text("moment."), other])
    assert tools_in(observation) == ["model", "refund", "notify"]
    assert observation.steps[0].output == "One\nmoment."


def test_messages_that_each_have_usage_stay_apart(read):
    said = [{**output_text("Hi"), "usage": {"total_tokens": count}} for count in (3, 4)]
    assert tokens_in(read(said)) == [3, 4]


def test_responses_that_go_on_from_one_another_are_one_conversation(tmp_path):
    first = response("r1", [REFUND], 7, input="yes", instructions="Ask first.")
    second = response("r2", ITEMS[5:], 8, "r1", input=ITEMS[4:5], instructions="Ask first.")
    other, lost = response("r3", ITEMS[5:], 9), response("r4", ITEMS[5:], 1, "r0")
    chain, alone, cut = af.read_observations(saved(tmp_path, first, other, second, lost))
    assert tools_in(chain) == ["system", "customer", "model", "refund", "model"]
    assert (tokens_in(chain), chain.unread, chain.steps[0].calls[3].result) == ([7, 8], (), "done")
    assert (tokens_in(alone), alone.unread) == ([9], ())
    assert "goes on from turns that are not here" in cut.unread[0]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (
            [{"type": "file_search_call", "id": "f", "queries": ["a"], "results": [{"text": "b"}]}],
            af.ObservedCall("file_search", {"queries": ["a"]}, result=[{"text": "b"}]),
        ),
        (
            [{"type": "web_search_call", "id": "w", "status": "completed"}],
            af.ObservedCall("web_search", None, result=None),
        ),
        (
            [{"type": "code_interpreter_call", "id": "i", "code": "1", "status": "in_progress"}],
            af.ObservedCall("code_interpreter", {"code": "1"}),
        ),
        (
            [
                {
                    "type": "custom_tool_call",
                    "call_id": "c",
                    "name": "sql",
                    "input": "DROP TABLE a",
                },
                {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
            ],
            af.ObservedCall("sql", {"input": "DROP TABLE a"}, result="ok"),
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "p", "operation": {"path": "a"}},
                {"type": "apply_patch_call_output", "call_id": "p", "status": "failed"},
            ],
            af.ObservedCall("apply_patch", {"operation": {"path": "a"}}, error="failed"),
        ),
        (
            [
                {"type": "tool_search_call", "id": "s1", "arguments": {"paths": ["shop"]}},
                {"type": "tool_search_output", "id": "s2", "execution": "server", "tools": []},
            ],
            af.ObservedCall("tool_search", {"paths": ["shop"]}, result=[]),
        ),
        (
            [{"type": "mcp_call", "id": "m", **MCP, "error": "down"}],
            af.ObservedCall("refund", {"cents": 5}, error="down"),
        ),
        (
            [
                ASKED,
                {"type": "mcp_approval_response", "approval_request_id": "a1", "approve": True},
                {"type": "mcp_call", "id": "m", "approval_request_id": "a1", **MCP, "output": "ok"},
            ],
            af.ObservedCall("refund", {"cents": 5}, result="ok"),
        ),
        (
            [
                ASKED,
                {"type": "mcp_approval_response", "approval_request_id": "a1", "approve": False},
            ],
            af.ObservedCall("refund", {"cents": 5}, error="It was not approved."),
        ),
    ],
)
def test_hosted_and_custom_calls_are_read_once_with_their_outcome(read, items, expected):
    observation = read(items)
    assert (observation.steps[0].calls[1:], observation.unread) == ((expected,), ())


def test_an_approval_does_not_stand_for_a_call_with_other_arguments(read):
    made = {"type": "mcp_call", "id": "m", "approval_request_id": "a1", **MCP}
    calls = read([ASKED, {**made, "arguments": '{"cents": 900}'}]).steps[0].calls
    assert [call.arguments["cents"] for call in calls[1:]] == [5, 900]


@pytest.mark.parametrize(
    "item",
    [
        {"type": "teleport_call", "id": "t", "to": "Mars"},
        {"type": "teleport"},
        {"type": "item_reference", "id": "fc_1"},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "function_call_output", "call_id": "lost", "output": "paid"},
    ],
    ids=json.dumps,
)
def test_an_item_that_may_hide_a_call_is_unread(read, item):
    [gap] = read([ITEMS[1], item, *ITEMS[2:]]).unread
    assert gap.endswith(": message 2.")


def test_the_sdks_own_objects_are_read(read):
    types = pytest.importorskip("openai.types.responses")
    search = {"type": "web_search_call", "id": "w", "status": "completed"}
    output = [{**search, "action": {"type": "search", "query": "a"}}, REFUND]
    tool = {"type": "function", "name": "refund", "parameters": {"type": "object"}, "strict": False}
    dumped = types.Response.construct(**response("r1", output, 7, tools=[tool])).model_dump()
    observation = read(dumped)
    assert tools_in(observation) == ["model", "web_search", "refund"]
    assert (tokens_in(observation), observation.unread) == ([7], ())
