import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@af.tool(effect="read")
async def fetch() -> int:
    return 1


def using(shop, source, times, determinism, budget=None):
    """Uses one source, and then pays."""
    flow = af.Flow("using", version="1", determinism=determinism, budget=budget)

    @flow.step(tools=[fetch, shop.model, shop.pay])
    async def work(ctx: af.Context) -> str:
        for _ in range(times):
            match source:
                case "random":
                    ctx.random.random()
                case "clock":
                    ctx.now()
                case "data":
                    await fetch()
                case "model":
                    await shop.model("hello")
                case "human":
                    await ctx.ask("Go on?")
        return await shop.pay(1)

    return flow


async def answered(runtime, flow):
    run = await runtime.run(flow)
    while run.waiting_on:
        await runtime.answer(run.id, "yes", by="ops", request=run.waiting_on[0].id)
        run = await runtime.resume(run.id, flow)
    return run


@pytest.mark.parametrize(
    ("source", "level"),
    [
        ("random", "strict"),
        ("clock", "bounded"),
        ("data", "bounded"),
        ("human", "bounded"),
        ("model", "probabilistic"),
    ],
)
async def test_each_source_is_counted_and_held_to_its_allowance(runtime, shop, source, level):
    two = af.Determinism("bounded", **{source: 2})
    for declared, code in (("strict", "entropy.undeclared"), (two, "entropy.exhausted")):
        flow = using(shop, source, 3, declared)
        run = await answered(runtime, flow)
        assert (run.status, run.failure.code, shop.paid) == ("failed", code, [])
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert len(shop.asked) == (2 if source == "model" else 0)
    flow = using(shop, source, 2, two)
    run = await answered(runtime, flow)
    assert run.status == "accepted"
    assert run.entropy == af.Entropy(level=level, **{source: 2})
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_violation_degrades_or_voids_the_run_as_declared(runtime, shop):
    for choice, status in (("degrade", "accepted"), ("non_certifiable", "non_certifiable")):
        flow = using(shop, "model", 2, af.Determinism("strict", on_violation=choice))
        run = await runtime.run(flow)
        assert (run.status, run.entropy.level) == (status, "unconstrained")
        assert sum("model entropy" in warning for warning in run.warnings) == 1
        assert (await runtime.rejudge(run.id, af.Policy())).status == status
        assert (await runtime.replay(run.id, flow)).differences == ()
    assert shop.paid == [1, 1]


async def test_a_draw_in_the_last_line_of_the_last_step_counts(runtime):
    flow = af.Flow("stamp", determinism="strict")

    @flow.step
    def stamp(ctx: af.Context) -> str:
        return str(ctx.uuid())

    assert (await runtime.run(flow)).status == "failed"


async def test_a_child_is_held_to_its_parents_declaration(runtime, shop):
    parent = af.Flow("parent", determinism="strict")

    @parent.step(tools=[fetch, shop.model, shop.pay])
    async def delegate(ctx: af.Context) -> None:
        await ctx.run(using(shop, "model", 1, None))

    assert ((await runtime.run(parent)).status, shop.asked) == ("failed", [])


async def test_a_fork_counts_the_entropy_that_it_inherits(runtime, shop):
    run = await runtime.run(using(shop, "model", 1, None, budget=af.Budget(calls=1)))
    fork = await runtime.fork(run.id, using(shop, "model", 1, "strict"))
    assert (fork.status, fork.failure.code) == ("failed", "entropy.undeclared")
    assert shop.paid == []


@pytest.mark.parametrize(
    ("choice", "status"),
    [("halt", "failed"), ("non_certifiable", "non_certifiable"), ("degrade", "accepted")],
)
async def test_a_fork_that_sends_nothing_new_is_held_to_its_declaration(
    runtime, shop, choice, status
):
    run = await runtime.run(using(shop, "model", 1, None))
    strict = af.Determinism("strict", on_violation=choice)
    fork = await runtime.fork(run.id, using(shop, "model", 1, strict))
    assert fork.status == status
    assert "model entropy" in " ".join((fork.reason, *fork.warnings))


async def test_calls_made_at_once_cannot_overdraw_an_allowance(runtime, shop):
    flow = af.Flow("many", determinism=af.Determinism("bounded", model=2))

    @flow.step(tools=[shop.model])
    async def many(ctx: af.Context) -> list[str]:
        return await ctx.map(shop.model, list("abcde"))

    assert (await runtime.run(flow)).status == "failed"
    assert len(shop.asked) <= 2


async def test_questions_asked_at_once_cannot_overdraw_an_allowance(runtime):
    flow = af.Flow("many", determinism=af.Determinism("bounded", human=1))

    @flow.step
    async def many(ctx: af.Context) -> list[str]:
        return await ctx.map(ctx.ask, ["a", "b"])

    assert (await answered(runtime, flow)).status == "failed"


@pytest.mark.parametrize(
    ("level", "sources"),
    [("strict", {"model": 1}), ("bounded", {"data": True}), ("bounded", {"data": -1}), ("x", {})],
)
def test_a_declaration_at_odds_with_its_level_is_refused(level, sources):
    with pytest.raises(af.Refusal) as refused:
        af.Determinism(level, **sources)
    assert refused.value.code == "option.invalid"
