"""A session as one conversation."""

import re
from importlib.util import find_spec

import pytest

import affidavit as af
from tests.host.integrations.clients.provider import KEY, Reply, serving
from tests.host.runtime.sessions.chats import chat
from tests.paths import ROOT

MARKUP = '<img src=x onerror="alert(1)">'
LOOK_UP = ("get_order", {"order_id": "A-1001"})
RECIPES = ["pydantic_ai", "langgraph", *["openai_agents"] * bool(find_spec("agents"))]


def get_order(order_id: str) -> int:
    """Look an order up."""
    return 4900


def recipe(integration):
    """The flow that the guide to chat gives for it."""
    from tests.host.integrations.scripted_graphs import Script

    def model(**options):
        return Script(turns=[[LOOK_UP]], asked=[], **options)

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/chat.md").read_text(), re.S)
    code = next(block for block in blocks if f"integrations.{integration} " in block)
    names = {"af": af, "get_order": get_order, "ChatOpenAI": model, "__name__": __name__}
    exec(code.partition("\nasync with ")[0], names)
    return names["flow"]


def with_anthropic(client):
    flow = af.Flow("chat")

    @flow.step(tools=[client])
    async def reply(ctx: af.Context, text: str) -> None:
        messages = [{"role": "user", "content": text}]
        while messages[-1]["role"] == "user":
            said = await client.messages.create(
                model="claude-haiku-4-5", messages=messages, max_tokens=50
            )
            messages.append({"role": "assistant", "content": said.content})
            if said.content[0].type == "tool_use":
                result = {"type": "tool_result", "tool_use_id": said.content[0].id}
                messages.append({"role": "user", "content": [{**result, "content": "4900"}]})
        await ctx.session.append(*messages)

    return flow


@pytest.fixture
def provider(monkeypatch):
    with serving() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        if "openai_agents" in RECIPES:
            from agents import set_tracing_disabled
            from agents.models import openai_provider

            set_tracing_disabled(True)
            monkeypatch.setattr(openai_provider, "_http_client", None)
        yield provider


def lines(turn):
    return [" ".join(text.split()) for text in turn.locator(".lines > li").all_text_contents()]


def test_each_recipes_items_read_as_a_conversation_with_what_it_cost(store, provider, viewer, page):
    flows = {name: recipe(name) for name in ("openai", *RECIPES)}
    flows["anthropic"] = with_anthropic(provider.anthropic())
    with af.open_sync_runtime(store, backend="asyncio") as host:
        runs = {}
        for name, flow in flows.items():
            provider.script[:] = [Reply(calls=(LOOK_UP,))] * (name != "openai")
            runs[name] = host.run(flow, {"text": f"Where is it? {MARKUP}"}, session="chat 42")
            assert runs[name].status == "accepted", runs[name].reason
            host.run(chat(), {"say": [], "replace": True}, session="chat 42")
    page.goto(f"{viewer()}session?id=chat+42")
    for name, run in runs.items():
        turn = page.locator(".turn", has_text=run.id)
        asked, *acts, answered = lines(turn)
        assert asked == f"user Where is it? {MARKUP}", name
        assert re.fullmatch(r"assistant [^{]+", answered), name
        calls = ['calls get_order {"order_id": "A-1001"}', "get_order gives 4900"]
        assert acts == calls * (name != "openai"), name
        assert f"{run.spent.tokens:,} tokens" in turn.locator(".spent").inner_text()
    assert runs["openai"].spent.usd and f"${runs['openai'].spent.usd.normalize()}" in page.content()
    page.get_by_role("link", name=runs["anthropic"].id).click()
    assert page.url.endswith(f"run?id={runs['anthropic'].id}")


def test_every_kind_of_turn_is_shown_and_earlier_ones_are_a_page_away(host, viewer, page, expect):
    odd = af.Flow("odd")

    @odd.step
    async def act(ctx: af.Context, how: str) -> None:
        if how == "fail":
            raise ValueError(MARKUP)
        if how == "wait":
            await ctx.ask("Go on?")
        await ctx.session.append({"basket": [1, MARKUP]}, {"role": "cook", "wage": 3})

    def turn(run_id, flow=odd, **inputs):
        host.run(flow, inputs, session=MARKUP, run_id=run_id)
        return page.locator(".turn", has=page.get_by_role("link", name=run_id, exact=True))

    for number in range(22):
        turn(f"old-{number}", chat(), say=[f"item {number}"])
    erased = turn("erased", chat(), say=["my address"])
    hidden = turn("hidden", chat(visibility="secret"), say=["my password"])
    waits, fails = turn("waits", how="wait"), turn("fails", how="fail")
    turn("compacts", chat(), say=["So far"], replace=True)
    host.erase(run_id="erased", by="ops")
    address = viewer()
    page.goto(f"{address}session?id={MARKUP}")
    assert page.locator("h1").inner_text() == f"Session {MARKUP}"
    assert (lines(erased), lines(hidden)) == (["Erased."], ["Withheld: it is secret."])
    assert "my address" not in page.content() and "my password" not in page.content()
    assert lines(waits) == ["how wait"]
    expect(waits).to_contain_text("It waits for an answer to a question. Answer it")
    expect(fails).to_contain_text(MARKUP)
    expect(page.locator(".replaced + .turn")).to_contain_text("So far")

    host.answer("waits", "yes", by="ann")
    host.resume("waits", odd)
    expect(page.locator(".turn").last).to_contain_text("basket")
    assert lines(waits)[1] == '{"role": "cook", "wage": 3}'

    latest = page.locator(".turn .id").all_inner_texts()
    page.get_by_role("link", name="Earlier turns").click()
    expect(page.get_by_role("link", name="The latest turns")).to_be_visible()
    assert page.locator(".turn .id").all_inner_texts() + latest == [
        *(f"old-{number}" for number in range(22)),
        *("erased", "hidden", "fails", "compacts", "waits"),
    ]
    for query, status in (("id=none", 404), ("id=", 400), ("id=s&before=x", 400)):
        assert page.request.get(f"{address}session?{query}").status == status
