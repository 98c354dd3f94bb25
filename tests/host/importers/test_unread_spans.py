import json

import pytest

import affidavit as af
from tests.host.importers.exports import outline, read_one, serialised
from tests.host.importers.samples import asks, chat, otlp, replies, saved, span, tool

CENTS = {"cents": 5}
OPENAI = asks(("c1", "refund", json.dumps(CENTS)))
ANSWERS = {
    "OpenAI": {"choices": [{"message": OPENAI}]},
    "Responses": {
        "output": [{"type": "function_call", "name": "refund", "arguments": '{"cents":5}'}]
    },
    "Anthropic": {"content": [{"type": "tool_use", "id": "t", "name": "refund", "input": CENTS}]},
    "Gemini": {"content": {"parts": [{"functionCall": {"name": "refund", "args": CENTS}}]}},
    "Bedrock": [{"toolUse": {"toolUseId": "t", "name": "refund", "input": CENTS}}],
    "OTel": [{"parts": [{"type": "tool_call", "id": "t", "name": "refund", "arguments": CENTS}]}],
    "LangChain, streamed": serialised(
        "AIMessageChunk",
        content=[{"type": "tool_use", "id": "t", "name": "refund", "input": {}}],
        tool_calls=[{"name": "refund", "args": CENTS, "id": "t"}],
        tool_call_chunks=[{"name": "refund", "args": '{"cents": 5}', "id": "t"}],
    ),
    "LangChain": serialised(
        "AIMessage",
        additional_kwargs={"function_call": {"name": "refund", "arguments": '{"cents": 5}'}},
        tool_calls=[{"name": "refund", "args": CENTS, "id": "u"}],
    ),
}
SPREAD = {
    "OpenInference": "llm.output_messages.0.message.tool_calls.0.tool_call.function",
    "OpenLLMetry": "gen_ai.completion.0.tool_calls.0",
}
ASKING = {
    **{name: {"output.value": json.dumps(answer)} for name, answer in ANSWERS.items()},
    **{n: {f"{at}.name": "refund", f"{at}.arguments": '{"cents": 5}'} for n, at in SPREAD.items()},
    "our own spans": {"affidavit.call.result": json.dumps(OPENAI)},
    "in its text": {"gen_ai.completion.0.content": "Action: refund\nAction Input: 5 cents"},
    "only a reason": {"gen_ai.response.finish_reasons": '["tool_calls"]'},
    "only a reason, in a message": {"output.value": '{"stop_reason": "tool_use"}'},
}


@pytest.fixture
def unread(tmp_path):
    return lambda *spans: " ".join(read_one(tmp_path, otlp(*spans)).unread)


def asking(number, *calls, **more):
    return chat(number, output__value=json.dumps(asks(*calls)), **more)


@pytest.mark.parametrize("form", ASKING)
def test_each_request_needs_a_span_of_its_own(unread, form):
    first, second = chat(1, **ASKING[form]), chat(3, **ASKING[form])
    assert "no span reports the call: span 0000000000000001" in unread(first)
    assert unread(first, tool(2)) == ""
    assert "no span reports the call: span 0000000000000003" in unread(first, tool(2), second)
    assert unread(first, tool(2), second, tool(4)) == ""


def test_a_span_of_another_call_does_not_stand_for_a_request(unread):
    asked = asking(1, ("c1", "refund", '{"cents": 900}'))
    assert unread(asked, tool(2))
    assert unread(asked, tool(2, called="lookup", arguments='{"cents": 900}'))
    assert unread(asked, tool(2, arguments='{"cents": 900, "why": "default"}')) == ""


def test_a_span_with_the_requests_id_gives_the_arguments_that_were_used(tmp_path):
    spans = asking(1, ("c1", "refund", '{"cents": "5"}')), tool(2, gen_ai__tool__call__id="c1")
    found = read_one(tmp_path, otlp(*spans))
    assert (outline(found)[1][1], found.unread) == (CENTS, ())


