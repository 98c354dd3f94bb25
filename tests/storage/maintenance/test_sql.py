import anyio
import pytest

import affidavit as af
from tests.storage.records import refused

pytestmark = pytest.mark.anyio
ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000)"


async def test_a_query_sees_the_views_of_a_live_store(runtime, echo):
    run = await runtime.run(echo, {"words": ["a"]})
    result = await runtime.sql("SELECT run_id, status FROM runs;")
    assert (result.columns, result.rows) == (("run_id", "status"), ((run.id, "accepted"),))
    names = " ".join(name for (name,) in (await runtime.sql("SHOW TABLES")).rows)
    assert names == "artifacts calls charges erasures events evidence findings replays runs steps"


async def test_a_query_changes_nothing_and_reaches_no_file(runtime, tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    for query in (
        f"FROM read_csv('{tmp_path}/a.csv')",
        f"EXPLAIN ANALYZE COPY events TO '{tmp_path}/b.csv'",
        "SET enable_external_access = true",
        "DELETE FROM events",
        "SELECT 1; SELECT 2",
        "FROM payloads",
        "SELEC",
        "",
        "SELECT '\udc80'",
    ):
        with refused("sql.invalid"):
            await runtime.sql(query)
    assert not (tmp_path / "b.csv").exists()
    assert (await runtime.sql("SELECT current_setting('lock_configuration')")).rows == ((True,),)


async def test_a_query_past_a_limit_is_refused(runtime):
    assert len((await runtime.sql("FROM range(3)", max_rows=3)).rows) == 3
    with refused("sql.limit", "3 rows"):
        await runtime.sql("FROM range(1_000_000_000_000)", max_rows=3)
    with refused("sql.limit", "0.1 seconds"):
        await runtime.sql(ENDLESS, timeout_seconds=0.1)


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_runs_go_on_beside_a_query_and_cancelling_stops_it(runtime, echo):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.sql, ENDLESS)
        for _ in range(30):
            assert (await runtime.run(echo, {"words": []})).status == "accepted"
        tasks.cancel_scope.cancel()


async def test_the_views_agree_with_the_runtime_on_artifacts_and_evidence(runtime, echo):
    flow = af.Flow("notes")

    @flow.step
    async def noted(goal: str, ctx: af.Context) -> int:
        draft = await ctx.artifact({"goal": goal}, name="draft", visibility="flow")
        final = await ctx.artifact("done", revises=draft)
        await ctx.evidence("review", passed=True, artifacts=[final])
        await ctx.evidence("guess", passed=False, deterministic=False, blocking=False)
        await ctx.run(echo, {"words": []})
        return 1

    run = await runtime.run(flow, {"goal": "ship"})
    await runtime.replay(run.id, flow)
    for view, own_id, shared, count in (
        ("artifacts", "artifact_id", "name scope step schema visibility revises size_bytes", 6),
        ("evidence", "evidence_id", "step kind passed deterministic", 2),
    ):
        names, records = shared.split(), await getattr(runtime, view)(run.id)
        result = await runtime.sql(f"SELECT {own_id}, {', '.join(names)} FROM {view} ORDER BY seq")
        assert list(result.rows) == [(r.id, *(getattr(r, n) for n in names)) for r in records]
        assert len(records) == count


async def test_a_query_with_no_temporary_folder_is_refused(runtime, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(af.Refusal) as caught:
        patch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
        await runtime.sql("SELECT 1")
    assert caught.value.code == "sql.io"
    assert (await runtime.sql("SELECT 1")).rows == ((1,),)
