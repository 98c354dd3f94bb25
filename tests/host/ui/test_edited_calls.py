"""The viewer tells what a call was sent with from what was asked for."""

import affidavit as af
from tests.host.ui.serving import serving


def test_a_runs_page_shows_the_objection_and_then_both_arguments(host, store):
    @af.tool(effect="write", approval=True)
    def pay(cents: int) -> None: ...

    flow = af.Flow("paying")
    flow.step(lambda: pay(777), id="payment", tools=[pay])

    @flow.guard(tools=[pay])
    def small(call: af.Call, earlier: af.Calls) -> af.Finding:
        return af.Finding(call.arguments["cents"] < 1000, "<b>too much</b>")

    run, pages = host.run(flow), []
    with serving(store) as viewer:
        for cents in 9999, 555:
            host.approve(run.id, by="ops", request=run.waiting_on[0].id, arguments={"cents": cents})
            run = host.resume(run.id, flow)
            pages.append(viewer.get("run", params={"id": run.id}).text)
    assert "refused the edit: &lt;b&gt;too much" in pages[0]
    sent, asked = pages[1].split("Asked for, before")
    assert "555" in sent.rpartition("<h4>Arguments")[2] and "777" in asked
