"""A session's history as pages of turns, and what was said before a request."""

import pytest

import affidavit as af
from tests.host.runtime.sessions.chats import chat, say

pytestmark = pytest.mark.anyio

LATE = af.Flow("late")


@LATE.step
async def late(ctx: af.Context, text: str) -> None:
    await ctx.session.append(await ctx.ask(text))


async def history(runtime, limit, session="s"):
    turns, before = [], None
    while True:
        page = await runtime.session_turns(session, limit=limit, before=before)
        assert page.turns
        turns[:0] = page.turns
        if (before := page.older) is None:
            return turns


def told(turns):
    return [(turn.run.id, *turn.items) for turn in turns]


async def test_every_size_of_page_gives_each_turn_once_in_the_order_of_the_list(runtime):
    await say(runtime, "a", "b", run_id="one")
    await runtime.run(LATE, {"text": "Well?"}, session="s", run_id="late")
    await runtime.run(LATE, {"text": "Still?"}, session="s", run_id="waits")
    await say(runtime, "summary", replace=True, run_id="compacts")
    await say(runtime, "tried", mode="dry-run", run_id="dry")
    await say(runtime, "hush", flow=chat(visibility="secret"), run_id="secret")
    await say(runtime, "elsewhere", session="other")
    await say(runtime.for_tenant("another"), "theirs")
    await runtime.answer("late", "at last", by="ann")
    await runtime.resume("late", LATE)
    for limit in (1, 2, 3, 20):
        turns = await history(runtime, limit)
        assert told(turns) == [
            ("one", "a", "b"),
            ("waits",),
            ("compacts", "summary"),
            ("dry",),
            ("secret", af.Withheld("secret")),
            ("late", "at last"),
        ]
    assert [turn.number for turn in turns] == [0, None, 1, None, 2, 3]
    assert [turn.run.id for turn in turns if turn.replace] == ["compacts"]
    assert (turns[1].run.status, turns[1].inputs) == ("waiting", {"text": "Still?"})
    assert await runtime.session_turns("unknown") == af.Turns(turns=(), older=None)


async def test_an_erased_turn_keeps_its_place_and_what_it_replaced_is_still_told(runtime):
    await say(runtime, "same", run_id="one")
    await say(runtime, "same", "private", replace=True, run_id="two")
    await say(runtime, "c", run_id="three")
    await runtime.erase(run_id="two", by="ann")
    gone = af.Withheld("erased")
    for limit in (1, 20):
        assert told(await history(runtime, limit)) == [
            ("one", "same"),
            ("two", gone, gone),
            ("three", "c"),
        ]


async def test_a_very_long_append_is_paged_too(runtime):
    items = [str(number) for number in range(230)]
    await say(runtime, *items, replace=True)
    assert sum(len(turn.items) for turn in (await runtime.session_turns("s")).turns) == 200
    turns = await history(runtime, 2)
    assert [item for turn in turns for item in turn.items] == items
    assert [turn.replace for turn in turns] == [True, False, False, False, False]


@pytest.mark.parametrize(
    "options", [{"before": "x"}, {"before": "-1.."}, {"before": 3}, {"limit": 0}]
)
async def test_a_bad_page_is_refused(runtime, options):
    with pytest.raises(af.Refusal) as refused:
        await runtime.session_turns("s", **options)
    assert refused.value.code == "option.invalid"


async def test_a_requests_context_has_nothing_later_and_nothing_hidden(runtime):
    @af.tool(effect="model")
    async def model(prompt: str) -> str:
        return prompt.upper()

    def asking(**options):
        flow = af.Flow("asks")

        @flow.step(tools=[model], **options)
        async def ask(ctx: af.Context, text: str) -> None:
            await ctx.call(model, "first")
            await ctx.call(model, text)
            await ctx.ask("Go on?")

        return flow

    await say(runtime, "a", "b")
    await say(runtime, "c")
    await runtime.run(asking(), {"text": "open"}, session="s")
    await runtime.run(asking(visibility="secret"), {"text": "hush"})
    for item in "defgh":
        await say(runtime, item)
    requests = await runtime.requests()
    shown, hidden = await runtime.request_contexts(requests, last=2)
    assert shown == af.RequestContext(
        items=("b", "c"), sent={"prompt": "open"}, reply="OPEN", inputs={"text": "open"}
    )
    assert (hidden.items, hidden.reply) == ((), af.Withheld("secret"))
    assert "hush" not in repr(hidden.sent)
    others = await runtime.request_contexts(requests, tenant="another")
    assert others == [af.RequestContext(inputs={})] * 2


async def test_a_judges_prompt_is_no_part_of_a_requests_context(runtime):
    flow = af.Flow("judged")

    @af.tool(effect="model")
    async def model(prompt: str) -> str:
        return prompt.upper()

    @flow.step(tools=[model])
    async def draft() -> str:
        return await model("write")

    @flow.check(tools=[model])
    async def polite(draft: str) -> bool:
        return bool(await model("judge"))

    @flow.step
    async def send(ctx: af.Context, draft: str) -> None:
        await ctx.ask("Send it?")

    (context,) = await runtime.request_contexts((await runtime.run(flow)).waiting_on)
    assert (context.sent, context.reply) == ({"prompt": "write"}, "WRITE")
