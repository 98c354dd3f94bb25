"""The inbox and the list in real Chromium, while runs come and go."""

from decimal import Decimal

import pytest

import affidavit as af
from tests.host.ui import flows
from tests.host.ui.serving import mounted

OPEN = ".request:not(.closed)"


@pytest.fixture
def url(host, store):
    with mounted(store) as url:
        yield url


@pytest.fixture
def signed_in(url, new_page):
    def open_page(user, address="inbox"):
        page = new_page()
        page.context.add_cookies([{"name": "user", "value": user, "url": url}])
        page.goto(url + address)
        return page

    return open_page


def card_of(page, run):
    return page.locator(f"#request-{run.waiting_on[0].id}")


def test_requests_come_and_go_by_themselves_oldest_first(signed_in, expect, host):
    flow = flows.refunds([], 1)
    for _ in range(25):
        host.approve(host.run(flow).id, by="ops")
    page, reader, listing = signed_in("dana"), signed_in("sam"), signed_in("sam", "")
    expect(page.locator("h1")).to_contain_text("Nothing waits")
    expect(page.locator("#due li")).to_have_count(5)

    chat = flows.chatting()
    earlier = host.run(chat, {"text": "My desk " + flows.MARKUP}, session=flows.MARKUP)
    host.approve(earlier.id, by="ops")
    host.resume(earlier.id, chat)
    first = host.run(chat, {"text": "It wobbles"}, session=flows.MARKUP)
    second = host.run(flows.paying([], approval_timeout=3 * 3_600 + 600))
    rest = [host.run(flow) for _ in range(20)]
    expect(page).to_have_title("(22) Inbox · Affidavit")
    expect(page.locator("h1")).to_contain_text("22 requests open")
    expect(page.locator("nav .count")).to_have_text("22")
    expect(page.locator(OPEN)).to_have_count(20)
    ids = page.locator(OPEN).evaluate_all("cards => cards.map(card => card.id.slice(8))")
    assert ids == [run.waiting_on[0].id for run in (first, second, *rest[:18])]
    expect(card_of(page, first).locator(".before")).to_contain_text(flows.MARKUP)
    expect(card_of(page, first).locator(".before .by-user").last).to_contain_text("It wobbles")
    expect(card_of(page, first)).to_contain_text("asked under a minute ago")
    expect(card_of(page, second)).to_contain_text("expires in 3 hours")
    assert page.locator("#planted, img, main script").count() == 0
    expect(listing.locator("tbody tr[id]").first).to_contain_text(rest[-1].id)

    later = signed_in("dana")
    later.get_by_role("link", name="2 newer").click()
    expect(later.locator(OPEN)).to_have_count(2)
    expect(card_of(reader, first)).to_contain_text("not answer it")
    place = card_of(page, second).bounding_box()
    host.deny(first.id, by=flows.MARKUP)
    for each in page, reader:
        expect(card_of(each, first).get_by_role("status")).to_contain_text(f"{flows.MARKUP} denied")
    expect(card_of(page, rest[18])).to_be_attached()
    assert card_of(page, second).bounding_box() == place
    # It has only moved to the page before, and can still be answered here.
    expect(later.locator("h1")).to_contain_text("21 requests")
    card_of(later, rest[18]).get_by_role("button", name="Approve").click()
    expect(card_of(later, rest[18]).get_by_role("status")).to_contain_text("on record: dana")


