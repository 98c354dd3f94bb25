"""What an upgrade holds a run's child flows to, and what it says of those that have ended."""

import pytest

import affidavit as af
from tests.actors.planner.test_upgrades import refusal_of, upgraded

pytestmark = pytest.mark.anyio


def vetting(*, is_strict):
    child = af.Flow("vetting")

    @child.step
    async def offer() -> str:
        return "ten"

    if is_strict:
        child.check(lambda offer: False, name="sound")
    return child


@pytest.mark.parametrize("under", ["step", "tool", "child"])
async def test_a_child_under_what_has_ended_keeps_its_plan_and_the_run_says_so(
    runtime, bank, flow_of, carry_on, under
):
    pay, children = bank.tool(approval=True), []

    def shop(version):
        flow = af.Flow("shop", version=version)

        async def vet() -> str:
            child = await af.current().run(vetting(is_strict=version == "2"))
            children.append(child.id)
            return str(child.status)

        tool, middle = af.tool(effect="read")(vet), flow_of(vet, name="middle")
        if under == "step":
            flow.step(vet)

        @flow.step(tools=[pay, tool], needs=["vet"] * (under == "step"))
        async def work(ctx: af.Context) -> str:
            if under != "step":
                await (tool() if under == "tool" else ctx.run(middle))
            return await pay(5)

        return flow

    run, new = await runtime.run(shop("1")), shop("2")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    old_plan = vetting(is_strict=False).program().plan.fingerprint
    child = await runtime.get(children[0])
    assert (done.status, child.status, child.fingerprint) == ("accepted", "accepted", old_plan)
    assert "sound" not in [finding.rule for finding in child.findings]
    assert f"'vetting' has ended, and stays under plan {old_plan[:12]}" in done.warnings[0]
    if under != "tool":  # A replay enters no tool.
        assert not (await runtime.replay(run.id, new)).verdict.startswith("acceptable")


async def test_a_new_check_of_the_parent_judges_what_an_ended_child_gave(runtime, bank, carry_on):
    pay = bank.tool(approval=True)

    def shop():
        flow = af.Flow("shop")

        @flow.step
        async def vet(ctx: af.Context) -> str:
            return (await ctx.run(vetting(is_strict=False))).outputs["offer"]

        @flow.step(tools=[pay])
        async def work(vet: str) -> str:
            return await pay(5)

        return flow

    run, new = await runtime.run(shop()), shop()
    new.check(lambda vet: vet != "ten", name="sound")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, bank.sent) == ("rejected", [])


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("fits", [False, True])
async def test_the_output_of_a_childs_step_must_fit_its_new_annotation(
    runtime, bank, flow_of, carry_on, has_ended, fits
):
    pay = bank.tool(approval=True)

    def shop(kind):
        child = af.Flow("pricing")

        @child.step
        async def price() -> kind:
            return "ten"

        @child.step(tools=[pay])
        async def settle(price) -> None:
            if not has_ended:
                await pay(5)

        async def work(ctx: af.Context):
            await ctx.run(child)
            if has_ended:
                await pay(5)

        return flow_of(work, pay)

    run, new = await runtime.run(shop(str)), shop(str | None if fits else int)
    if fits:
        done = await carry_on(runtime, await upgraded(runtime, run, new), new)
        assert (done.status, bank.sent) == ("accepted", [5])
        assert ("'pricing' (not applied" in done.warnings[0]) == has_ended
    else:
        message = (await refusal_of(runtime, run, new)).message
        assert "step 'price' of child flow 'pricing' doesn't fit" in message
