"""Every page of the viewer over loopback, in a month's store of 100,000 runs, of either kind."""

import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from subprocess import DEVNULL, PIPE
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

from apart import apart
from database import Schema, server, store_in

import affidavit as af
from affidavit.contracts.payloads import Payload, refs_in
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.contracts.record.ledger import dollars, usd_units
from affidavit.storage.local.store import FolderStore
from limits import Figure
from limits.history import RUNS_IN_A_COMMIT, id_of, together

RUNS = 100_000
WAITING_SHARE = 10
"""One run in so many waits for an approval."""
CUSTOMERS = 5_000
DAYS = 30
LIMIT_MS = 200
TRIED = 100
PAGES = {
    "the list": "",
    "the list, halfway down": "?before={middle}",
    "the list of waiting runs": "?status=waiting",
    "the list of one flow": "?flow=research",
    "the list of one session": "?session={session}",
    "the list of one customer": "?label=customer=c42",
    "the list, no run has the status": "?status=cancelled",
    "the list, no run has the flow": "?flow=nothing",
    "the list, no run has the label": "?label=customer=nobody",
    "the charts": "activity",
    "the charts of one plan": "activity?label=plan=pro",
    "the inbox": "inbox",
    "the inbox, halfway down": "inbox?offset={half_of_inbox}",
    **{
        f"spending by {by}{period}": f"spending?by={by}{since}"
        for by in ("flow", "tool", "model", "label:customer")
        for period, since in (("", ""), (", for a week", "&since={week_ago}"))
    },
    "the runs that used one tool": "spending?by=tool&key=think",
    "the runs of one flow, by cost": "spending?by=flow&key=support",
    "one run": "run?id={middle}",
    "one session": "session?id={session}",
    "one artifact": "artifact?id={middle}~reply",
    "two runs side by side": "diff?a={middle}&b={next}",
    "the experiments": "experiments",
    f"an experiment on {TRIED} runs": "experiment?id=trial",
}

_COST, _ORDER = "0.00271828", "order-0000000"
"""Each copy of a run has other costs, and its own order in its payloads."""


def _priced(model):
    return {
        "effect": "model",
        "reserve": af.Cost(tokens=4_000, usd="0.05", model=model),
        "cost": lambda _: af.Cost(tokens=1_200, usd=_COST, model=model),
    }


@af.tool(**_priced("large-1"))
async def think(prompt: str) -> str:
    return f"An answer to: {prompt}"


@af.tool(**_priced("small-1"))
async def summarize(text: str) -> str:
    return text[:60]


@af.tool(effect="read", reserve=af.Cost(usd="0.002"))
async def search(query: str) -> list[str]:
    return [f"A page about {query}"]


@af.tool(effect="read")
async def look_up(order: str) -> dict[str, str | int]:
    return {"order": order, "cents": 4_200}


@af.tool(effect="write", approval=True)
async def refund(order: str, cents: int) -> None: ...


support, research, refunds = af.Flow("support"), af.Flow("research"), af.Flow("refunds")


@support.step(tools=[think, look_up, search])
async def reply(ctx: af.Context) -> str:
    order = await look_up(_ORDER)
    pages = await search(await think(f"Where is {order}?"))
    await ctx.session.append({"role": "assistant", "content": (answer := await think(pages[0]))})
    return answer


@research.step(tools=[think, search, summarize])
async def report() -> str:
    pages = await search(await think(f"{_ORDER}: what is there to search for?"))
    return await think(await summarize(pages[0]))


@refunds.step(tools=[think, look_up, refund])
async def refunded() -> None:
    order = await look_up(_ORDER)
    await think(f"Is {order} to be refunded?")
    await refund(**order)


def _originals(place):
    """Real runs, by flow, for copies to be made of."""
    labels = {"customer": "CUSTOMER", "plan": "PLAN"}
    with af.open_sync_runtime(place) as runtime:
        runtime.set_quota(af.Quota("monthly", usd="1000", per="customer", period="month"), by="ops")
        runs = [
            runtime.run(support, labels=labels, session="SESSION"),
            runtime.run(research, labels=labels),
            runtime.run(refunds, labels=labels, session="SESSION"),
        ]
    assert [run.status for run in runs] == ["accepted", "accepted", "waiting"]
    return {run.flow: run.id for run in runs}


def _with_payloads(store, run_id):
    """A run's entries, and those of its payloads that name its order."""
    entries = store.entries("default", run_id)
    refs = {ref for entry in entries for ref in refs_in(entry.body)}
    found = store.payloads("default", refs, missing_ok=False, mark_erased=False)
    return entries, {ref: data for ref, data in found.items() if _ORDER.encode() in data}


