"""Answering in real Chromium: one gesture answers one request, with a value that fits it."""

import time
from contextlib import ExitStack
from decimal import Decimal
from enum import Enum, auto

import pytest

from tests.host.ui import flows
from tests.host.ui.serving import serving

DELAYS_MS = range(0, 1_001, 50)
OPEN = ".request:not(.closed)"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


class Size(Enum):
    SMALL = auto()
    LARGE = auto()


@pytest.fixture
def serve(host, store):
    with ExitStack() as viewers:
        yield lambda **options: str(viewers.enter_context(serving(store, **options)).base_url)


@pytest.fixture
def new_page(serve, new_page):
    """Pages close before the viewers do, since a run's page keeps asking its viewer."""
    return new_page


def card_of(page, run, number=0):
    return page.locator(f"#request-{run.waiting_on[number].id}")


def middle(button):
    """Where the button is, once it takes clicks."""
    button.hover()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def clicking(page, button):
    spot = middle(button)
    return lambda: page.mouse.click(*spot)


def tapping(page, button):
    spot = middle(button)
    return lambda: page.touchscreen.tap(*spot)


def pressing_enter(page, button):
    button.focus()
    return lambda: page.keyboard.press("Enter")


def twice_each(gestures, delay_ms):
    """The pages share one wait, and a second gesture that is due goes before another's first."""
    firsts, seconds = list(gestures), []
    while firsts or seconds:
        if seconds and (not firsts or seconds[0][0] <= time.monotonic()):
            due, gesture = seconds.pop(0)
            time.sleep(max(0, due - time.monotonic()))
            gesture()
        else:
            seconds.append((time.monotonic() + delay_ms / 1_000, gesture := firsts.pop(0)))
            gesture()


def test_a_gesture_made_twice_approves_one_refund_and_confirms_it(new_page, expect, serve, host):
    places = []
    for tenant, address, gesture, options in (
        ("mouse", "inbox", clicking, {}),
        ("phone", "inbox", tapping, PHONE),
        ("keyboard", "inbox", pressing_enter, {}),
        ("run", "run?id=last", clicking, {}),
    ):
        flow = flows.refunds(paid := [], len(DELAYS_MS) + 2)
        run, page = host.run(flow, tenant=tenant), new_page(**options)
        page.goto(serve(tenant=tenant) + address)
        places.append((page, gesture, run, flow, paid))

    for number, delay_ms in enumerate(DELAYS_MS):
        gestures = [
            gesture(page, card_of(page, run, number).locator("[value=approve]"))
            for page, gesture, run, *_ in places
        ]
        twice_each(gestures, delay_ms)
        for page, _, run, *_ in places:
            outcome = card_of(page, run, number).locator(".outcome")
            expect(outcome).to_contain_text("on record: ops approved a call")
            assert host.get(run.id, tenant=run.tenant).waiting_on == run.waiting_on[number + 1 :]

    for _, _, run, flow, paid in places:
        host.resume(run.id, flow, tenant=run.tenant)
        approved = run.waiting_on[: len(DELAYS_MS)]
        assert sorted(paid) == sorted(request.arguments["number"] for request in approved)


def test_without_the_script_a_second_click_finds_nothing_to_press(new_page, expect, serve, host):
    run, page = host.run(flows.refunds([], 2)), new_page(java_script_enabled=False)
    page.goto(f"{serve()}inbox")
    card_of(page, run).get_by_role("button", name="Approve").click()
    expect(page.get_by_role("status")).to_contain_text("on record: ops approved a call")
    assert page.locator("main button").count() == 0
    assert host.get(run.id).waiting_on == run.waiting_on[1:]


def test_an_answer_that_comes_second_says_who_was_first_and_how(page, expect, serve, host):
    run = host.run(flows.refunds([], 2))
    # A hidden page isn't updated, and so doesn't find out first.
    page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
    page.goto(f"{serve()}inbox")
    host.deny(run.id, by="finance", request=run.waiting_on[0].id, reason="a duplicate")
    host.approve(run.id, by="ops", request=run.waiting_on[1].id)
    for number, words in enumerate(["'finance' denied a call (a duplicate)", "on record: ops"]):
        card = card_of(page, run, number)
        card.get_by_role("button", name="Approve").click()
        expect(card.get_by_role("status")).to_contain_text(words)
        expect(card.get_by_role("link", name="Follow the run")).to_be_visible()


def test_no_request_slides_under_the_pointer_when_another_is_answered(page, expect, serve, host):
    run = host.run(flows.refunds([], 2))
    page.goto(f"{serve()}run?id={run.id}")
    click = clicking(page, card_of(page, run).get_by_role("button", name="Approve"))
    before = card_of(page, run, 1).bounding_box()
    host.approve(run.id, by="finance", request=run.waiting_on[0].id)
    expect(card_of(page, run).get_by_role("status")).to_contain_text("finance approved a call")
    for _ in DELAYS_MS:
        click()
        time.sleep(0.05)
    assert card_of(page, run, 1).bounding_box() == before
    assert host.get(run.id).waiting_on == run.waiting_on[1:]


