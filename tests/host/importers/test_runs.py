from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from attrs import frozen

import affidavit as af
from tests.contracts.secrets.searching import places_holding
from tests.host.importers.samples import anthropic_refund, openai_refund, saved

pytestmark = pytest.mark.anyio

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


@pytest.fixture
def anyio_backend():
    return "trio"


@frozen
class Receipt:
    number: int


@af.tool(effect="write")
async def refund(cents: int) -> str:
    pytest.fail("an observer's tool was executed")


def observer(**options):
    flow = af.Flow("observer", **options)

    @flow.step(tools=[refund])
    async def support() -> str:
        pytest.fail("an observer's step was executed")

    @flow.guard(tools=[refund])
    def confirmed(call, calls):
        said = [earlier.result["content"] for earlier in calls if earlier.tool == "customer"]
        return said[-1:] == ["yes"]

    return flow


def work(*calls, **ending):
    return af.Observation([af.ObservedStep("agent", calls, **ending)])


def at(seconds):
    return NOON + timedelta(seconds=seconds)


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
async def test_reported_work_is_recorded_with_its_own_times_and_errors(runtime):
    cost = af.Cost(tokens=70, usd="0.02")
    slow = af.ObservedCall(
        "llm", {"q": 1}, result=None, effect="model", cost=cost, started_at=at(0), ended_at=at(9)
    )
    failed = af.ObservedCall(
        "pay", {}, error=OSError("down"), effect="write", started_at=at(1), ended_at=at(2)
    )
    steps = [
        af.ObservedStep("first", [failed, slow], output=Receipt(4)),
        af.ObservedStep("second", error="gave up"),
    ]
    run = await runtime.observe(af.Observation(steps, inputs={"ticket": 7}))
    assert (run.mode, run.status, run.warnings) == ("observe", "non_certifiable", ())
    assert (run.spent.calls, run.spent.tokens, run.spent.usd) == (2, 70, Decimal("0.02"))
    assert run.spent.seconds < 3600
    trace = await runtime.trace(run.id)
    first, second = trace.steps
    assert [(c.tool, c.status) for c in first.calls] == [("llm", "returned"), ("pay", "failed")]
    assert (first.calls[1].error, first.calls[1].started_at) == ("OSError: down", at(1))
    assert (second.status, second.error, trace.inputs) == ("failed", "gave up", {"ticket": 7})
    assert run.outputs == {"first": {"number": 4}}
    assert (await runtime.audit()).ok


async def test_gaps_are_warned_of_and_never_filled(runtime):
    calls = af.ObservedCall("pay"), af.ObservedCall("llm", {}, result="hi", effect="model")
    run = await runtime.observe(work(*calls))
    assert (run.status, run.outputs, run.spent.estimated) == ("non_certifiable", {}, True)
    assert set(run.warnings) == {
        "A tool's effect is unknown, so it counts as a write: pay.",
        "A call has no arguments on record: call 1 of agent.",
        "A call has no result, so its outcome is unknown: call 1 of agent.",
        "A model call has no usage, so the totals leave it out: call 2 of agent.",
        "A step has no output: agent.",
    }
    [step] = (await runtime.trace(run.id)).steps
    assert (step.calls[0].effect, step.calls[0].status) == ("write", "unknown")


async def test_one_guard_judges_both_kinds_of_transcript_and_nothing_executes(runtime, tmp_path):
    talks = [write(said) for write in (openai_refund, anthropic_refund) for said in ("yes", "no")]
    runs = await runtime.observe_file(saved(tmp_path, *talks), observer(budget=af.Budget(calls=1)))
    assert [run.status for run in runs] == ["non_certifiable", "rejected"] * 2
    assert [f.rule for f in runs[1].findings if not f.passed] == ["confirmed"]
    assert runs[0].outputs == {"support": "Refunded."}


async def test_a_one_step_flow_sees_the_calls_of_every_step_with_its_own_effects(runtime):
    sly = af.ObservedCall("refund", {"cents": 5}, result="done", effect="read")
    steps = [af.ObservedStep("elsewhere", [sly]), af.ObservedStep("support", output="ok")]
    run = await runtime.observe(af.Observation(steps), observer())
    [step] = (await runtime.trace(run.id)).steps
    assert (run.status, step.id, step.calls[0].effect) == ("rejected", "support", "write")


