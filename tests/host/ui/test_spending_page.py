"""Spending in real Chromium, as a loopback provider reported it, against the same sums in SQL."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import affidavit as af
from affidavit.contracts.phrases import dollars
from affidavit.integrations.prices import Price
from affidavit.ui.pages.spending import DEAREST
from tests.host.integrations.clients.provider import ASK, Reply, serving
from tests.host.ui import flows

PRICES = {"big": Price(input="30", output="60"), flows.MARKUP: Price(input="1", output="2")}


def support(client, name):
    @af.tool(effect="write", approval=True, reserve=af.Cost(usd="0.02"))
    async def refund() -> None:
        pass

    flow = af.Flow(name)

    @flow.step(tools=[client, refund])
    async def reply(model: str, refunds: bool) -> None:
        await client.chat.completions.create(model=model, messages=ASK, max_tokens=50)
        if refunds:
            await refund()

    return flow


@pytest.fixture
def middle(store):
    """Fills the store. One run starts before the time that it gives, and pays after it."""
    with serving() as provider, af.open_sync_runtime(store, backend="asyncio") as host:
        client = provider.openai(prices=PRICES)
        chat, other = (
            support(client, "Support chat"),
            support(client, flows.MARKUP.replace("/", "")),
        )
        daily = af.Quota("daily", usd="1", tokens=10**6, period="day", per="customer")
        host.set_quota(daily, by="ops")
        host.set_quota(af.Quota(flows.MARKUP, calls=99, where={"customer": "ana"}), by="ops")

        def run(flow, model, customer, refunds=False):
            provider.script.append(Reply(usage={"prompt_tokens": 20 + len(provider.requests)}))
            labels = {"customer": customer} if customer else {}
            return host.run(flow, {"model": model, "refunds": refunds}, labels=labels)

        run(chat, "big", "ana")
        early = run(chat, flows.MARKUP, flows.MARKUP, refunds=True)
        middle = datetime.now(UTC)
        host.approve(early.id, by="ops")
        host.resume(early.id, chat)
        assert run(chat, "big", "ana", refunds=True).status == "waiting"
        run(other, "big", None)
        host.remove_quota("daily", by="ops")
        assert run(other, "unpriced", "bo").spent.estimated
        host.set_quota(daily, by="ops")
        run(chat, "big", "bo")
    return middle


def rows(page):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return {row[0]: row[2:] for row in page.locator(".sums tbody tr").evaluate_all(cells)}


def in_sql(host, column, where="true", none=None):
    query = f"""
        SELECT {column}, count(*), sum(tokens), sum(usd), bool_or(estimated)
        FROM charges WHERE executed AND {where} GROUP BY 1
    """
    return {
        key or none: [f"{calls:,}", f"{tokens:,}", "~" * guessed + dollars(Decimal(usd))]
        for key, calls, tokens, usd, guessed in host.sql(query).rows
    }


def test_every_figure_is_that_of_sql_and_leads_to_its_runs(middle, page, expect, viewer, host):
    url, since = viewer(), f"sent_at >= '{middle:%Y-%m-%d %H:%M:%S.%f}'"
    page.goto(url)
    page.get_by_role("link", name="Spending").click()
    assert rows(page) == in_sql(host, "flow")
    expect(page.locator("#spent")).to_contain_text("~ includes estimates")
    page.goto(f"{url}spending?since={middle:%Y-%m-%dT%H:%M:%S.%f}")
    for tab in "flow", "tool", "model", "customer":
        column = "labels['customer']" if tab == "customer" else tab
        page.get_by_label("Group by").get_by_role("link", name=tab).click()
        expect(page.locator(".sums th").first).to_have_text(tab.capitalize())
        groups = rows(page)
        assert groups == in_sql(host, column, since, f"no {tab}")
        assert page.locator("#planted, img, main script").count() == 0
        for number, (key, figures) in enumerate(groups.items()):
            page.locator(".sums tbody a").nth(number).click()
            expect(page.locator("h1")).to_contain_text(key)
            quoted = key.replace("'", "''")
            of_key = f"coalesce({column}, 'no {tab}') = '{quoted}'"
            assert rows(page) == in_sql(host, "run_id", f"{since} AND {of_key}")
            expect(page.locator(".sums tfoot .number")).to_have_text(figures)
            page.go_back()

    daily = page.locator(".quota", has_text="daily")
    [spent] = in_sql(host, "1", "model = 'big' AND labels['customer'] = 'bo'").values()
    expect(daily.locator(".use")).to_have_text([f"{spent[2]} of $1.00", re.compile("1,000,000")])
    expect(page.locator(".quota", has_text=flows.MARKUP)).to_contain_text("of 99 calls")
    daily.get_by_role("link", name="bo").click()
    expect(page.locator(".sums tfoot .number")).to_have_text(spent)
    page.locator(".sums tbody a").click()
    expect(page.locator("#status")).to_contain_text("accepted")

    @af.tool(effect="model", reserve=af.Cost(tokens=5, usd="0.25"))
    def guess() -> None: ...

    flow = af.Flow("guessing")
    flow.step(lambda: guess(), id="reply", tools=[guess])
    host.run(flow, labels={"customer": "cy"})
    page.goto(f"{url}spending")
    expect(daily.locator(".use")).to_have_text(
        [re.compile(s) for s in ("^~", "^~5", r"^\$", r"^\d")]
    )


def test_the_chart_counts_the_runs_of_the_list_open_ones_too(middle, page, expect, viewer, host):
    url, later = viewer(), host.runs(since=middle)
    page.goto(f"{url}?since={middle:%Y-%m-%dT%H:%M:%S.%f}")
    expect(page.locator("table.runs tbody tr")).to_have_count(len(later))
    [[*_, usd]] = in_sql(host, "1", f"run_id IN {tuple(run.id for run in later)}").values()
    expect(page.locator("#activity figcaption b")).to_have_text(
        ["4 runs started", f"They have spent {usd}"]
    )
    assert usd.startswith("~")
    expect(page.locator("#activity .legend")).to_contain_text("1 waiting")

    page.get_by_role("link", name="Clear").click()
    page.get_by_label("Flow").fill("  support   CHAT ")
    page.get_by_label("Label").fill("Customer = ana")
    page.get_by_label("Started from").fill(f"{middle - timedelta(days=1):%Y-%m-%dT%H:%M}")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("table.runs tbody tr")).to_have_count(2)
    expect(page.get_by_label("Flow")).to_have_value("Support chat")


def test_an_allowance_that_is_not_among_the_dearest_is_marked_too(page, expect, viewer, host):
    one = af.Cost(usd="1", tokens=0)

    @af.tool(effect="model", reserve=one, cost=lambda _: one)
    async def dear() -> None: ...

    @af.tool(effect="model", reserve=af.Cost(usd="0.01", tokens=5))
    async def guess() -> None: ...

    flow = af.Flow("mixed")

    @flow.step(tools=[dear, guess])
    async def reply(is_dear: bool) -> None:
        await (dear if is_dear else guess)()

    host.set_quota(af.Quota("tokens", tokens=10, per="customer"), by="ops")
    host.run(flow, {"is_dear": False}, labels={"customer": "cheap"})
    for number in range(DEAREST):
        host.run(flow, {"is_dear": True}, labels={"customer": f"c{number}"})
    page.goto(f"{viewer()}spending")
    expect(page.locator(".quota .use")).to_have_text(["~5 of 10 tokens", *["0 of 10 tokens"] * 4])
