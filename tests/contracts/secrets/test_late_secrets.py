"""A secret from the environment is known only from its first use, and a record may predate that."""

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio
VALUE, OTHER = "hunter2-very-private-99", "swordfish-also-private-7"
MASK = "[redacted:LATE]"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("LATE", VALUE)
    monkeypatch.setenv("SOONER", OTHER)


@af.tool(effect="read")
async def use(token: str) -> None:
    pass


def sending(effect):
    sent = []

    @af.tool(effect=effect)
    async def send(what: str | list[str]) -> None:
        sent.append(what)

    return send, sent


async def answered(runtime, flow, inputs=None):
    run = await runtime.run(flow, inputs)
    assert run.status == "waiting", run.reason
    await runtime.answer(run.id, "yes", by="ada")
    run = await runtime.resume(run.id, flow)
    assert run.status == "accepted", run.reason
    assert (await runtime.replay(run.id, flow)).first_divergence is None
    return run


@pytest.mark.parametrize("effect", ["read", "model", "write"])
async def test_a_call_from_before_the_first_use_is_not_sent_again(runtime, effect):
    (send, sent), flow = sending(effect), af.Flow("late")

    @flow.step(tools=[send, use])
    async def work(ctx: af.Context) -> str:
        await send(f"early {VALUE}")
        await use(af.Secret("LATE"))
        return await ctx.ask("Go on?")

    run = await answered(runtime, flow)
    assert (await runtime.fork(run.id, flow)).status == "accepted"
    assert sent == [f"early {VALUE}"]


async def test_the_same_write_after_the_first_use_is_refused_on_every_pass(runtime):
    (send, sent), flow = sending("write"), af.Flow("late")

    @flow.step(tools=[send, use])
    async def work(ctx: af.Context) -> str:
        await send(VALUE)
        await use(af.Secret("LATE"))
        with pytest.raises(af.Refusal, match="hold a secret"):
            await send(VALUE)
        return await ctx.ask("Go on?")

    await answered(runtime, flow)
    assert sent == [VALUE]


async def test_a_transcript_matches_its_record_and_is_masked_in_new_calls(runtime):
    (send, sent), flow = sending("model"), af.Flow("late")

    @flow.step(tools=[send, use])
    async def work(ctx: af.Context) -> None:
        transcript = [f"{VALUE} and {OTHER}"]
        for turn in range(24):
            transcript.append(f"{turn}: {'words ' * 200}")
            await send(transcript)
            if name := {7: "SOONER", 13: "LATE"}.get(turn):
                await use(af.Secret(name))
            if turn == 19:
                await ctx.ask("Go on?")

    await answered(runtime, flow)
    assert [transcript[0] for transcript in sent] == [
        *[f"{VALUE} and {OTHER}"] * 8,
        *[f"{VALUE} and [redacted:SOONER]"] * 6,
        *[f"{MASK} and [redacted:SOONER]"] * 10,
    ]


async def test_all_that_a_run_stored_matches_after_another_run_has_used_the_secret(runtime):
    (send, sent), flow, child = sending("write"), af.Flow("early"), af.Flow("child")

    @child.step(tools=[send])
    async def inner(text: str) -> str:
        await send(text)
        return text

    @flow.step(tools=[send])
    async def outer(ctx: af.Context, given: str) -> list[str]:
        await ctx.artifact(f"a note on {given}")
        await ctx.run(child, {"text": given})
        return [given, await ctx.ask(f"Is {given} right?")]

    other = af.Flow("other")

    @other.step(tools=[use])
    async def first_use() -> str:
        await use(af.Secret("LATE"))
        return VALUE

    sealed = await answered(runtime, flow, {"given": VALUE})
    waiting = await runtime.run(flow, {"given": VALUE})
    assert (await runtime.run(other)).outputs == {"first_use": MASK}
    assert (await runtime.replay(sealed.id, flow)).first_divergence is None
    await runtime.answer(waiting.id, "yes", by="ada")
    assert (await runtime.resume(waiting.id, flow)).outputs == {"outer": [MASK, "yes"]}
    assert sent == [VALUE, VALUE]