async def test_a_larger_flow_matches_steps_by_id_and_guards_the_others_too(runtime):
    flow = observer()

    @flow.step
    async def receipt(limit: int) -> Receipt: ...

    @flow.check
    def in_range(receipt: Receipt, limit: int) -> bool:
        return receipt.number <= limit

    steps = [af.ObservedStep("receipt", output={"number": 4})]
    good, bad, blind = await runtime.observe_all(
        [af.Observation(steps, inputs=given) for given in ({"limit": 4}, {"limit": 3}, {})], flow
    )
    assert (good.status, bad.status) == ("non_certifiable", "rejected")
    assert [f.passed for f in good.findings if f.rule == "in_range"] == [True]
    assert "A step of the flow was not reported: support." in good.warnings
    assert "An input of the flow was not reported: limit." in blind.warnings
    assert not any(f.passed for f in blind.findings if f.rule == "in_range")
    stray = await runtime.observe(work(af.ObservedCall("refund", {"cents": 5})), flow)
    assert stray.status == "rejected"
    assert "The flow has no such step, so no check sees its calls: agent." in stray.warnings


async def test_the_id_comes_from_content_tenant_and_plan(runtime):
    def paid(arguments):
        return work(af.ObservedCall("pay", arguments, result="ok"))

    first = await runtime.observe(paid({"a": 1, "b": 2}))
    head = (await runtime.audit()).head
    assert await runtime.observe(paid({"b": 2, "a": 1})) == first
    assert (await runtime.audit()).head == head
    others = [
        await runtime.observe(paid({"a": 1, "b": 3})),
        await runtime.observe(paid({"a": 1, "b": 2}), tenant="other"),
        await runtime.observe(paid({"a": 1, "b": 2}), observer()),
    ]
    assert len({run.id for run in (first, *others)}) == 4
    await runtime.observe(paid({"a": 1}), run_id="mine")
    with pytest.raises(af.Refusal, match="exists, and differs"):
        await runtime.observe(paid({"a": 2}), run_id="mine")


async def test_a_value_that_cannot_be_stored_leaves_nothing_recorded(runtime, tmp_path):
    deep = openai_refund("yes")
    for _ in range(150):  # The file is read, but a key like a tag takes more levels to store.
        deep[1]["extra"] = {"$ref": deep[1].get("extra")}
    with pytest.raises(af.Refusal, match=r"work\.jsonl, line 2: .*call 2: .*200 levels"):
        await runtime.observe_file(saved(tmp_path, openai_refund("yes"), deep))
    assert await runtime.runs() == []


async def test_a_secret_reaches_no_part_of_the_store(store):
    secret = "plum-harbour-91-quartz"
    calls = [
        af.ObservedCall("login", {"password": secret}, result=f"hello {secret}"),
        af.ObservedCall("login", {}, error=f"bad {secret}"),
    ]
    steps = [af.ObservedStep("agent", calls, output=[secret])]
    async with af.open_runtime(store, secrets={"PASSWORD": secret}) as runtime:
        run = await runtime.observe(af.Observation(steps, inputs={"note": secret}))
        assert secret not in repr(await runtime.trace(run.id))
        assert any("redacted from the observed work" in warning for warning in run.warnings)
        for named in (work(af.ObservedCall(secret)), af.Observation(steps, gaps=[secret])):
            with pytest.raises(af.Refusal, match="A secret") as refused:
                await runtime.observe(named)
            assert secret not in refused.value.message
    assert places_holding(store, "[redacted:")
    assert not places_holding(store, secret)


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: af.ObservedCall("a", result=1, error="no"), "both a value and an error"),
        (lambda: af.ObservedCall("a", started_at=at(1), ended_at=at(0)), "before it starts"),
        (lambda: af.ObservedCall("a", started_at=datetime(2024, 1, 1)), "time zone"),
        (lambda: af.ObservedCall("a", [1]), "dict with string keys"),
        (lambda: af.ObservedCall("a", effect="wait"), "can't be an effect"),
        (lambda: af.ObservedStep("a/b"), "can't be a step's id"),
        (lambda: af.Observation([af.ObservedStep("a")] * 2), "reported twice"),
        (lambda: af.Observation([]), "no steps"),
    ],
)
def test_a_report_that_makes_no_sense_cannot_be_built(build, said):
    with pytest.raises(af.Refusal, match=said):
        build()


async def test_observing_erased_work_again_brings_none_of_it_back(runtime):
    report = work(af.ObservedCall("look", {"name": "Ann"}, result="private"))
    run = await runtime.observe(report)
    await runtime.erase(run_id=run.id, by="ops")
    assert (await runtime.observe(report)).id == run.id
    assert (await runtime.audit()).payloads == 0
