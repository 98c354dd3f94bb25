import json
import shutil
from datetime import UTC, datetime

import anyio
import pytest

import affidavit as af
from affidavit.storage.local.store import FolderStore
from affidavit.storage.maintenance import Erasure, OneRun
from affidavit.storage.protocols import ERASED
from tests.storage.either import opened, sql
from tests.storage.records import Crash, FaultyDisk, Run, abandon, payload, refused

pytestmark = pytest.mark.anyio
GONE = af.Withheld("erased")


async def test_erasure_scrubs_a_run_and_its_replay_and_spares_the_rest(store, echo, words, traces):
    private, shared = words(), words()
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(echo, {"words": [*shared, *private]})
        kept = await runtime.run(echo, {"words": shared})
        replay = await runtime.replay(run.id, echo)
        anchor = (await runtime.audit()).head
        assert traces(store, private, closed=False) == private
        report = await runtime.erase(run_id=run.id, by="ops")
        assert traces(store, private, closed=False) == []
        assert report.runs == (run.id, replay.id)
        assert report.bytes > sum(map(len, private))
        assert (await runtime.get(run.id)).outputs == {"said": GONE}
        assert [(r.status, r.outputs["said"]) for r in await runtime.runs()] == [
            ("accepted", [*shared, "!"]),
            ("accepted", GONE),
        ]
        assert (await runtime.replay(run.id, echo)).verdict == "non_certifiable"
        assert (await runtime.replay(kept.id, echo)).verdict == "acceptable"
        assert (await runtime.audit(anchor)).problems == ()
        assert (await runtime.erase(run_id=run.id, by="ops")).runs == ()
        erasures = await runtime.sql("SELECT erased_by, runs FROM erasures")
        assert erasures.rows == (("ops", [run.id, replay.id]),)
    assert traces(store, private + shared) == shared
    async with af.open_runtime(store) as runtime:
        await runtime.erase(everything=True, by="ops")
        assert (await runtime.audit(anchor)).problems == ()
    assert traces(store, shared) == []
    assert sql(store, "SELECT count(*) FROM payloads") == [(0,)]


async def test_erased_bytes_can_be_stored_again(runtime, echo, words):
    inputs = {"words": words()}
    first = await runtime.run(echo, inputs)
    await runtime.erase(everything=True, by="ops")
    assert (await runtime.get(first.id)).outputs == {"said": GONE}
    again = await runtime.run(echo, inputs)
    assert again.outputs == first.outputs
    assert (await runtime.replay(again.id, echo)).verdict == "acceptable"
    assert (await runtime.audit()).problems == ()


async def test_open_and_recent_runs_are_left_alone(runtime, echo, pay, sent, words):
    inputs = {"words": words()}
    waiting = await runtime.run(pay, inputs)
    old = await runtime.run(echo, inputs)
    cutoff = datetime.now(UTC)
    recent = await runtime.run(echo, {"words": ["recent"]})
    with refused("run.open", waiting.id):
        await runtime.erase(run_id=waiting.id, by="ops")
    for choice in ({}, {"before": datetime.now()}, {"run_id": old.id, "everything": True}):
        with refused("option.invalid"):
            await runtime.erase(**choice, by="ops")
    report = await runtime.erase(before=cutoff, by="ops")
    assert (report.runs, report.left_open) == ((old.id,), 1)
    assert (await runtime.get(recent.id)).outputs == recent.outputs
    await runtime.approve(waiting.id, by="ops")
    assert (await runtime.resume(waiting.id, pay)).status == "accepted"
    assert sent == [inputs["words"]]
    assert (await runtime.audit()).problems == ()


