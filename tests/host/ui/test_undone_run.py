"""The viewer's page for a run that is undoing its writes."""

from tests.host.runtime.undo.travel import Travel, fail
from tests.host.ui.serving import serving


def test_the_page_shows_what_was_undone_and_takes_the_answer_about_the_rest(host, store):
    travel = Travel()
    travel.broken.add("-seat")
    run = host.run(travel.flow(fail))
    with serving(store) as client:
        page = client.get(f"run?id={run.id}").text
        answer = {"run": run.id, "request": run.waiting_on[0].id, "by": "ann", "action": "deny"}
        client.post("answer", data=answer)
    assert "Undo a write with <code>release</code>?" in page and "the desk is closed" in page
    assert page.count(">undone</span>") == 2
    assert (host.get(run.id).status, travel.held) == ("failed", ["seat"])
