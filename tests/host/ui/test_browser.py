"""The viewer in real Chromium, beside a host that has the store open."""

import subprocess
import sys
import threading
from functools import partial

import pytest

import affidavit as af
from affidavit.runtime.portal import run_to_end
from affidavit.ui.pages.experiment import experiment_file
from tests import experiment_reports as reports
from tests.host.ui import flows
from tests.paths import ROOT


def command(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def refunded(host, paid=None):
    flow = flows.shop([] if paid is None else paid)
    run = host.run(flow, {"order_id": "A-1001"})
    host.approve(run.id, by="ops")
    return host.resume(run.id, flow)


@pytest.mark.folder_only  # The example keeps its ledger there.
def test_a_rejected_conversation_is_found_with_its_finding(page, expect, viewer, store):
    conversations = ROOT / "tests/examples/small_airline.jsonl"
    command(ROOT / "examples/airline.py", conversations, "--store", store)
    page.goto(viewer())
    expect(page.locator("table.runs tbody tr")).to_have_count(3)
    expect(page.locator("#activity .legend")).to_contain_text("1 rejected")

    page.get_by_label("Status").select_option("rejected")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("table.runs tbody tr")).to_have_count(1)
    page.locator("table.runs a").click()

    expect(page.locator("#status")).to_contain_text("without a yes from the customer")
    gates = page.locator("#gates li")
    expect(gates).to_have_count(6)
    expect(gates.filter(has_text="✗ failed")).to_contain_text(["Arbitration"])
    finding = page.locator("#findings li", has_text="changes_follow_a_yes")
    expect(finding).to_contain_text("Policy: Rejects the run")
    finding.get_by_role("link").click()
    expect(page.locator(".call.named[open]:target .remark")).to_contain_text("without a yes")
    page.locator("#graph a").click()
    expect(page.locator(".talk .by-user").first).to_be_visible()


def test_a_refund_is_approved_by_keyboard_and_the_host_finishes_it(page, expect, viewer, store):
    def tab_to(target):
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("one => one === document.activeElement"):
                return
        pytest.fail(f"{target} can't be reached by keyboard")

    paid = []
    flow = flows.shop(paid)
    with af.open_sync_runtime(store, flows=[flow]) as host:
        run = host.run(flow, {"order_id": "A-1001"})
        page.goto(viewer())
        tab_to(page.get_by_role("link", name="Inbox"))
        page.keyboard.press("Enter")
        expect(page.locator(".request dd")).to_have_text(['"A-1001"', "4900"])

        tab_to(page.get_by_label("Your name"))
        page.keyboard.type("finance")
        page.keyboard.press("Enter")
        assert host.get(run.id).waiting_on, "Enter in a field must decide nothing"
        tab_to(page.get_by_role("button", name="Approve"))
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Follow the run").press("Enter")

        expect(page.locator("#status h1")).to_contain_text("accepted")
        expect(page.locator("#answers")).to_contain_text("finance")
        assert [answer.by for answer in host.trace(run.id).answers] == ["finance"]
    assert paid == [("A-1001", 4_900)]


def test_a_running_run_updates_by_itself_and_keeps_what_is_typed(page, expect, viewer, host):
    go, flow = threading.Event(), flows.asking()

    @flow.step
    def slow() -> bool:
        return go.wait(100)

    url = viewer()
    run = host.start(flow)
    page.goto(f"{url}run?id={run.id}")
    expect(page.locator("#status h1")).to_contain_text("running")
    page.get_by_label("Answer").fill("large")
    go.set()
    expect(page.locator("#status h1")).to_contain_text("waiting")
    expect(page.get_by_label("Answer")).to_have_value("large")


def test_lineage_is_followed_both_ways_by_clicking(page, expect, viewer, host):
    page.goto(f"{viewer()}run?id={refunded(host).id}")
    payment = page.locator("details.step", has_text="payment")
    payment.locator("summary").first.click()
    payment.get_by_role("link", name="sources and consumers").click()
    expect(page.locator("#content")).to_contain_text("refunded 4900 cents")
    page.locator("#sources").get_by_role("link", name="order", exact=True).click()
    page.locator("#sources").get_by_role("link", name="order_id").click()
    expect(page.locator("#content")).to_contain_text("A-1001")
    page.locator("#consumers").get_by_role("link", name="order", exact=True).click()
    expect(page.locator("#consumers")).to_contain_text("payment")


