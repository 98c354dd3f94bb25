"""The viewer's page for a run that is undoing its writes."""

import affidavit as af
from tests.host.runtime.undo.travel import Travel, fail


def test_the_page_links_writes_and_undos_and_takes_the_answer_about_the_rest(
    page, expect, viewer, host
):
    travel, flow = Travel(), af.Flow("journey")
    travel.broken.add("-seat")
    inner = travel.flow()

    @flow.step(tools=[travel.book])
    async def journey(ctx: af.Context) -> None:
        await ctx.run(inner)
        await fail(ctx)

    run, url = host.run(flow), viewer()
    trace = host.trace(run.id)
    seat, _, car = trace.steps[1].calls
    page.goto(f"{url}run?id={trace.children[0].id}&call={car.id}")
    expect(page.locator(".tag", has_text="undone")).to_have_count(2)
    page.get_by_role("link", name="see the whole run").click()

    call = page.locator(".call[open]:target")
    call.locator(".remark", has_text="Undone by").get_by_role("link").click()
    expect(call.locator("summary")).to_contain_text('release write undo what="car"')
    expect(page.locator(".step[open] > summary")).to_contain_text(["undo of book"])
    call.locator(".remark", has_text="It undoes").get_by_role("link").click()
    expect(call).to_have_id(f"call-{car.id}")
    assert "undo:" not in page.inner_text("#graph") + page.inner_text("#timeline")

    page.goto(f"{url}run?id={run.id}&call={seat.id}#call-{seat.id}")
    call.locator(".remark", has_text="Not undone").get_by_role("link").click()
    expect(call).to_contain_text("the desk is closed")
    expect(page.locator("#requests")).to_contain_text("Undo a write with release?")
    page.get_by_role("button", name="Leave the write").click()
    expect(page.locator("#status h1")).to_contain_text("failed")
    assert travel.held == ["seat"]
