from contextlib import nullcontext

import anyio
import pytest

import affidavit as af
from tests.storage.either import opened
from tests.storage.records import refused

pytestmark = pytest.mark.anyio


async def test_no_call_tells_another_tenants_id_from_an_unknown_one(runtime, pay):
    await runtime.run(pay, {"words": ["private"]}, run_id="theirs", tenant="globex")
    calls = [
        runtime.get,
        runtime.trace,
        runtime.wait,
        runtime.find,
        runtime.cancel,
        lambda name: anext(runtime.follow(name)),
        lambda name: runtime.runs(before=name),
        lambda name: runtime.resume(name, pay),
        lambda name: runtime.replay(name, pay),
        lambda name: runtime.fork(name, pay),
        lambda name: runtime.approve(name, by="ops"),
        lambda name: runtime.deny(name, by="ops"),
        lambda name: runtime.answer(name, 1, by="ops"),
        lambda name: runtime.resolve(name, happened=False, by="ops"),
        lambda name: runtime.raise_budget(name, af.Budget(calls=9), by="ops"),
        lambda name: runtime.erase(run_id=name, by="ops"),
        lambda name: runtime.why(f"{name}~words"),
    ]
    for call in calls:
        said = set()
        for name in ("theirs", "nobody"):
            with pytest.raises(af.Refusal) as caught:
                await call(name)
            said.add((caught.value.code, caught.value.message.replace(name, "ID")))
        assert len(said) == 1
    assert await runtime.runs() == []
    audit = await runtime.audit()
    assert (audit.runs, audit.events, audit.payloads) == (0, 0, 0)
    assert (await runtime.get("theirs", tenant="globex")).status == "waiting"


async def test_sql_shows_nothing_of_another_tenant_even_in_the_catalog(runtime, store, echo):
    await runtime.run(echo, {"words": []}, run_id="theirs", tenant="globex")
    await runtime.run(echo, {"words": []}, run_id="ours")
    query = "SELECT count(*), max(position), list(DISTINCT tenant) FROM events"
    [(count, last, tenants)] = (await runtime.sql(query)).rows
    assert (last, tenants) == (count, ["default"])
    assert (await runtime.sql("SELECT estimated_size FROM duckdb_tables()")).rows == ((count,),)
    for source in ("duckdb_databases()", "duckdb_settings()", "pragma_storage_info('events')"):
        seen = repr((await runtime.sql(f"FROM {source}")).rows)
        assert not any(word in seen for word in ("globex", "theirs", str(store)))


async def test_the_same_bytes_are_each_tenants_own(store, echo, words):
    inputs = {"words": words()}
    async with af.open_runtime(store) as runtime:
        theirs = await runtime.run(echo, inputs, tenant="globex")
        await runtime.run(echo, inputs)
        [(ref,)] = (await runtime.sql("SELECT output FROM steps")).rows
        assert (await runtime.erase(everything=True, by="ops")).shared == 0
        assert (await runtime.get(theirs.id, tenant="globex")).outputs == theirs.outputs
        assert (await runtime.sql("FROM erasures", tenant="globex")).rows == ()
        with refused("run.unknown"):
            await runtime.replay("~erasures", echo)
    with opened(store) as record, refused("payload.missing"):
        record.payloads("third", [ref], missing_ok=False, mark_erased=False)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_each_tenant_has_run_ids_of_its_own(runtime, store, tmp_path, pay, sent, elsewhere):
    holding, release = af.Flow("holding"), anyio.Event()
    holding.step(release.wait, id="hold")
    await runtime.start(holding, run_id="order-1", tenant="north")
    async with af.open_runtime(store) if elsewhere else nullcontext(runtime) as other:
        await other.run(pay, {"words": ["south"]}, run_id="order-1", tenant="south")
        assert not await other.runs(status="running", tenant="south")
        await other.approve("order-1", by="ops", tenant="south")
        assert (await other.resume("order-1", pay, tenant="south")).status == "accepted"
        assert (await other.erase(run_id="order-1", by="ops", tenant="south")).runs == ("order-1",)
        await other.archive(tmp_path / "archive", drop=True, by="ops", tenant="south")
        assert (await other.run(pay, {"words": []}, run_id="order-1")).status == "waiting"
    release.set()
    assert (await runtime.wait("order-1", tenant="north")).status == "accepted"
    assert sent == [["south"]] and (await runtime.audit()).ok