def test_a_replay_and_two_runs_open_at_their_first_divergence(page, expect, viewer, host):
    run, url = refunded(host), viewer()
    host.replay(run.id, flows.shop([], fee=100))
    page.goto(f"{url}run?id={run.id}")
    expect(page.locator("#gates li").last).to_contain_text("Last replay: unacceptable")
    page.get_by_role("link", name="Replay side by side").click()
    expect(page.locator("#first :is(del, ins)")).to_have_text(["4900", "4800"])
    expect(page.locator("details.step[open] > summary")).to_contain_text(["payment"])

    page.go_back()
    page.get_by_label("Another run's id").fill(host.run(flows.shop([]), {"order_id": "B-7"}).id)
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#first .differing > div")).to_have_text(["A-1001", "B-7"])


def test_planted_markup_stays_text_on_every_page(page, expect, viewer, host, store, tmp_path):
    def holds_it_as_text(times):
        assert page.locator("#planted, img, main script").count() == 0
        assert page.locator("main").text_content().count("<script>alert(2)</script>") >= times

    text, flow, url = flows.MARKUP, flows.hostile(), viewer()
    run = host.run(flow, {"text": text})
    for button in ("Send the answer", "Approve"):
        page.goto(f"{url}inbox")
        holds_it_as_text(2)
        page.get_by_label("Your name").fill(text)
        for choice in page.get_by_role("radio").all():
            choice.check()
        page.get_by_role("button", name=button).click()
        expect(page.get_by_role("status")).to_contain_text("on record")
        run = host.resume(run.id, flow)
    assert run.status == "failed"
    other = host.run(flow, {"text": text + "!"})

    for address, times in {
        "": 1,
        f"run?id={run.id}": 15,
        f"artifact?id={next(a.id for a in host.artifacts(run.id) if a.name == 'note')}": 4,
        f"diff?a={run.id}&b={other.id}": 4,
    }.items():
        page.goto(url + address)
        holds_it_as_text(times)
    page.goto(url)
    page.get_by_label("Flow").fill(text)
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_text("No run matches")).to_be_visible()
    expect(page.get_by_label("Flow")).to_have_value(text)
    holds_it_as_text(0)

    command("-m", "affidavit", "show", run.id, "--store", store, "--html", tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    holds_it_as_text(15)
    expect(page.locator("#status")).to_have_css("border-left-width", "5px")
    assert page.locator("script, form, link[rel=stylesheet], a:not([href^='#'])").count() == 0


def test_a_long_run_has_few_boxes_and_a_way_to_each_step(page, expect, viewer, host):
    page.goto(f"{viewer()}run?id={host.run(flows.chain(1_312)).id}")
    assert page.locator("#graph a").count() <= 20
    expect(page.locator("details.step")).to_have_count(50)
    page.get_by_label("Steps that begin with").fill("task_1311")
    page.get_by_role("button", name="Find").click()
    expect(page.locator("details.step[open] > summary")).to_contain_text(["task_1311"])


def test_no_page_is_wider_than_a_phone(page, viewer, host):
    run, url = refunded(host), viewer()
    other = host.run(flows.shop([]), {"order_id": "x" * 300})
    page.set_viewport_size({"width": 360, "height": 700})
    pair = f"diff?a={run.id}&b={other.id}"
    for address in ("", "inbox", f"run?id={other.id}", f"artifact?id={run.id}~order", pair):
        page.goto(url + address, wait_until="networkidle")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address


def test_an_experiments_page_holds_markup_as_text_and_fits_a_phone(page, expect, tmp_path):
    text = flows.MARKUP
    write = reports.different({text: 1}, {text: text * 9}, f"$[{text!r}]", tool=text)
    runs = (
        reports.tried(text, "worse", write, reports.failing(text)),
        reports.tried(text + "!", "unstable"),
    )
    # Playwright's own event loop is running in this thread.
    html = run_to_end(
        partial(experiment_file, reports.report_of(*runs, flow=text, id=text), 0), "trio"
    )
    (tmp_path / "experiment.html").write_text(html, encoding="utf-8")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "experiment.html").as_uri())
    expect(page.locator(".headline")).to_have_css("border-left-width", "5px")
    assert page.locator("#planted, img, script, form, link[rel=stylesheet]").count() == 0
    assert page.locator("main").text_content().count("<script>alert(2)</script>") >= 7
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
