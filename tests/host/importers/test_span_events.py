import json

import pytest

from tests.host.importers.exports import ARGUMENTS, calls_of, outline, read_one, with_events
from tests.host.importers.samples import asks, chat, otlp, tool

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Refund."}]
ANSWER = asks(("c1", "refund", json.dumps(ARGUMENTS)))
DETAILS = "gen_ai.client.inference.operation.details"
SPREAD = [(f"gen_ai.{m['role']}.message", {"content": m["content"]}) for m in PROMPT]
FORMS = {
    "spread": [*SPREAD, ("gen_ai.choice", {"message": ANSWER})],
    "quoted": [
        *((name, {"gen_ai.event.content": body, "gen_ai.system": "x"}) for name, body in SPREAD),
        ("gen_ai.choice", {"gen_ai.event.content": {"message": ANSWER}}),
    ],
    "details": [(DETAILS, {"gen_ai.input.messages": PROMPT, "gen_ai.output.messages": [ANSWER]})],
    "details in parts": [
        *((DETAILS, {"gen_ai.input.messages": [message]}) for message in PROMPT),
        (DETAILS, {"gen_ai.output.messages": [ANSWER]}),
    ],
    "content": [
        ("gen_ai.content.prompt", {"gen_ai.prompt": PROMPT}),
        ("gen_ai.content.completion", {"gen_ai.completion": [ANSWER]}),
    ],
}


def in_jaeger(events):
    def tags(pairs):
        return [{"key": k, "value": v if isinstance(v, str) else json.dumps(v)} for k, v in pairs]

    logs = [{"fields": tags([("event", name), *body.items()])} for name, body in events]
    fields = {"traceID": "a1", "spanID": "b1", "logs": logs}
    return {"data": [{"spans": [{**fields, "tags": tags([("gen_ai.operation.name", "chat")])}]}]}


def in_logfire(events):
    return otlp(chat(1, events=json.dumps([{"event.name": n, **body} for n, body in events])))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "layout", [lambda events: otlp(with_events(chat(1), *events)), in_jaeger, in_logfire]
)
def test_messages_in_events_are_read_and_their_calls_need_spans(tmp_path, form, layout):
    found = read_one(tmp_path, layout(FORMS[form]))
    [call] = calls_of(found)
    assert (call.arguments["messages"], call.result["messages"]) == (PROMPT, [ANSWER])
    assert "no span reports the call" in found.unread[0]


def test_a_tools_arguments_and_result_may_be_in_events(tmp_path):
    given = ("gen_ai.tool.message", {"role": "tool", "content": ARGUMENTS, "id": "c1"})
    call = with_events(
        tool(2, arguments=None, result=None), given, ("gen_ai.choice", {"message": "paid"})
    )
    found = read_one(tmp_path, otlp(with_events(chat(1), *FORMS["spread"]), call))
    assert (outline(found)[1], found.unread) == (("refund", ARGUMENTS, "paid"), ())


@pytest.mark.parametrize("name", ["gen_ai.choice", "acme.answer"])
def test_a_call_in_an_event_that_gives_no_message_is_unread(tmp_path, name):
    answered = chat(1, gen_ai__output__messages='[{"role": "assistant", "content": "Hello."}]')
    assert read_one(tmp_path, otlp(with_events(answered, (name, {"message": ANSWER})))).unread
