import os

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

INPUTS = {"log": "é" * 50_000, "question": "Why?"}


def compiling(packages, **options):
    flow = af.Flow("compiling")

    @flow.step
    async def prompt(log: str, question: str, ctx: af.Context) -> None:
        packages.append(await ctx.compile(**options))
        await ctx.ask("Go on?")

    return flow


async def test_a_package_is_an_artifact_that_resume_and_replay_rebuild_exactly(runtime):
    packages = []
    flow = compiling(packages, max_bytes=500)
    await runtime.run(flow, INPUTS, run_id="r")
    await runtime.answer("r", "yes", by="ops")
    await runtime.resume("r", flow)
    assert (await runtime.replay("r", flow)).verdict == "acceptable"

    first, resumed, replayed = packages
    assert first == resumed == replayed
    assert len(first.text.encode()) <= 500 and first["question"] == "Why?"
    assert [omission.artifact_id for omission in first.omitted] == ["r~log"]
    stored = await runtime.artifact(first.id, af.ContextPackage)
    assert (stored.schema, stored.payload.text) == ("context_package", first.text)
    assert stored.source_artifact_ids == ("r~log", "r~question")
    assert first.id in (await runtime.artifact("r~prompt")).source_artifact_ids

    report = await runtime.replay("r", compiling([], max_bytes=400))
    assert report.verdict == "unacceptable"


async def test_a_fork_does_not_pay_again_for_a_prompt_of_the_same_sources(runtime):
    flow, prompts = af.Flow("forked"), []

    @af.tool(effect="model")
    async def model(prompt: str) -> str:
        prompts.append(prompt)
        return "Because."

    @flow.step(tools=[model])
    async def reply(question: str, ctx: af.Context) -> str:
        return await model((await ctx.compile(max_bytes=500)).text)

    await runtime.run(flow, {"question": "Why?"}, run_id="r")
    fork = await runtime.fork("r", flow)
    assert (fork.status, len(prompts)) == ("accepted", 1)


async def test_a_limit_can_be_in_the_users_tokens_over_chosen_inputs(runtime):
    packages = []
    flow = compiling(packages, max_tokens=40, counter=lambda text: len(text) // 4, inputs=["log"])
    await runtime.run(flow, INPUTS)
    assert 35 <= len(packages[0].text) // 4 <= 40 and "question" not in packages[0]


async def test_wrong_options_fail_the_step_with_their_cause(runtime):
    for options, code in [
        ({}, "option.invalid"),
        ({"max_tokens": 50}, "option.invalid"),
        ({"max_bytes": 5}, "option.invalid"),
        ({"max_bytes": 500, "extra": {"log": "again"}}, "option.invalid"),
        ({"max_bytes": 500, "inputs": ["logs"]}, "input.unknown"),
    ]:
        assert (await runtime.run(compiling([], **options), INPUTS)).failure.code == code


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_long_lived_agent_goes_on_with_a_bounded_context(runtime):
    turns = 5000 if os.environ.get("CI") == "true" else 200
    flow, sizes = af.Flow("long", budget=af.Budget(calls=turns)), []

    @af.tool(effect="model")
    async def model(messages: list[dict]) -> dict:
        assert [message["role"] for message in messages[:2]] == ["system", "user"]
        turn = int(messages[-1]["content"].split()[0]) + 1
        return {"role": "assistant", "content": str(turn), "tool_calls": [{"id": "same"}]}

    @flow.step(kind="agent", tools=[model])
    async def agent(ctx: af.Context) -> af.AgentResult:
        history = [{"role": "system", "content": "Count."}, {"role": "user", "content": "0"}]
        for _ in range(turns):
            context = await ctx.compile(max_bytes=1500, extra={"history": history})
            sizes.append(len(context.text))
            reply = await model(context["history"])
            result = f"{reply['content']} {'.' * 200}"
            history += [reply, {"role": "tool", "tool_call_id": "same", "content": result}]
        return af.AgentResult(int(reply["content"]), [len(history)], "counted")

    run = await runtime.run(flow)
    assert (run.status, run.outputs["agent"].output) == ("accepted", turns)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert max(sizes) <= 1500 and sizes[:turns] == sizes[turns:]
