import pytest
from attrs import evolve

import affidavit as af

pytestmark = pytest.mark.anyio

PASSAGE = af.Passage.of("docs", "hours.txt", "It opens at nine.", start=7)
CLAIM = af.Claim("Nine.", [PASSAGE.cite("at nine")])
DONE = af.AgentResult("Nine.", ["read the claim"], "answered")
FORGED = af.Claim("Ten.", [PASSAGE.cite("at ten")])
KEYED = "The key is sk-ant-api03-" + "aB3dE5" * 8


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / "hours.txt").write_text("Hours. It opens at nine.")
    (folder / "key.txt").write_text(KEYED)
    docs = af.Dataset("docs", version="1", hash=af.dataset_hash(folder), location=folder)

    def build(found=(PASSAGE,), claims=(CLAIM,), acted=DONE):
        flow = af.Flow("pipeline", datasets=[docs], budget=af.Budget(calls=5))

        def given(value):
            if isinstance(value, Exception):
                raise value
            return value

        @af.tool(effect="write")
        async def publish() -> None:
            build.published += 1

        flow.step(lambda: given(found), id="found", kind="retrieval")
        flow.step(lambda found: len(found), id="between")
        flow.step(lambda between: given(claims), id="claims", kind="reasoning")
        flow.step(lambda claims: given(acted), id="acted", kind="agent")

        @flow.step(tools=[publish], needs=["acted"])
        async def published():
            await publish()

        return flow

    build.published, build.docs = 0, docs
    return build


async def test_sound_records_are_accepted_and_kept_as_given(runtime, pipeline):
    run = await runtime.run(pipeline(), run_id="r")
    assert (run.status, pipeline.published) == ("accepted", 1)
    assert [run.outputs[name] for name in ("found", "claims", "acted")] == [
        (PASSAGE,),
        (CLAIM,),
        DONE,
    ]
    assert {(f.rule, f.owner) for f in run.findings} >= {
        ("evidence", "index"),
        ("claim_support", "reason"),
        ("agent_trace", "agent"),
    }
    roles = [artifact.producer_role for artifact in await runtime.artifacts("r")]
    assert roles == ["retrieval", "step", "reasoning", "agent", "step"]
    assert (await runtime.replay("r", pipeline())).verdict == "acceptable"


FAULTS = [
    ({"found": [evolve(PASSAGE, start=0, end=17)]}, "rejected", "ingest"),
    ({"found": [evolve(PASSAGE, location="gone.txt")]}, "rejected", "ingest"),
    ({"found": [evolve(PASSAGE, hash="0" * 64)]}, "rejected", "index"),
    ({"found": [evolve(PASSAGE, dataset="web")]}, "rejected", "index"),
    ({"found": "hours.txt says nine"}, "non_certifiable", "index"),
    ({"found": []}, "non_certifiable", "index"),
    ({"found": OSError("down")}, "failed", "index"),
    ({"claims": [CLAIM, FORGED]}, "rejected", "reason"),
    ({"claims": [af.Claim("Nine."), FORGED]}, "rejected", "reason"),
    ({"claims": [af.Claim("Nine.")]}, "non_certifiable", "reason"),
    ({"acted": evolve(DONE, completed=False)}, "rejected", "agent"),
    ({"acted": evolve(DONE, trace=[])}, "non_certifiable", "agent"),
    ({"acted": None}, "non_certifiable", "agent"),
]


async def test_each_fault_names_its_owner_and_stops_the_write(runtime, pipeline):
    for change, status, owner in FAULTS:
        run = await runtime.run(pipeline(**change))
        assert (run.status, run.failure.owner, pipeline.published) == (status, owner, 0), change
        verdict = (await runtime.replay(run.id, pipeline(**change))).verdict
        assert verdict == ("non_certifiable" if status == "non_certifiable" else "acceptable")


async def test_malformed_evidence_is_non_certifiable_under_an_annotation_too(runtime, pipeline):
    flow = af.Flow("annotated", datasets=[pipeline.docs])

    @flow.step(kind="retrieval")
    async def found() -> list[af.Passage]:
        return [evolve(PASSAGE, hash=None)]

    run = await runtime.run(flow)
    assert (run.status, run.failure.owner) == ("non_certifiable", "index")


async def test_a_redacted_passage_is_not_taken_for_a_forgery(runtime, pipeline):
    run = await runtime.run(pipeline(found=[af.Passage.of("docs", "key.txt", KEYED)]))
    assert run.status == "non_certifiable" and "redacted" in run.failure.message


async def test_a_parents_success_does_not_erase_a_childs_false_record(runtime, pipeline):
    flow = af.Flow("parent")

    @flow.step(tools=[])
    async def twice(ctx: af.Context):
        return [(await ctx.run(child(claim), {})).status.value for claim in (FORGED, CLAIM)]

    def child(claim):
        inner = af.Flow("child", datasets=[pipeline.docs])
        inner.step(lambda: [PASSAGE], id="found", kind="retrieval")
        inner.step(lambda found: [claim], id="claims", kind="reasoning")
        return inner

    run = await runtime.run(flow)
    assert (run.status, run.failure.owner) == ("rejected", "reason")


async def test_a_retry_cannot_replace_a_false_record(runtime, pipeline):
    flow, answers = af.Flow("retried", datasets=[pipeline.docs]), iter([FORGED, CLAIM])
    flow.step(lambda: [PASSAGE], id="found", kind="retrieval")
    flow.step(lambda found: [next(answers)], id="claims", kind="reasoning", retry=3)
    run = await runtime.run(flow)
    assert (run.status, run.outputs["claims"]) == ("rejected", [FORGED])


async def test_only_a_retrieval_before_a_claim_can_support_it(runtime, pipeline):
    flow = af.Flow("unrelated", datasets=[pipeline.docs])
    flow.step(lambda: [PASSAGE], id="aside", kind="retrieval")

    @flow.step
    async def unchecked() -> list[af.Passage]:
        return [PASSAGE]

    flow.step(lambda unchecked: [CLAIM], id="claims", kind="reasoning")
    run = await runtime.run(flow)
    assert (run.status, run.failure.owner) == ("rejected", "reason")


async def test_an_agent_needs_a_bound(runtime):
    flow = af.Flow("endless")
    flow.step(lambda: DONE, id="acted", kind="agent")
    with pytest.raises(af.Refusal) as caught:
        await runtime.run(flow)
    assert caught.value.code == "agent.unbounded"


async def test_an_agents_typed_output_is_rebuilt_from_its_annotation(runtime):
    flow = af.Flow("typed", budget=af.Budget(calls=1))
    summary = af.schemas.OperatorSummary("Done")

    @flow.step(kind="agent")
    async def acted() -> af.AgentResult[af.schemas.OperatorSummary]:
        return af.AgentResult(summary, ["thought"], "answered")

    run = await runtime.run(flow)
    assert (run.status, run.outputs["acted"].output) == ("accepted", summary)
