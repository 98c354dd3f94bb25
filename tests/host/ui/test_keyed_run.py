"""The viewer's pages for a run that reuses a result: that of a `once_per` key, or its parent's."""

from tests.host.runtime.test_once import Shop


def test_a_reused_result_leads_to_the_run_that_made_it(page, expect, viewer, host):
    shop, inputs, url = Shop(), {"order": "A", "cents": 100, "then": ""}, viewer()
    shop.errors.append(OSError("the line went dead"))
    for run_id in "one", "two":
        host.run(shop.flow, inputs, run_id=run_id)
    page.goto(f"{url}run?id=two")
    expect(page.locator("#requests")).to_contain_text("It waits, because run one holds it")
    expect(page.locator("button[value=approve]")).to_have_count(0)

    host.resolve("one", happened=True, result="by hand", by="ann")
    host.resume("two", shop.flow)
    (call,) = [call for step in host.trace("two").steps for call in step.calls if call.reused]
    page.goto(f"{url}run?id=two&call={call.id}")
    expect(page.locator(".call[open] > summary")).to_contain_text("reused")
    page.get_by_text("answered from run one").get_by_role("link").click()
    expect(page.locator("#status .id").first).to_have_text("one")

    host.resume("one", shop.flow)
    page.goto(f"{url}run?id={host.fork('one', shop.flow).id}&call={call.id}")
    page.get_by_text("answered from run one").get_by_role("link").click()
    expect(page.locator(".call[open]:target")).to_contain_text("settled by ann")
