"""The viewer's page for a run that was upgraded."""

import affidavit as af
from tests.host.ui.serving import serving


def test_the_page_shows_the_new_plan_and_who_upgraded_the_run(host, store):
    async def ask(ctx: af.Context):
        return await ctx.ask("go?")

    old, new = af.Flow("shop", version="1"), af.Flow("shop", version="2")
    for flow in (old, new):
        flow.step(ask)
    run = host.run(old)
    assert host.upgrade(new, by="<b>ci") == {run.id: None}
    with serving(store) as client:
        page = client.get(f"run?id={run.id}").text
    assert f"Plan {new.program().plan.fingerprint[:12]}" in page
    assert "upgraded the run" in page and "<b>ci" not in page
