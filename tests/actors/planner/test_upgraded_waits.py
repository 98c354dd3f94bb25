"""Upgrades beside waits, wakers, tasks, nested tools and crashes."""

from datetime import timedelta
from functools import partial

import anyio
import pytest

import affidavit as af
from tests.actors.planner.test_upgrades import Shop, refusal_of, two_steps, upgraded
from tests.event_loops import in_virtual_time
from tests.host.packets import independent
from tests.waiting import until_run

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def shop(bank):
    return Shop(bank)


@pytest.mark.parametrize("version", ["1", "2"])
async def test_a_host_wakes_an_approved_run_once_it_is_upgraded(runtime, shop, reopen, version):
    run, new = await runtime.run(shop.flow()), shop.flow(version, prompts=["b"])
    async with reopen(flows=[new]):
        await runtime.approve(run.id, by="ops")
        await until_run(runtime, run.id, lambda run: "affidavit upgrade" in repr(run))
        assert await runtime.upgrade(new, by="ci") == {run.id: None}
        await until_run(runtime, run.id, lambda run: run.status == "accepted")
    assert (shop.prompts, shop.bank.sent) == (["a", f"bye {version}"], [1, 5])


@in_virtual_time
async def test_a_received_signal_is_used_and_a_deadline_stands(runtime, flow_of, reopen):
    def listening(version, first="paid"):
        async def work(ctx: af.Context):
            value = await ctx.receive(first)
            try:
                return value, await ctx.receive("shipped", timeout=timedelta(days=1))
            except TimeoutError:
                return value, version

        return flow_of(work, version=version)

    run = await runtime.run(listening("1"))
    await runtime.signal(run.id, "paid", 5)
    run = await runtime.resume(run.id, listening("1"))
    assert "ctx.receive" in (await refusal_of(runtime, run, listening("2", "other"))).message
    assert (await upgraded(runtime, run, listening("2"))).waiting_on == run.waiting_on
    await anyio.sleep(86_401)
    [done] = (await runtime.resume_all(listening("2"))).values()
    assert done.outputs["work"] == (5, "2")


@in_virtual_time
async def test_every_branch_is_looked_for_although_one_waits(runtime, shop, flow_of):
    def racing(version):
        async def slow(ctx):
            if version == "2":
                await anyio.sleep(0.1)
            await shop.think(version)
            await ctx.ask("sure?")

        async def work(ctx: af.Context):
            if version == "2":
                await shop.look("news")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(shop.pay, 5)
                tasks.start_soon(slow, ctx)

        return flow_of(work, *shop.tools, version=version)

    run = await runtime.run(racing("1"))
    approval, question = sorted(run.waiting_on, key=lambda request: request.kind)
    await runtime.answer(run.id, "yes", by="ops", request=question.id)
    assert (await upgraded(runtime, run, racing("2"))).waiting_on == (approval,)
    await runtime.approve(run.id, by="ops", request=approval.id)
    assert (await runtime.resume(run.id, racing("2"))).status == "accepted"
    assert (shop.prompts, shop.bank.sent) == (["1"], [5])
    assert (await runtime.replay(run.id, racing("2"))).verdict == "acceptable_with_warnings"


async def test_a_def_step_drops_a_read_and_binds_another_prompt(runtime, shop, flow_of, carry_on):
    def think(system: str, prompt: str) -> str:
        shop.prompts.append(system + prompt)
        return "reply"

    @af.tool(effect="read")
    def look() -> int:
        return 1

    @af.tool(effect="write", approval=True)
    def pay() -> None:
        shop.bank.sent.append(1)

    def flow(system):
        model = af.tool(effect="model", name="think")(partial(think, system))

        def work():
            if system == "a":
                look()
            model("!")
            pay()

        return flow_of(work, model, look, pay, version=system)

    run, new = await runtime.run(flow("a")), flow("b")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, shop.prompts, shop.bank.sent) == ("accepted", ["a!"], [1])
    assert (await runtime.replay(run.id, new)).verdict == "acceptable_with_warnings"


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_only_a_read_tool_is_entered(runtime, shop, flow_of, carry_on, effect):
    entered = []

    def flow(version):
        @af.tool(effect=effect)
        async def helper() -> str:
            entered.append(version)
            return await shop.think(version) + await af.current().ask("go?")

        async def work():
            return await helper()

        return flow_of(work, helper, shop.think, version=version)

    run = await runtime.run(flow("1"))
    refusal = (await runtime.upgrade(flow("2"), by="ci"))[run.id]
    assert (refusal is None, "2" in entered) == (effect == "read",) * 2
    if refusal is None:
        assert (await carry_on(runtime, run, flow("2"))).status == "accepted"
    assert shop.prompts == ["1"]