def test_buttons_that_have_just_come_take_no_click(page, expect, serve, host):
    def is_held(card):
        expect(card.locator("[value=approve]")).to_have_css("pointer-events", "none")

    flow = flows.refunds([], 1)
    run, url = host.run(flow), serve()
    page.clock.install(time=0)
    page.goto(url)
    page.clock.pause_at(3_600)
    page.get_by_role("link", name="Inbox").click()
    is_held(card_of(page, run))

    page.goto(f"{url}run?id={run.id}")
    page.clock.run_for(2_000)
    expect(card_of(page, run)).not_to_contain_class("held")
    page.evaluate("steadily(() => document.querySelector('.reason').append('word '.repeat(99)))")
    is_held(card_of(page, run))


def test_each_draft_stays_with_its_question_through_a_reload(page, expect, serve, host):
    choice, text, sent = (host.run(flows.asking(c)) for c in (["S", "L"], None, None))
    url = serve()
    page.goto(f"{url}inbox")
    card_of(page, sent).get_by_label("Answer").fill("the one that is sent")
    card_of(page, text).get_by_label("Answer").fill("the one that is kept")
    card_of(page, choice).get_by_label("L", exact=True).check()
    card_of(page, sent).get_by_role("button", name="Send the answer").click()
    card_of(page, sent).get_by_role("link", name="Follow the run").click()
    expect(page.locator("#status")).to_be_visible()
    newer = [host.run(flows.asking(c)) for c in (["yes", "no"], None)]
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.locator(OPEN)).to_have_count(4)
        expect(card_of(page, text).get_by_label("Answer")).to_have_value("the one that is kept")
        expect(card_of(page, choice).get_by_label("L", exact=True)).to_be_checked()
        expect(card_of(page, newer[0]).locator(":checked")).to_have_count(0)
        expect(card_of(page, newer[1]).get_by_label("Answer")).to_have_value("")


@pytest.mark.parametrize(
    ("build", "button", "unfit", "typed", "value"),
    [
        (lambda: flows.doubtful([], str), "It happened", [""], "884213", "884213"),
        (lambda: flows.asking(type=int), "Send", ["twelve", "1,000", "1.000"], "1000", 1_000),
        (lambda: flows.asking(type=Decimal), "Send", ["1,10"], "1.10", Decimal("1.10")),
        (lambda: flows.asking(type=str), "Send", [""], "90210", "90210"),
        (flows.asking, "Send", [""], "1.10", "1.10"),
    ],
)
def test_an_entry_is_read_by_its_type(
    page, expect, serve, host, build, button, unfit, typed, value
):
    run = host.run(flow := build())
    page.goto(f"{serve()}inbox")
    for text in unfit:
        page.locator("textarea").fill(text)
        page.get_by_role("button", name=button).click()
        expect(page.get_by_role("status")).to_contain_text(text or "nothing")
        expect(page.locator("textarea")).to_have_value(text)
        assert host.get(run.id).waiting_on == run.waiting_on
    page.locator("textarea").fill(typed)
    page.get_by_role("button", name=button).click()
    expect(page.get_by_role("status")).to_contain_text("on record")
    done = host.resume(run.id, flow)
    assert (done.status, repr(*done.outputs.values())) == ("accepted", repr(value))


def test_choices_and_json_come_back_as_what_was_chosen(page, expect, serve, host):
    cases = [
        (flows.asking(list(Size), Size), "LARGE", Size.LARGE),
        (flows.asking([1, "1"]), '"1"', "1"),
        (flows.asking(["a\r\nb\u202e", "c"]), None, "a\r\nb\u202e"),
        (flows.asking(type=bool), "no", False),
        (flows.asking(), "Read it as JSON", [1.5]),
    ]
    runs = [host.run(flow) for flow, *_ in cases]
    page.goto(f"{serve()}inbox")
    page.locator("textarea").fill("[1.5]")
    for run, (flow, label, value) in zip(runs, cases, strict=True):
        card = card_of(page, run)
        (card.get_by_label(label, exact=True) if label else card.get_by_role("radio").first).check()
        card.get_by_role("button", name="Send the answer").click()
        expect(card.get_by_role("status")).to_contain_text("on record")
        assert repr(host.resume(run.id, flow).outputs["reply"]) == repr(value)


def test_an_answer_keeps_the_page_the_place_the_name_and_other_drafts(page, expect, serve, host):
    flow = flows.refunds([], 1)
    runs = [host.run(flow) for _ in range(55)]
    page.goto(f"{serve()}inbox")
    for shown in (runs[20], runs[40]):
        page.get_by_role("link", name="newer").click()
        expect(card_of(page, shown)).to_be_visible()
    address, card, other = page.url, card_of(page, runs[54]), card_of(page, runs[53])
    other.get_by_label("Reason").fill("ask the customer")
    card.get_by_label("Your name").fill("finance")
    click = clicking(page, card.get_by_role("button", name="Approve"))
    place = page.evaluate("scrollY")
    click()
    expect(card.get_by_role("status")).to_contain_text("on record: finance")
    assert (page.url, page.evaluate("scrollY")) == (address, place) and place > 0
    for _ in range(2):
        expect(other.get_by_label("Your name")).to_have_value("finance")
        expect(other.get_by_label("Reason")).to_have_value("ask the customer")
        page.reload()