def test_an_approver_edits_arguments_and_only_those_change(signed_in, expect, host):
    notes = "\nDear Ann,\n\n" + flows.MARKUP, "a\r\nb\u202e", "x" * 30_000
    sent, made = [], []
    for note in notes:
        flow = flows.paying(sent, note)
        made.append((flow, host.run(flow)))
    page = signed_in("dana")
    edited, odd, long = (card_of(page, run) for _, run in made)
    edited.get_by_text("Edit the arguments").click()
    expect(edited.get_by_label("note")).to_have_value(notes[0])
    for label, wrong, words, right in (
        ("cents", "1,000", "a whole number", "1200"),
        ("extra", "1,000", "not valid JSON", "8"),
        ("fee", "", "nothing", "0.10"),
    ):
        edited.get_by_label(label).fill(wrong)
        edited.get_by_role("button", name="Approve with edits").click()
        expect(edited.get_by_role("status")).to_contain_text(words)
        edited.get_by_label(label).fill(right)
    edited.get_by_label("speed").select_option(label="fast")
    page.reload()
    expect(edited.get_by_label("cents")).to_be_visible()
    odd.get_by_text("Edit the arguments").click()
    odd.get_by_label("tags").fill('["b", "c"]')
    for card, button in (
        (edited, "Approve with edits"),
        (odd, "Approve with edits"),
        (long, "Approve"),
    ):
        card.get_by_role("button", name=button, exact=True).click()
        expect(card.get_by_role("status")).to_contain_text("on record: dana")
    expect(edited.get_by_role("status")).to_contain_text("cents=1200")
    assert [host.resume(run.id, flow).status for flow, run in made] == ["accepted"] * 3
    assert sent == [
        (1_200, Decimal("0.10"), notes[0], "fast", 8, ["a"]),
        (4_900, Decimal("0.30"), notes[1], "slow", 7, ["b", "c"]),
        (4_900, Decimal("0.30"), notes[2], "slow", 7, ["a"]),
    ]
    assert [host.trace(run.id).answers[0].edited for _, run in made] == [True, True, False]


def test_a_card_says_when_a_guard_has_refused_its_edit(signed_in, expect, host):
    flow = flows.paying(sent := [])

    @flow.guard(tools=["pay"])
    def capped(call: af.Call, earlier: af.Calls) -> bool:
        return call.arguments["cents"] < 5_000

    run, page = host.run(flow, labels={"customer": "<b>ana"}), signed_in("dana")
    expect(card := card_of(page, run)).to_contain_text("customer=<b>ana")
    card.get_by_text("Edit the arguments").click()
    card.get_by_label("cents").fill("6000")
    card.get_by_role("button", name="Approve with edits").click()
    expect(card.get_by_role("status")).to_contain_text("Edited to cents=6000")
    again = host.resume(run.id, flow)
    expect(card.get_by_role("status")).to_contain_text("✗ Nothing was sent")
    expect(card_of(page, again)).to_contain_text("guard 'capped' refused the edit")
    assert sent == []


def test_each_card_and_stalled_run_says_what_a_person_needs_to_know(signed_in, expect, host, store):
    @af.tool(effect="write", approval=True)
    async def wire(account: str) -> None:
        pass

    hidden = af.Flow("hidden")

    @hidden.step(tools=[wire], visibility="flow")
    async def transfer() -> None:
        await wire("classified")

    budget, unseen = host.run(flows.thrifty()), host.run(hidden)
    stale = host.run(flows.shop([]), {"order_id": "A-1"})
    host.approve(stale.id, by="ops")
    changed = flows.shop([])
    changed.step(flows.nothing)
    cut = flows.cut_in_a_write(store)
    page = signed_in("dana")
    with af.open_sync_runtime(store, flows=[changed]):
        expect(page.locator("#due")).to_contain_text("affidavit upgrade")
    expect(page.locator("#interrupted li", has_text=cut)).to_contain_text(
        "during a write to wire, which may have happened"
    )

    expect(card_of(page, unseen)).to_contain_text("To approve is to send them unseen")
    assert (
        "classified" not in page.content() and card_of(page, unseen).locator(".edits").count() == 0
    )
    card = card_of(page, budget)
    expect(card).to_contain_text("needed a reserve of $0.3")
    expect(card).to_contain_text("It has used $0.30 of $0.50")
    card.get_by_label("New total").fill("lots")
    card.get_by_role("button", name="Raise it").click()
    expect(card.get_by_role("status")).to_contain_text("Give a number, with no commas")
