"""The conversation before a request, and items as lines of one."""

import pytest

import affidavit as af
from affidavit.ui.outline import Outline
from affidavit.ui.speech import Line, lines_of, messages_in_reply
from affidavit.ui.turns import conversations_before
from tests.host.integrations.clients import agents
from tests.host.integrations.clients.provider import serving
from tests.host.runtime.sessions.chats import say


@pytest.mark.anyio
async def test_a_request_comes_with_what_led_to_it_and_nothing_twice(runtime):
    def said(role, text):
        return {"role": role, "content": text}

    @af.tool(effect="model")
    async def model(messages: list[dict]) -> dict:
        return {"choices": [{"message": said("assistant", "I will ask")}]}

    flow = af.Flow("agent")

    @flow.step(tools=[model])
    async def agent(ctx: af.Context, text: str, how: str) -> None:
        history = await ctx.session.items() if "reads" in how else []
        if "model" in how:
            await ctx.call(model, [said("system", "Be kind"), *history, said("user", text)])
        if "appends" in how:
            await ctx.session.append(said("user", text), said("assistant", "I will ask"))
        if "asks" in how:
            await ctx.ask("Refund?")

    hows = ["reads model asks", "model asks", "reads model appends asks", "asks"]
    for how in hows:
        await runtime.run(flow, {"text": "Hello", "how": "appends"}, session=how)
        await runtime.run(flow, {"text": "Refund me", "how": how}, session=how)
        await say(runtime, "later", session=how)
    requests = await runtime.requests()
    found = await conversations_before(runtime, requests)
    texts = [[line.text for line in each] for each in found]
    whole = ["Hello", "I will ask", "Refund me", "I will ask"]
    assert texts == [whole, whole, whole, ["Hello", "I will ask", "Refund me", "asks"]]
    assert await conversations_before(runtime, requests[:1], 1) == [found[0][-1:]]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_steps_conversation_is_read_from_each_api(runtime):
    async def with_a_tool(client):
        asked = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        answer = {"type": "function_call_output", "call_id": "1", "output": "Shipped"}
        user = {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]}
        await agents.response(client, input=[user, asked, answer])
        await client.embeddings.create(model="text-embedding-3-small", input="No speech")

    async def conversation(call):
        run = await runtime.run(agents.calling(agents.client_for(provider, call), call))
        [step] = Outline(await runtime.trace(run.id)).top
        return [(line.label, line.text) for line in step.conversation[1]]

    with serving() as provider:
        *_, reply = await conversation(agents.chat)
        assert reply[0] == "assistant"
        assert await conversation(agents.response) == [("user", "Hello"), reply]
        assert await conversation(with_a_tool) == [
            *(("user", "Where?"), ("calls look", "{}"), ("look gives", "Shipped"), reply)
        ]


def test_a_streamed_item_is_read_once():
    item = {"role": "assistant", "content": "Hi"}
    kinds = ("response.output_item.added", "response.output_item.done")
    events = [{"event": kind, "data": {"type": kind, "item": item}} for kind in kinds]
    assert messages_in_reply([{"billing": {}, "status": 200}, *events]) == [item]


def test_an_item_of_any_shape_gives_a_line():
    odd = [None, 7, "", [], {"role": "user", "content": None}, {"parts": 3, "kind": "request"}]
    odd += [{"role": "assistant", "tool_calls": [None, {"function": 1}]}, {"type": "x_call"}]
    assert all(lines_of([item]) for item in odd)
    assert lines_of([af.Withheld("erased")]) == [Line("hidden", "", "Erased.")]