def _copy(original, run_id, start_us, words, draw):
    entries, payloads, link, extra_usd = [], {}, "", 0
    for ref, data in original[1].items():
        payloads[ref] = Payload.of(data.replace(_ORDER.encode(), words[_ORDER].encode()))
    words = words | {ref: payload.ref for ref, payload in payloads.items()}
    for tenant, _, seq, _, kind, body, _ in original[0]:
        if kind == "call.receipt" and _COST in body:
            usd = Decimal(draw.randrange(1_000, 9_999)) / 10**6
            body, extra_usd = body.replace(_COST, str(usd)), extra_usd + usd - Decimal(_COST)
        elif kind == "run.sealed":
            usd = json.loads(body)["totals"]["usd"]
            body = body.replace(f'"{usd}"', f'"{dollars(usd_units(Decimal(usd) + extra_usd))}"')
        for word, own in words.items():
            body = body.replace(word, own)
        columns = tenant, run_id, seq, start_us + seq * 500_000, kind, body
        entries.append(Entry(*columns, link := entry_hash(link, *columns)))
    return entries, [("default", payload) for payload in payloads.values()]


def _copies(originals, runs):
    """Of ten runs, three are research. The rest are one session, which ends in a refund."""
    draw, first_us = random.Random(0), time.time_ns() // 1000 - DAYS * 86_400 * 10**6
    for number in range(runs):
        session, turn = divmod(number, WAITING_SHARE)
        original = originals["support" if turn < 6 else "research" if turn < 9 else "refunds"]
        customer = session % CUSTOMERS if turn < 6 else draw.randrange(CUSTOMERS)
        words = {
            _ORDER: f"order-{number + 1:07}",
            "CUSTOMER": f"c{customer}",
            "PLAN": "free" if customer % 4 else "pro",
            "SESSION": f"chat-{session}",
            '"number":0': f'"number":{turn}',
        }
        start_us = first_us + number * (DAYS * 86_400 - 60) * 10**6 // runs
        yield _copy(original, id_of(number), start_us, words, draw)


def fill(place, runs):
    """Copies go straight to the store, which is ten times as fast as running each."""
    from tests.postgres.stores import opened_host

    run_ids, is_folder = _originals(place), isinstance(place, Path)
    with closing(FolderStore.open(place)) if is_folder else opened_host(place) as store:
        copies = _copies({flow: _with_payloads(store, id) for flow, id in run_ids.items()}, runs)
        for _ in range(0, runs, RUNS_IN_A_COMMIT):
            entries, payloads = together(copies)
            for run in () if is_folder else {entry[:2] for entry in entries}:
                store.locks.release(run)  # With the commit, as a host does at a run's end.
            store.write(entries, payloads)
    with af.open_sync_runtime(place) as runtime:  # A copy that was refused would be quick to show.
        assert not any(run.failure for run in runtime.runs(limit=WAITING_SHARE))
        assert runtime.request_count() == runs // WAITING_SHARE + 1
        budget = af.Budget(usd="100")
        runtime.experiment(research, budget=budget, limit=TRIED, experiment_id="trial")


def _milliseconds(address):
    began = time.perf_counter()
    with build_opener(ProxyHandler({})).open(address) as page:
        page.read()
    return (time.perf_counter() - began) * 1000


def timed_pages(place, runs, kind):
    """Each page has a viewer of its own, so that its first load is the first since opening."""
    week_ago = datetime.now(UTC) - timedelta(days=7)
    names = {
        "middle": id_of(runs // 2),
        "next": id_of(runs // 2 + 1),
        "session": f"chat-{runs // 2 // WAITING_SHARE}",
        "half_of_inbox": runs // WAITING_SHARE // 2,
        "week_ago": quote(f"{week_ago:%Y-%m-%dT%H:%M}"),
    }
    command = [sys.executable, "-m", "affidavit", "ui", "--json", "--port", "0", "--store", place]
    for what, page in PAGES.items():
        with subprocess.Popen(command, stdout=PIPE, stderr=DEVNULL, text=True) as viewer:
            try:
                url = json.loads("".join(takewhile("}\n".__ne__, viewer.stdout)) + "}")["url"]
                first, *later = [_milliseconds(url + page.format(**names)) for _ in range(6)]
            finally:
                viewer.terminate()
        yield Figure(f"{runs:,} in {kind}: {what}, first", first, "ms", LIMIT_MS)
        yield Figure(f"{runs:,} in {kind}: {what}", statistics.median(later), "ms", LIMIT_MS)


def many_runs(share, folder, options):
    runs = round(RUNS * share)
    apart(fill, folder / "store", runs)
    yield from timed_pages(folder / "store", runs, "a folder")
    with server(options.postgres) as url, Schema(url) as schema:
        apart(fill, store_in(schema), runs)
        # As autovacuum would have, in the month that these runs stand for.
        tables = schema.execute(
            f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema.name}'"
        )
        schema.execute(f"VACUUM ANALYZE {', '.join(f'{schema.name}.{name}' for (name,) in tables)}")
        yield from timed_pages(store_in(schema), runs, "PostgreSQL")
