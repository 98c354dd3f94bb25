"""The viewer's page for a run that was upgraded."""

import affidavit as af


def test_the_page_shows_who_upgraded_the_run_when_and_between_which_plans(
    page, expect, viewer, host
):
    async def ask(ctx: af.Context):
        return await ctx.ask("go?")

    old, new = af.Flow("shop", version="1"), af.Flow("shop", version="<i>2")
    for flow in (old, new):
        flow.step(ask)
    run = host.run(old)
    assert host.upgrade(new, by="<b>ci") == {run.id: None}
    (upgrade,) = host.trace(run.id).upgrades
    assert run.started_at < upgrade.at
    was, now = (flow.program().plan.fingerprint[:12] for flow in (old, new))
    page.goto(f"{viewer()}run?id={run.id}")
    expect(page.locator("#gates")).to_contain_text(f"Plan {now}")
    expect(page.locator("#upgrades")).to_contain_text(
        f"<b>ci upgraded shop {upgrade.at:%Y-%m-%d %H:%M:%S} UTC "
        f"from version 1, plan {was} to version <i>2, plan {now}"
    )
