import json

import pytest

from tests.host.importers.exports import ARGUMENTS, REFUND, outline, read_one, vercel
from tests.host.importers.samples import chat, otlp, span, tool


@pytest.mark.parametrize("operation", [("generateText", "doGenerate"), ("streamText", "doStream")])
@pytest.mark.parametrize(
    "spelling", [("args", ("prompt", "completion")), ("input", ("input", "output"))]
)
def test_the_ai_sdks_spans_are_read_in_old_and_new_spellings(tmp_path, operation, spelling):
    found = read_one(tmp_path, vercel(*operation, *spelling))
    assert (outline(found), found.gaps, found.unread) == (REFUND, (), ())
    [step] = found.steps
    assert (step.id, step.output) == ("support", "Refunded.")
    assert step.calls[2].result["messages"] == [{"role": "assistant", "content": "Refunded."}]


@pytest.mark.parametrize("result", [5, "5", None, {"ok": True}, '{"ok": true}'])
def test_a_result_in_the_ai_sdk_keeps_its_type(tmp_path, result):
    call = {"ai.toolCall.name": "refund", "ai.toolCall.result": json.dumps(result)}
    assert outline(read_one(tmp_path, otlp(span(1, name="ai.toolCall", **call))))[0][2] == result


def test_the_ai_sdks_embedding_counts_once(tmp_path):
    usage = {"ai.model.id": "small", "ai.usage.tokens": 7}
    spans = span(1, name="ai.embed", **usage), span(2, 1, name="ai.embed.doEmbed", **usage)
    assert outline(read_one(tmp_path, otlp(*spans))) == [("model", 7)]


def test_what_adk_writes_in_place_of_hidden_arguments_is_unknown(tmp_path):
    def arguments(given, response):
        adk = {"gcp.vertex.agent.tool_call_args": given, "gcp.vertex.agent.tool_response": response}
        return outline(read_one(tmp_path, otlp(tool(1, arguments=None, result=None, **adk))))[0][1]

    assert arguments("{}", "{}") is None
    assert arguments("{}", '{"result": 1}') == {}
    assert arguments(json.dumps(ARGUMENTS), "{}") == ARGUMENTS


def test_of_calls_that_start_in_one_millisecond_the_first_to_end_is_first(tmp_path):
    instant = tool(2, at=1)
    instant["endTimeUnixNano"] = instant["startTimeUnixNano"]
    assert [call[0] for call in outline(read_one(tmp_path, otlp(chat(1), instant)))] == [
        "refund",
        "model",
    ]