async def test_an_erased_run_cannot_be_forked(runtime, pay, sent):
    run = await runtime.run(pay, {"words": ["a"]})
    await runtime.approve(run.id, by="ops")
    await runtime.resume(run.id, pay)
    await runtime.erase(run_id=run.id, by="ops")
    with pytest.raises(af.Refusal, match="erased"):
        await runtime.fork(run.id, pay, inputs={"words": ["a"]})
    assert sent == [["a"]]


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_a_payload_whose_event_is_on_its_way_outlives_an_erasure(runtime, words):
    guarding, erased, flow = anyio.Event(), anyio.Event(), af.Flow("slow")
    private = words()

    @af.tool(effect="read")
    async def look(text: list[str]) -> int:
        return len(text)

    @flow.guard(tools=[look])
    async def slow(call: af.Call, calls: af.Calls) -> bool:
        guarding.set()
        await erased.wait()
        return True

    @flow.step(tools=[look])
    async def looked() -> int:
        return await look(private)

    run = await runtime.start(flow)
    await guarding.wait()
    report = await runtime.erase(everything=True, by="ops")
    erased.set()
    assert (report.bytes, report.left_open) == (0, 1)
    assert (await runtime.wait(run.id)).status == "accepted"
    assert (await runtime.audit()).problems == ()
    assert (await runtime.trace(run.id)).steps[0].calls[0].arguments == {"text": private}


async def test_erasure_reaches_a_payload_store_and_is_refused_without_it(
    tmp_path, store, echo, words, traces
):
    private, blobs = words(), af.FolderPayloadStore(tmp_path / "blobs")
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        await runtime.run(echo, {"words": private})
    async with af.open_runtime(store) as runtime:
        with refused("payload.missing", "payload_store"):
            await runtime.erase(everything=True, by="ops")
    assert traces(tmp_path / "blobs", private) == private
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        await runtime.erase(everything=True, by="ops")
        assert (await runtime.audit()).problems == ()
    assert traces(tmp_path, private) == []


def sealed(store, run_id, value):
    run = Run(run_id)
    store.write([run.started()], [])
    output = run.step(store, value)
    store.write([run.event("run.sealed", status="accepted")], [])
    store.sync()
    return output


def erase(store, run_id):
    return store.erase(Erasure("acme", OneRun(run_id), "ops", 1))


@pytest.mark.slow
def test_a_crash_at_any_point_erases_all_or_nothing(tmp_path, words, traces):
    private, outcomes = words(), []
    with opened(tmp_path / "seed") as store:
        gone, kept = sealed(store, "gone", private), sealed(store, "kept", words())
    while "finished" not in outcomes:
        path = shutil.copytree(tmp_path / "seed", tmp_path / str(len(outcomes)))
        store = FolderStore.open(path, disk=(disk := FaultyDisk()))
        late = sealed(store, "late", "in the journal only")
        disk.fail(Crash, at=len(outcomes) + 1, named="fdatasync rename remove commit checkpoint")
        try:
            erase(store, "gone")
            outcome = "finished"
        except Crash:
            outcome = None
        abandon(store, disk)
        with opened(path) as store:
            assert store.audit(None).problems == ()
            read = store.payloads("acme", [gone.ref, kept.ref, late.ref])
        erased = read.pop(gone.ref) == ERASED
        assert read == {kept.ref: kept.data, late.ref: late.data}
        assert traces(path, private) == ([] if erased else private)
        assert {file.name for file in path.iterdir()} == {"store.duckdb", "head", "payloads"}
        outcomes.append(outcome or ("erased" if erased else "kept"))
    assert set(outcomes) == {"kept", "erased", "finished"}


@pytest.mark.folder_only
def test_erasure_frees_the_space_and_keeps_the_users_tables(store, words):
    with opened(store) as record:
        sealed(record, "big", [words()[1] for _ in range(2_000)])
        record.write([], [("acme", payload("of no run"))], sync=True)
    sql(store, "CREATE TABLE mine AS SELECT 7 AS n")
    before = (store / "store.duckdb").stat().st_size
    with opened(store) as record:
        erase(record, "big")
    assert (store / "store.duckdb").stat().st_size < before / 4
    assert sql(store, "SELECT n, (SELECT count(*) FROM payloads) FROM mine") == [(7, 0)]


