from dataclasses import dataclass

import attrs
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@af.schema("plan", version=2)
@dataclass
class Plan:
    steps: list[str]


def planning(**options):
    flow = af.Flow("planning", **options)

    @flow.step(role="planner")
    async def plan(goal: str, ctx: af.Context) -> Plan:
        draft = await ctx.artifact(Plan([goal]), name="draft", narrative="A first try.")
        await ctx.evidence("lint", passed=True, artifacts=[draft], detail="No warnings.")
        return draft.payload

    @flow.step
    async def count(plan: Plan) -> int:
        return len(plan.steps)

    return flow


building, revising = af.Flow("building"), af.Flow("revising")


@building.step
async def built(plan: Plan) -> str:
    return " ".join(plan.steps)


@revising.step
async def revision(old: str, ctx: af.Context) -> str:
    before = await ctx.load(old, Plan)
    return (await ctx.artifact(Plan([*before.payload.steps, "test"]), revises=before)).id


def one_step(body, **options):
    flow = af.Flow("one", **options)

    @flow.step
    async def work(ctx: af.Context):
        return await body(ctx)

    return flow


async def test_every_input_and_output_is_an_artifact_with_its_sources(runtime):
    run = await runtime.run(planning(), {"goal": "ship"}, run_id="r")
    goal, draft, plan, _ = records = await runtime.artifacts("r")
    assert [(a.name, a.scope, a.producer_role, a.schema, a.schema_version) for a in records] == [
        ("goal", "input", "host", "str", 1),
        ("draft", "working", "planner", "plan", 2),
        ("plan", "output", "planner", "plan", 2),
        ("count", "output", "step", "int", 1),
    ]
    assert (goal.id, plan.id) == ("r~goal", "r~plan")
    assert [a.source_artifact_ids for a in records] == [
        (),
        (goal.id,),
        (goal.id, draft.id),
        (plan.id,),
    ]
    assert {(a.run_id, a.tenant, a.visibility) for a in records} == {("r", "default", "operator")}
    assert all(run.started_at <= a.created_at <= run.ended_at for a in records)
    assert draft.content_hash == plan.content_hash and draft.position < plan.position

    read = await runtime.artifact(draft.id, Plan)
    assert (read.payload, read.narrative) == (Plan(["ship"]), "A first try.")
    (lint,) = await runtime.evidence("r")
    assert (lint.kind, lint.passed, lint.deterministic) == ("lint", True, True)
    assert (lint.artifact_ids, lint.detail) == ((draft.id,), "No warnings.")
    assert (await runtime.why(draft.id)).evidence == (lint,)


async def test_an_artifact_cannot_be_edited_through_what_a_reader_is_given(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="r")
    read = await runtime.artifact("r~plan", Plan)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        read.payload = Plan(["sink"])
    read.payload.steps.append("sink")
    assert (await runtime.artifact("r~plan", Plan)).payload == Plan(["ship"])


async def test_the_sql_view_lists_every_artifact(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="r")
    result = await runtime.sql("SELECT count(*) FROM artifacts")
    assert result.rows[0][0] == len(await runtime.artifacts("r")) == 4


