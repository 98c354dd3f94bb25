"""Replays, forks and experiments beside their runs, in Chromium."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import affidavit as af
from affidavit.cli.views.replays import replay_view

MARKUP = '<img src=x onerror="alert(1)">'
RULES = " ".join(f"Rule {number} holds." for number in range(3_000))
BUDGET = af.Budget(calls=100)


def desk(*, tone="kind", fee=0, tells=False, till="main", visibility="operator", think=str):
    @af.tool(effect="model")
    def model(messages: list[dict]) -> str:
        return think(messages[-1]["content"])

    async def pay(till: str, order: str, cents: int, note: str) -> str:
        return "paid"

    @af.tool(effect="write")
    async def tell(to: str, body: dict) -> str:
        return "told"

    flow, refund = af.Flow("desk"), af.tool(name="pay", effect="write")(partial(pay, till))

    @flow.step(tools=[model, refund, tell], visibility=visibility)
    async def settle(ctx: af.Context, order: str) -> str:
        prompt = {"role": "system", "content": f"{RULES} Be {tone}. {RULES}"}
        await ctx.call(model, [prompt, {"role": "user", "content": order}])
        if tells:
            await ctx.call(tell, "ann@example.com", {MARKUP: [f"About {order}", MARKUP]})
        return await ctx.call(refund, order, 4900 - fee, f"Sorry {MARKUP}")

    return flow


def printed(report):
    return "\n".join(map(str, replay_view(report, everything=False)))


def marks(part):
    return [part.locator(tag).all_text_contents() for tag in ("del", "ins")]


def test_a_replay_or_a_fork_shows_whole_writes_and_marks_changed_words(host, viewer, page, expect):
    run, address = host.run(desk(), {"order": "A-1"}), viewer()
    first, calls = page.locator("#first"), page.locator("#steps .call > summary")

    def beside(other, run=run):
        page.goto(f"{address}diff?a={run.id}&b={other.id}")
        assert not any(words in page.inner_text("main") for words in ("null", "no such call"))
        assert page.locator("main img").count() == 0

    beside(added := host.replay(run.id, desk(tells=True)))
    expect(first.locator(".tool")).to_have_text(["pay", "tell"])
    expect(first.locator("ins")).to_contain_text("ann@example.com")
    expect(first.locator("ins")).to_contain_text("About A-1")
    assert first.locator("ins").inner_text().count("<img src=x") == 2
    expect(calls).to_contain_text(["model", "tell write asked for, and not sent", "not reached"])
    assert 'replayed call: tell(to="ann@example.com", body={"<img' in printed(added)

    fork = host.fork(run.id, desk(fee=100))
    assert fork.failure.code == "resume.diverged"
    for changed in (host.replay(run.id, desk(fee=100)), fork):
        beside(changed)
        assert marks(first) == marks(page.locator("#steps .call[open]")) == [["4900"], ["4800"]]
        for argument in ('"till": "main"', '"order": "A-1"', "Sorry <img"):
            expect(first.locator(".marked")).to_contain_text(argument)
    beside(host.replay(run.id, desk(till="spare")))
    assert marks(first) == [["main"], ["spare"]]

    beside(reworded := host.replay(run.id, desk(tone="firm")))
    assert printed(reworded).count("Be kind.") == printed(reworded).count("Be firm.") == 2
    assert marks(first) == marks(page.locator("#steps .call[open]")) == [["kind"], ["firm"]]
    expect(first.locator("ins")).to_be_in_viewport()
    expect(first.locator("del")).to_have_css("text-decoration-line", "line-through")
    expect(first.locator("ins")).to_have_css("text-decoration-line", "underline")
    assert all(f"Be {tone}." in first.locator(".reason").inner_text() for tone in ("kind", "firm"))
    first.get_by_text("Replayed, in full").click()
    assert first.locator("details[open] pre").inner_text() == f'"{RULES} Be firm. {RULES}"'
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert len({title.bounding_box()["x"] for title in first.locator(".titles h4").all()}) == 1

    beside(host.run(desk(tone="firm", fee=1, tells=True), {"order": "A-1"}))
    assert marks(first) == [["kind"], ["firm"]]
    expect(page.locator("#writes .tool")).to_have_text(["pay", "pay", "tell"])
    expect(page.locator("#writes ins")).to_contain_text(["4899", "ann@example.com"])

    page.get_by_role("link", name="Raw arguments").nth(1).click()
    expect(page.locator("main")).to_contain_text(f"Be firm. {RULES}")

    hidden = host.run(desk(visibility="secret"), {"order": "B-2"})
    beside(host.replay(hidden.id, desk(visibility="secret", tells=True)), hidden)
    assert not any(text in page.content() for text in ("ann@example.com", "4900", "Rule 1 "))
    gone = host.run(desk(), {"order": "Order C"})
    replay = host.replay(gone.id, desk(tells=True))
    host.erase(run_id=gone.id, by="ops")
    beside(replay, gone)
    assert "Order C" not in page.content()
    expect(first).to_contain_text("First divergence")


def test_an_experiment_has_a_page_while_it_goes_and_once_it_has_ended(host, viewer, page, expect):
    runs = [host.run(desk(), {"order": order}) for order in ("A-1", "B-2")]
    address, asked, go_on = viewer(), threading.Event(), threading.Event()

    def think(order):
        if order == "A-1":
            asked.set()
            assert go_on.wait(50)
        return order

    options = {"budget": BUDGET, "samples": 1, "concurrency": 1}
    with ThreadPoolExecutor() as threads:
        flow = desk(fee=100, till="spare", think=think)
        going = threads.submit(host.experiment, flow, experiment_id="fee", **options)
        try:
            assert asked.wait(50)
            page.goto(f"{address}experiment?id=fee")
            expect(page.locator("h1")).to_contain_text("running 2 runs: 1 changed, 1 inconclusive")
            expect(page.locator(".headline")).to_contain_text("It is still going")
        finally:
            go_on.set()
        assert not going.result().running
    expect(page.locator("h1")).to_have_text("2 runs: 2 changed")
    example = page.locator(".example").last
    assert marks(example) == [["main", "4900"], ["spare", "4800"]]
    expect(example.locator(".marked")).to_contain_text('"note": "Sorry <img')
    example.get_by_role("link", name="Side by side").click()
    expect(page.locator(".heads .id")).to_have_text([runs[0].id, "fee.2.1"])
    expect(page.locator("#steps ins")).to_contain_text(["4800"])

    host.experiment(desk(tells=True), experiment_id="v1.2.3", **options)
    page.goto(f"{address}experiments")
    expect(page.locator(".experiments li")).to_contain_text(["desk v1.2.3 2 runs", "desk fee"])
    page.get_by_role("link", name="v1.2.3").click()
    expect(page.locator(".example ins").first).to_contain_text("ann@example.com")
    assert page.locator("main img").count() == 0
    page.get_by_role("link", name="sample 1: changed").first.click()
    assert page.url.endswith("run?id=v1.2.3.1.1")

    page.goto(f"{address}experiments?before=v1.2.3")
    expect(page.locator(".experiments .id")).to_have_text(["fee"])
    refused = {"experiment?id=none": 404, "experiment": 404, "experiments?before=none": 404}
    for query, status in (refused | {f"experiment?id={runs[0].id}": 400}).items():
        assert page.request.get(address + query).status == status, query
    assert [each.id for each in host.experiments(limit=1)] == ["v1.2.3"]
    assert host.experiments(tenant="another") == []


def test_a_fork_that_went_on_no_longer_has_the_call_at_which_it_had_stopped(host):
    fees = [0]

    @af.tool(effect="write")
    async def pay(cents: int) -> None: ...

    flow = af.Flow("pays")

    @flow.step(tools=[pay])
    async def settle(ctx: af.Context) -> None:
        await ctx.call(pay, 4900 - fees[-1])
        raise LookupError("It fails, so that nothing but its new start clears the call")

    run = host.run(flow)
    fees.append(100)
    fork = host.fork(run.id, flow)
    [call] = host.diff(run.id, fork.id).stopped_at[fork.id]
    assert (call.tool, call.arguments) == ("pay", {"cents": 4800})
    fees.pop()
    assert host.resume(fork.id, flow).status == "failed"
    diff = host.diff(run.id, fork.id)
    assert (diff.first, diff.stopped_at[fork.id]) == (None, ())
    assert host.audit().ok