async def test_a_cleared_escalation_does_not_clear_a_changed_check(runtime, shop, carry_on):
    def checked(prompt, check):
        flow = two_steps(shop, prompt)
        flow.check(check, name="sound")
        return flow

    def unsure(quote: str):
        return af.Finding(False, "unsure", escalate=True)

    def less_sure(quote: str):
        return af.Finding(False, "less sure", escalate=True)

    old, new = checked("a", unsure), checked("b", less_sure)
    run = await carry_on(runtime, await runtime.run(old), old)
    run = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert ([request.kind for request in run.waiting_on], shop.bank.sent) == (["escalation"], [1])


async def test_a_crash_leaves_a_run_as_it_was_or_upgraded(runtime, shop, crash_image, carry_on):
    run, images = await runtime.run(shop.flow()), []

    async def first():
        await shop.look("news")
        images.extend([] if images else [crash_image()])

    new = shop.flow("2", prompts=["b"], first=first)
    await upgraded(runtime, run, new)
    commits = await runtime.sql(
        "SELECT count(DISTINCT at_us), max(seq) - min(seq) + 1 = count(*) FROM events WHERE at_us ="
        " (SELECT at_us FROM events WHERE kind = 'flow.upgraded') OR kind = 'calls.matched'"
    )
    assert list(commits.rows) == [(1, True)]
    async with af.open_runtime(images[0]) as later:
        assert (await later.get(run.id)) == run
        assert (await carry_on(later, run, shop.flow())).status == "accepted"
    assert (await runtime.audit()).ok


@pytest.mark.parametrize("is_meant", [True, False])
async def test_a_person_decides_on_a_write_that_may_have_moved(runtime, shop, carry_on, is_meant):
    def flow(version):
        async def first():
            return await shop.hold(1) if version == "1" else None

        async def second(first):
            await shop.pay(5)
            return await shop.hold(1) if version == "2" else None

        made = af.Flow("shop", version=version)
        for step in (first, second):
            made.step(step, tools=shop.tools)
        return made

    run, new = await runtime.run(flow("1")), flow("2")
    [request] = (await carry_on(runtime, await upgraded(runtime, run, new), new)).waiting_on
    assert (request.kind, shop.bank.sent) == ("repeat", [1, 5])
    await (runtime.approve if is_meant else runtime.deny)(run.id, by="ops", request=request.id)
    assert (await runtime.resume(run.id, new)).outputs["second"] == "paid 1"
    assert shop.bank.sent == [1, 5, *[1] * is_meant]


async def test_a_packet_has_both_plans_and_erasure_takes_them(runtime, shop, carry_on, tmp_path):
    run, new = await runtime.run(shop.flow()), shop.flow("2", prompts=["b"])
    await carry_on(runtime, await upgraded(runtime, run, new), new)
    await runtime.export(run.id, tmp_path / "run.zip")
    assert independent.verify(tmp_path / "run.zip") == "accepted"
    async with af.open_packet(tmp_path / "run.zip") as (packed, run_id):
        assert (await packed.replay(run_id, new)).verdict == "acceptable_with_warnings"
    await runtime.erase(run_id=run.id, by="ops")
    assert "version: 1 -> 2" not in repr(await runtime.get(run.id))
    assert (await runtime.audit()).ok