FORGERIES = {
    "INSERT INTO tombstones VALUES ('acme', 1, {kept}); {delete}": "erasure 1 were changed",
    "INSERT INTO tombstones VALUES ('acme', 2, {kept}); {delete}": "not on record",
    "DELETE FROM payloads WHERE ref = {again}": "of run again needs it",
    "DELETE FROM tombstones": "erasure 1 were changed",
    "UPDATE events SET body = replace(body, 'ops', 'eve')": "(store.erased)",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_erasure_fails_the_audit(store, forgery):
    with opened(store) as record:
        sealed(record, "gone", "twice")
        kept = sealed(record, "kept", "once")
        erase(record, "gone")
        again = sealed(record, "again", "twice")
        assert record.audit(None, None).ok
    delete = f"DELETE FROM payloads WHERE ref = '{kept.ref}'"
    sql(store, forgery.format(kept=repr(kept.ref), again=repr(again.ref), delete=delete))
    with opened(store) as record:
        assert FORGERIES[forgery] in json.dumps(record.audit(None, None).problems)


async def test_a_payload_outlives_an_erasure_by_a_holder_that_then_leaves(store, echo, words):
    guarding, left, flow = anyio.Event(), anyio.Event(), af.Flow("slow")
    private = words()

    @af.tool(effect="write")
    async def send(text: list[str]) -> None: ...

    @flow.guard(tools=[send])
    async def slow(call: af.Call, calls: af.Calls) -> bool:
        guarding.set()
        await left.wait()
        return call.arguments == {"text": private}

    @flow.step(tools=[send])
    async def sent() -> None:
        await send(private)

    async def hold(task_status):
        async with af.open_runtime(store) as holder:
            task_status.started()
            await guarding.wait()
            await runtime.run(echo, {"words": private})
            assert (await holder.erase(everything=True, by="ops")).payloads
        left.set()

    async with anyio.create_task_group() as tasks:
        await tasks.start(hold)
        async with af.open_runtime(store) as runtime:
            run = await runtime.run(flow)
            assert (run.status, (await runtime.audit()).problems) == ("accepted", ())
            assert (await runtime.trace(run.id)).steps[0].calls[0].arguments == {"text": private}


async def test_a_run_that_an_open_run_reads_from_is_left_alone(runtime, echo, tmp_path):
    source, flow = await runtime.run(echo, {"words": ["kept"]}), af.Flow("reader")

    @flow.step
    async def reading(ctx: af.Context) -> list[str]:
        artifact = await ctx.load(f"{source.id}~said")
        await ctx.ask("go on?")
        return artifact.payload

    run = await runtime.run(flow)
    await runtime.archive(tmp_path / "archive")
    report = await runtime.erase(everything=True, by="ops", archive=tmp_path / "archive")
    assert (report.runs, report.left_open) == ((), 2)
    assert [(left.run_id, left.held_by) for left in report.left] == [
        (source.id, (run.id,)),
        (run.id, ()),
    ]
    await runtime.answer(run.id, "yes", by="ops")
    assert (await runtime.resume(run.id, flow)).outputs["reading"] == ["kept", "!"]
    assert len((await runtime.erase(everything=True, by="ops")).runs) == 2


async def test_a_drop_leaves_what_an_open_run_needs(runtime, echo, pay, sent, words, tmp_path):
    inputs = {"words": words()}
    await runtime.run(echo, inputs)
    waiting = await runtime.run(pay, inputs)
    await runtime.archive(tmp_path / "archive", drop=True, by="ops")
    assert [run.id for run in await runtime.runs()] == [waiting.id]
    assert (await runtime.audit()).problems == ()
    await runtime.approve(waiting.id, by="ops")
    assert (await runtime.resume(waiting.id, pay)).status == "accepted"
    assert sent == [inputs["words"]]