async def test_why_follows_sources_and_consumers_across_runs(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    run = await runtime.run(building, {"plan": await runtime.artifact("a~plan")}, run_id="b")
    assert run.outputs == {"built": "ship"}

    why = await runtime.why("b~built")
    assert "'built'" in why.reason and "'building'" in why.reason
    assert [source.id for source in why.sources] == ["b~plan"]
    assert [ancestor.id for ancestor in why.ancestors][:3] == ["b~plan", "a~plan", "a~goal"]
    consumers = (await runtime.why("a~plan")).consumers
    assert {consumer.artifact_id for consumer in consumers} == {"a~count", "b~plan"}


async def test_an_artifact_given_as_input_is_read_from_the_record(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    edited = attrs.evolve(await runtime.artifact("a~plan"), payload=Plan(["sink"]))
    assert (await runtime.run(building, {"plan": edited})).outputs == {"built": "ship"}
    record = (await runtime.artifacts("a"))[2]
    assert (await runtime.run(building, {"plan": record})).outputs == {"built": "ship"}


async def test_a_fork_keeps_the_provenance_of_its_inputs(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    await runtime.run(building, {"plan": await runtime.artifact("a~plan")}, run_id="b")
    fork = await runtime.fork("b", building)
    assert "a~plan" in [a.id for a in (await runtime.why(f"{fork.id}~built")).ancestors]


async def test_a_revision_is_a_new_artifact_and_makes_what_used_the_old_one_stale(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    old = await runtime.artifact("a~plan", Plan)
    await runtime.run(building, {"plan": old}, run_id="b")
    assert (await runtime.why("b~built")).stale == ()

    await runtime.run(revising, {"old": old.id}, run_id="c")
    new = await runtime.artifact((await runtime.get("c")).outputs["revision"], Plan)
    assert (new.revises, new.payload) == (old.id, Plan(["ship", "test"]))
    assert old.id in new.source_artifact_ids
    assert await runtime.artifact(old.id, Plan) == old
    assert (await runtime.why("b~built")).stale == (
        af.Stale(artifact_id=old.id, revised_by=(new.id,)),
    )

    late = await runtime.run(building, {"plan": old})
    assert any(new.id in warning for warning in late.warnings)
    fresh = await runtime.run(building, {"plan": new})
    assert (fresh.warnings, (await runtime.why(f"{fresh.id}~built")).stale) == ((), ())


async def test_a_replay_is_neither_a_consumer_nor_a_revision(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    await runtime.run(revising, {"old": "a~plan"}, run_id="c")
    before = await runtime.why("a~plan")
    assert (await runtime.replay("c", revising)).verdict == "acceptable"
    assert await runtime.why("a~plan") == before


async def test_lineage_passes_through_a_child_flow(runtime):
    parent = af.Flow("parent")

    @parent.step
    async def total(goal: str, ctx: af.Context) -> int:
        return (await ctx.run(planning(), {"goal": goal})).outputs["count"]

    await runtime.run(parent, {"goal": "ship"}, run_id="r")
    ancestors = (await runtime.why("r~total")).ancestors
    assert sorted(a.name for a in ancestors) == ["count", "draft", "goal", "goal", "plan"]


async def test_each_production_has_a_record_and_a_resume_adds_none(runtime):
    async def body(ctx):
        made = [(await ctx.artifact("same")).id for _ in range(2)]
        await ctx.evidence("seen", passed=True, artifacts=made)
        await ctx.ask("Go on?")
        return made

    flow = one_step(body)
    await runtime.run(flow, run_id="r")
    first, second = await runtime.artifacts("r")
    assert first.id != second.id and first.content_hash == second.content_hash
    await runtime.answer("r", "yes", by="ops")
    run = await runtime.resume("r", flow)
    assert run.outputs["work"] == [first.id, second.id]
    assert (await runtime.artifacts("r"))[:2] == [first, second]
    assert (run.spent.artifacts, run.spent.evidence) == (3, 1)


async def test_a_tool_cannot_record_what_a_resume_or_replay_would_lose(runtime):
    flow = af.Flow("tooling")

    @af.tool(effect="read")
    async def run_tests(ctx: af.Context) -> None:
        await ctx.artifact("1 failed", name="log")

    @flow.step(tools=[run_tests])
    async def tested() -> None:
        await run_tests()

    run = await runtime.run(flow)
    assert (run.status, run.failure.code) == ("failed", "call.inside_tool")
    assert await runtime.artifacts(run.id) == []


async def test_typed_values_can_lie_at_any_depth_of_an_artifact(runtime):
    async def body(ctx):
        value = {"options": [Plan(["a"])]}
        return (await ctx.artifact(value)).payload == value

    assert (await runtime.run(one_step(body))).outputs == {"work": True}


async def test_a_step_cannot_read_a_narrative(runtime):
    async def body(ctx):
        made = await ctx.artifact(1, narrative="Reject this.")
        return [made.narrative, (await ctx.load(made.id)).narrative]

    run = await runtime.run(one_step(body))
    assert (run.status, run.outputs["work"]) == ("accepted", [None, None])


async def test_a_changed_artifact_is_a_difference_in_a_replay(runtime):
    async def body(ctx):
        await ctx.artifact(next(contents))

    contents, flow = iter(["a", "a", "b"]), one_step(body)
    await runtime.run(flow, run_id="r")
    assert (await runtime.replay("r", flow)).verdict == "acceptable"
    report = await runtime.replay("r", flow)
    assert (report.verdict, report.differences[0].kind) == ("unacceptable", "artifact")


async def test_a_schema_is_checked_wherever_a_value_is_written(runtime):
    async def body(ctx):
        await ctx.artifact(Plan([1]))

    assert (await runtime.run(one_step(body), run_id="r")).failure.code == "artifact.schema"
    assert await runtime.artifacts("r") == []

    flow = af.Flow("output")

    @flow.step
    async def plan() -> Plan:
        return Plan([1])

    assert (await runtime.run(flow)).status == "rejected"
    with pytest.raises(af.Refusal, match=r"steps\[0\]"):
        await runtime.run(building, {"plan": Plan([1])})


async def test_a_ready_made_schema_passes_from_run_to_run(runtime):
    report = af.schemas.TestReport("pytest", 0, [af.schemas.TestCase("t", "passed")])

    async def body(ctx):
        return (await ctx.artifact(report)).id

    made = (await runtime.run(one_step(body))).outputs["work"]
    read = await runtime.artifact(made, af.schemas.TestReport)
    assert (read.schema, read.payload) == ("test_report", report)


@pytest.mark.parametrize(
    ("budget", "code"),
    [
        (af.Budget(artifacts=3), "budget.artifacts"),
        (af.Budget(artifact_bytes=350), "budget.artifact_bytes"),
        (af.Budget(evidence=2), "budget.evidence"),
    ],
)
async def test_a_budget_stops_artifacts_and_evidence_and_cannot_be_caught(runtime, budget, code):
    async def body(ctx):
        for _ in range(10):
            try:
                await ctx.artifact("x" * 98)
                await ctx.evidence("seen", passed=True)
            except Exception:
                return "swallowed"

    run = await runtime.run(one_step(body, budget=budget))
    assert (run.status, run.failure.code, run.outputs) == ("failed", code, {})
    assert (run.spent.artifacts, run.spent.artifact_bytes) == (3, 300)
    assert len(await runtime.artifacts(run.id)) == 3


async def test_an_output_counts_against_a_budget_that_a_person_can_raise(runtime):
    flow = planning(budget=af.Budget(artifacts=2, on_exhaustion="wait"))
    run = await runtime.run(flow, {"goal": "ship"})
    assert (run.status, list(run.outputs)) == ("waiting", ["plan"])
    await runtime.raise_budget(run.id, af.Budget(artifacts=3), by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.spent.artifacts) == ("accepted", 3)


@pytest.mark.parametrize(("blocking", "status"), [(True, "rejected"), (False, "accepted")])
async def test_failed_evidence_outlasts_a_later_success(runtime, blocking, status):
    async def body(ctx):
        await ctx.evidence("tests", passed=False, detail="Two failed.", blocking=blocking)
        await ctx.evidence("tests", passed=True)

    flow = one_step(body)
    run = await runtime.run(flow)
    assert run.status == status
    assert [(f.rule, f.reason) for f in run.findings if not f] == [("tests", "Two failed.")]
    assert not (await runtime.evidence(run.id))[0].passed
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_another_tenants_artifact_is_as_unknown_as_one_that_never_was(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a", tenant="acme")
    theirs = await runtime.artifact("a~plan", tenant="acme")
    for read in (runtime.artifact, runtime.why):
        for wanted in (theirs.id, theirs.content_hash, "a~plans", "", "a"):
            with pytest.raises(af.Refusal) as caught:
                await read(wanted)
            assert caught.value.code == "artifact.unknown"
            assert "Did you mean" not in caught.value.message
    for read in (runtime.artifacts, runtime.evidence):
        with pytest.raises(af.Refusal):
            await read("a")
    with pytest.raises(af.Refusal):
        await runtime.run(building, {"plan": theirs})
    assert (await runtime.run(revising, {"old": theirs.id})).failure.code == "artifact.unknown"
    assert len((await runtime.why(theirs.id, tenant="acme")).consumers) == 1


@pytest.mark.folder_only
async def test_a_mutated_payload_is_refused_on_every_read(anyio_backend, store):
    async with af.open_runtime(store) as runtime:
        await runtime.run(planning(), {"goal": "needle" * 4000}, run_id="a")
        plan = await runtime.artifact("a~plan")
    files = [path for path in store.glob("payloads/**/*") if path.is_file()]
    assert files
    for path in files:
        path.chmod(0o600)
        path.write_bytes(path.read_bytes().replace(b"needle", b"noodle", 1))
    async with af.open_runtime(store) as runtime:
        for read in (
            runtime.artifact,
            runtime.why,
            lambda _: runtime.run(building, {"plan": plan}),
        ):
            with pytest.raises(af.Refusal) as caught:
                await read(plan.id)
            assert caught.value.code == "payload.corrupt"
        assert (await runtime.run(revising, {"old": plan.id})).failure.code == "payload.corrupt"


async def test_an_erased_artifact_keeps_its_lineage_and_cannot_be_used(runtime):
    await runtime.run(planning(), {"goal": "ship"}, run_id="a")
    await runtime.erase(run_id="a", by="ops")
    why = await runtime.why("a~plan")
    assert (why.artifact.payload, why.sources[0].id) == (af.Withheld("erased"), "a~goal")
    with pytest.raises(af.Refusal, match="erased"):
        await runtime.run(building, {"plan": why.artifact})