@pytest.mark.parametrize(("asked", "read"), [("{}", {}), ('{"cents": 5}', None), (None, None)])
def test_missing_arguments_are_empty_only_if_the_model_gave_none(tmp_path, asked, read):
    found = read_one(tmp_path, otlp(asking(1, ("c1", "refund", asked)), tool(2, arguments=None)))
    assert outline(found)[1][1] == read


def test_a_call_in_a_prompt_must_be_reported_by_some_trace_of_the_file(tmp_path, unread):
    history = json.dumps([OPENAI, replies("c1", "done")])
    later = chat(1, gen_ai__input__messages=history, trace="cd" * 16)
    assert "no span in the file reports" in unread(later)
    for key, expected in (("c1", False), ("c0", True)):
        earlier = asking(1, (key, "refund", '{"cents": 5}')), tool(2)
        found, _ = af.read_observations(saved(tmp_path, otlp(later, *earlier)))
        assert bool(found.unread) == expected


@pytest.mark.parametrize(
    "attributes",
    [
        {"mlflow.spanType": '"TOOL"'},
        {"mcp.method.name": "tools/call"},
        {"tool_name": "refund"},
        {"acme.tool.args": "cents=5"},
        {"name": "tool: refund"},
        {"name": "acme.tool_call"},
        {"tool.name": "refund", "gen_ai.request.model": "small"},
        {"acme.step": json.dumps({"tool": "refund", "tool_input": CENTS})},
        {"acme.step": json.dumps({"type": "web_search_call"})},
    ],
)
def test_a_tools_span_in_an_unknown_convention_is_unread(unread, attributes):
    assert "span 0000000000000002" in unread(tool(1, called="lookup"), span(2, **attributes))


def test_spans_around_a_known_tool_call_hide_nothing(unread):
    inner = span(3, 2, name="tools/call refund", mcp__method__name="tools/call")
    assert unread(span(1, name="tool"), tool(2, 1), inner, span(4, name="tools_condition")) == ""


def test_definitions_arguments_and_results_are_not_calls(unread):
    schema = {"type": "object", "properties": {"name": {"type": "string"}, "input": {}}}
    tools = json.dumps([{"type": "function", "function": {"name": "refund", "parameters": schema}}])
    data = json.dumps({"name": "job", "input": {"a": 1}})
    prompt = json.dumps([replies("c1", data)])
    model = chat(2, gen_ai__tool__definitions=tools, gen_ai__input__messages=prompt)
    assert unread(tool(1, arguments=data, result=data), model) == ""


def test_a_garbled_name_or_a_call_that_is_handed_on_is_unread(unread):
    assert "garbled" in unread(tool(1, called="refund\n<|call|>"))
    assert "another tool" in unread(tool(1, arguments='{"tool": "pay", "args": [5]}'))


def test_a_tool_that_only_shapes_the_answer_needs_no_span(unread):
    shapes = json.dumps({"output_tools": [{"name": "final_result"}]})
    assert unread(asking(1, ("c1", "final_result", "{}"), model_request_parameters=shapes)) == ""
    assert unread(asking(1, ("c1", "refund", "{}"), model_request_parameters=shapes))


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.output.messages": json.dumps([OPENAI])[:30]},
        {"ai.response.toolCalls": '[{"toolCallId": "c1", "toolNa'},
        {"output.value": "AIMessage(content='', tool_calls=[{'name': 'refund'}])"},
    ],
)
def test_an_answer_that_cannot_be_parsed_is_unread(unread, attributes):
    assert "cut short" in unread(chat(1, **attributes))
    assert unread(chat(1, output__value="[1] says that {this} is text.")) == ""


@pytest.mark.parametrize("key", ["droppedAttributesCount", "droppedEventsCount"])
def test_a_span_that_lost_attributes_or_events_is_unread(unread, key):
    assert "dropped" in unread({**chat(1), key: 3})
    assert unread({**chat(1), key: 0}) == ""
