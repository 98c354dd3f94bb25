"""The viewer's pages for a run that waits for a `once_per` key, and then reuses its result."""

from tests.host.runtime.test_once import Shop
from tests.host.ui.serving import serving


def test_the_page_offers_no_answer_to_a_wait_and_names_the_run_that_wrote(host, store):
    shop, inputs = Shop(), {"order": "A", "cents": 100, "then": ""}
    shop.errors.append(OSError("the line went dead"))
    for run_id in "one", "two":
        host.run(shop.flow, inputs, run_id=run_id)
    with serving(store) as client:
        waiting = client.get("run?id=two").text
        host.resolve("one", happened=True, result="by hand", by="ann")
        host.resume("two", shop.flow)
        done = client.get("run?id=two").text
    assert "It waits, because run one holds it" in waiting and 'value="approve"' not in waiting
    assert 'answered from run <a class="id" href="./run?id=one">' in done
