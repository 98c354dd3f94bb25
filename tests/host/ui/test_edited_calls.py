"""The viewer tells what a call was sent with from what was asked for."""

import affidavit as af


def test_a_runs_page_shows_the_objection_and_then_who_changed_what(page, expect, viewer, host):
    @af.tool(effect="write", approval=True)
    def pay(to: str, cents: int) -> None: ...

    flow = af.Flow("paying")
    flow.step(lambda: pay("shop", 777), id="payment", tools=[pay])

    @flow.guard(tools=[pay])
    def small(call: af.Call, earlier: af.Calls) -> af.Finding:
        return af.Finding(call.arguments["cents"] < 1000, "<b>too much</b>")

    def approved(run, by, cents):
        host.approve(run.id, by=by, request=run.waiting_on[0].id, arguments={"cents": cents})
        run = host.resume(run.id, flow)
        page.goto(f"{url}run?id={run.id}")
        return run

    url = viewer()
    run = approved(host.run(flow), "ann", 9999)
    expect(page.locator("#requests")).to_contain_text("refused the edit: <b>too much</b>")
    approved(run, "<b>bob", 555)
    page.locator("#answers").get_by_role("link", name="pay").last.click()
    call = page.locator(".call[open]")
    expect(call.locator("summary")).to_contain_text('edited to="shop", cents=555')
    expect(call.locator(".remark").last).to_contain_text(
        "<b>bob approved a call with edits to cents"
    )
    expect(call.locator(".remark code")).to_have_text(["cents"])
    expect(call.locator("h4, pre")).to_contain_text(["as approved", "555", "Asked for", "777"])
