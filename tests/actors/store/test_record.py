"""What real runs leave in the store, as a plain DuckDB client reads and edits it."""

import json
import shutil
from decimal import Decimal

import anyio
import duckdb
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

flow = af.Flow("diamond")
payments = []


@af.tool(effect="write", reserve=af.Cost(tokens=3, usd="0.25"))
async def pay(memo: str) -> str:
    payments.append(memo)
    return "private receipt"


@flow.step
async def left(name: str) -> str:
    return name + " left"


@flow.step
async def right(name: str) -> str:
    return name + " right"


@flow.check
def known(left: str) -> bool:
    return left.startswith("private")


@flow.step(tools=[pay])
async def joined(left: str, right: str) -> int:
    return len(await pay("private memo"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    async def record(store):
        async with af.open_runtime(store) as runtime:
            await runtime.run(flow, {"name": "private name"}, run_id="good")
            await runtime.run(flow, {"name": "stranger"}, run_id="bad")
            await runtime.replay("good", flow)

    store = tmp_path_factory.mktemp("original") / "store"
    anyio.run(record, store, backend="trio")
    return store


def sql(store, statement):
    with duckdb.connect(store / "store.duckdb") as connection:
        return connection.execute(statement).fetchall()


def test_the_views_describe_real_runs(original):
    assert sql(original, "SELECT run_id, status, calls, tokens, usd FROM runs ORDER BY 1") == [
        ("bad", "rejected", 0, 0, 0),
        ("good", "accepted", 1, 3, Decimal("0.25")),
    ]
    assert sql(original, "SELECT step, status FROM steps WHERE run_id = 'good' ORDER BY 1") == [
        (step, "finished") for step in ("joined", "left", "right")
    ]
    assert sql(original, "SELECT run_id, step, tool, effect, status FROM calls") == [
        ("good", "joined", "pay", "write", "returned")
    ]
    assert sql(original, "SELECT run_id, rule FROM findings WHERE result <> 'passed'") == [
        ("bad", "known")
    ]
    assert sql(original, "SELECT count(*) FROM artifacts WHERE run_id = 'good'") == [(4,)]
    assert sql(original, "SELECT run_id, verdict FROM replays") == [("good", "acceptable")]


def test_events_hold_no_value_of_the_users(original):
    assert sql(original, "SELECT kind FROM events WHERE body LIKE '%private%'") == []


def test_each_event_names_the_earlier_events_that_caused_it(original):
    rows = sql(original, "SELECT seq, kind, body FROM events WHERE run_id = 'good'")
    bodies = {seq: json.loads(body) for seq, _, body in rows}
    names = {seq: (kind, bodies[seq].get("step", bodies[seq].get("rule"))) for seq, kind, _ in rows}
    causes = {names[seq]: {names[c] for c in body["causes"]} for seq, body in bodies.items()}
    assert all(max(body["causes"]) < seq for seq, body in bodies.items() if seq > 1)
    assert causes["step.started", "right"] == {("run.started", None)}
    assert causes["step.started", "joined"] == {("step.finished", s) for s in ("left", "right")}
    assert causes["check.found", "known"] == {("step.finished", "left")}
    assert causes["call.intent", None] == {("step.started", "joined")}
    assert causes["call.receipt", None] == {("call.intent", None)}


GOOD = "run_id = 'good'"


def holding(text):
    return f"contains(decode(data), '{text}')"


EDITS = {
    "changed event": f"UPDATE events SET body = replace(body, '0.25', '0.01') WHERE {GOOD}",
    "changed time": f"UPDATE events SET at_us = at_us + 1 WHERE {GOOD} AND seq = 3",
    "deleted event": f"DELETE FROM events WHERE {GOOD} AND kind = 'call.intent'",
    "deleted first": f"DELETE FROM events WHERE {GOOD} AND seq = 1",
    "deleted tail": f"DELETE FROM events WHERE {GOOD} AND seq > 2",
    "deleted run": f"DELETE FROM events WHERE {GOOD}",
    "doubled event": f"INSERT INTO events SELECT * FROM events WHERE {GOOD} AND seq = 2",
    "reordered events": f"UPDATE events SET seq = 5 - seq WHERE {GOOD} AND seq IN (2, 3)",
    "changed output": f"UPDATE payloads SET data = '14' WHERE data = '{len('private receipt')}'",
    "changed receipt": f"UPDATE payloads SET data = '\"other\"' WHERE {holding('private receipt')}",
    "swapped payloads": (
        "UPDATE payloads SET data = other.data FROM payloads AS other WHERE payloads.ref <> "
        "other.ref AND decode(payloads.data) SIMILAR TO '.private name (left|right).' AND "
        "decode(other.data) SIMILAR TO '.private name (left|right).'"
    ),
    "deleted arguments": f"DELETE FROM payloads WHERE {holding('private memo')}",
    "deleted input": "DELETE FROM payloads WHERE data = '\"private name\"'",
}


async def status_or_code(call):
    try:
        return (await call).status
    except af.Refusal as refusal:
        return refusal.code


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.folder_only
async def test_an_edit_fails_the_audit_and_the_run_is_never_called_accepted(
    anyio_backend, original, store, edit
):
    shutil.copytree(original, store)
    assert sql(store, EDITS[edit]) > [(0,)]
    async with af.open_runtime(store) as runtime:
        report = await runtime.audit()
        assert not report.ok
        assert any("good" in problem or "sha256:" in problem for problem in report.problems)
        try:
            assert (await runtime.replay("good", flow)).verdict == "non_certifiable"
        except af.Refusal as refusal:
            assert (edit, refusal.code) == ("deleted run", "run.unknown")
        said = {
            "get": await status_or_code(runtime.get("good")),
            "resume": await status_or_code(runtime.resume("good", flow)),
            "run": await status_or_code(runtime.run(flow, {"name": "private name"}, run_id="good")),
        }
        assert "accepted" not in said.values(), said
        assert "bad" in [run.id for run in await runtime.runs()]


@pytest.mark.folder_only
async def test_a_rejected_run_relabelled_as_accepted_is_not_believed(original, store):
    shutil.copytree(original, store)
    sql(store, "UPDATE events SET body = replace(body, 'rejected', 'accepted')")
    async with af.open_runtime(store) as runtime:
        assert any("bad" in problem for problem in (await runtime.audit()).problems)
        assert await status_or_code(runtime.get("bad")) == "record.tampered"
        listed = await runtime.runs(status="accepted")
        assert [run.id for run in listed if run.status == "accepted"] == ["good"]


@pytest.mark.folder_only
async def test_a_tail_moved_to_another_run_does_not_make_a_write_happen_again(original, store):
    shutil.copytree(original, store)
    sql(store, f"UPDATE events SET run_id = 'elsewhere' WHERE {GOOD} AND seq > 1")
    payments.clear()
    async with af.open_runtime(store) as runtime:
        status = await status_or_code(runtime.resume("good", flow))
    assert (payments, status == "accepted") == ([], False)
