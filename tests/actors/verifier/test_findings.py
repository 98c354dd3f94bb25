from decimal import Decimal

import attrs
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def by_rule(run):
    return {finding.rule: finding for finding in run.findings}


async def test_built_in_checks_cover_every_step(runtime, shop):
    run = await runtime.run(shop.flow())
    found = by_rule(run)
    assert set(found) == {"schema", "provenance", "payload_hash"}
    for finding in found.values():
        assert finding.passed and set(finding.targets) == {"price", "payment"}
        assert (finding.engine, finding.classification) == ("builtin", "structural")
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        found["schema"].passed = False


async def test_no_policy_waives_a_built_in_check(runtime):
    flow = af.Flow("typed", policy=af.Policy(on_failure="escalate"))

    @flow.step
    def count() -> int:
        return "three"

    run = await runtime.run(flow)
    assert (run.status, by_rule(run)["schema"].result) == ("rejected", "failed")
    judgment = await runtime.rejudge(run.id, af.Policy(advisory_checks=["schema"]))
    assert judgment.status == "rejected"


async def test_a_judge_is_recorded_and_paid_for_once(runtime, shop):
    flow = shop.judge(shop.flow(), "yes")
    run = await runtime.run(flow)
    judge = by_rule(run)["judge"]
    assert (run.status, set(run.outputs)) == ("accepted", {"price", "payment"})
    assert (judge.deterministic, judge.classification) == (False, "semantic")
    assert (judge.cost.tokens, judge.cost.usd, run.spent.usd) == (10, *[Decimal("0.01")] * 2)
    assert (run.entropy.model, run.entropy.level) == (1, "probabilistic")
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (shop.asked, shop.paid) == (["yes"], [5])


async def test_a_judge_that_says_no_holds_back_the_write(runtime, shop):
    flow = shop.judge(shop.flow(), "no")
    run = await runtime.run(flow)
    assert (run.status, shop.paid) == ("rejected", [])
    assert "it said no" in run.reason
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert shop.asked == ["no"]


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_judge_without_the_budget_to_answer_accepts_nothing(runtime, shop, blocking):
    flow = shop.judge(shop.flow(), "yes", budget=af.Budget(tokens=5), blocking=blocking)
    run = await runtime.run(flow)
    assert (run.status, run.failure.code, shop.asked) == ("failed", "budget.tokens", [])
    assert (await runtime.rejudge(run.id, af.Policy(advisory_checks="judge"))).status == "failed"


async def test_a_judge_that_gives_no_verdict_is_not_a_pass(runtime, shop):
    async def wordy(price):
        return await shop.model("yes")

    async def broken(price):
        raise ValueError(await shop.model("yes"))

    for rule in (wordy, broken):
        flow = shop.flow()
        flow.check(rule, tools=[shop.model])
        run = await runtime.run(flow)
        assert (run.status, run.failure.code, shop.paid) == ("non_certifiable", "check.error", [])


def test_a_judge_cannot_write(shop):
    with pytest.raises(af.Refusal, match="write tool"):
        shop.flow().check(tools=[shop.pay])


async def test_a_judge_that_contradicts_a_deterministic_check_is_reported(runtime, shop):
    flow = shop.check(shop.judge(shop.flow(), "no", blocking=False), "limit", True)
    run = await runtime.run(flow)
    assert (run.status, by_rule(run)["engine_contradiction"].result) == ("accepted", "failed")
    assert any("engine_contradiction" in warning for warning in run.warnings)


def claiming(*values, quote="30 days"):
    dataset = af.Dataset("docs", version="1", hash="0" * 64, location="s3://docs")
    flow = af.Flow("claims", version="1", datasets=[dataset])
    flow.step(lambda: [af.Passage.of("docs", "a", "Within 30 days.")], id="found", kind="retrieval")
    for number, value in enumerate(values):
        flow.step(claim_of(value, quote), id=f"claim{number}", kind="reasoning")
    return flow


def claim_of(value, quote):
    def claim(found: list[af.Passage]) -> list[af.Claim]:
        cited = [af.Citation(found[0].hash, quote)]
        return [af.Claim("The window", cited, "refund", "days", value)]

    return claim


async def test_claims_must_be_supported_and_agree(runtime):
    def failed(run):
        return run.status, [(f.rule, f.owner) for f in run.findings if not f.passed]

    assert failed(await runtime.run(claiming(30, 30))) == ("accepted", [])
    assert failed(await runtime.run(claiming(30, 60))) == (
        "rejected",
        [("contradiction", "reason")],
    )
    assert failed(await runtime.run(claiming(30, quote="60 days"))) == (
        "rejected",
        [("claim_support", "reason")],
    )


async def test_a_check_named_like_a_built_in_does_not_stand_in_for_it(runtime):
    flow = claiming(30, 60)
    flow.check(lambda claim0, claim1: True, name="contradiction")
    run = await runtime.run(flow)
    assert run.status == "rejected"


async def test_a_manifest_declares_judges_policy_and_determinism(runtime, tmp_path):
    (tmp_path / "judged_parts.py").write_text(
        "import affidavit as af\n"
        "@af.tool(effect='model', reserve=af.Cost(tokens=7))\n"
        "async def model() -> bool: return False\n"
        "def price() -> int: return 5\n"
        "async def fair(price: int) -> bool: return await model()\n"
    )
    (tmp_path / "flow.toml").write_text("""
        name = "judged"
        policy = { arbitration = "quorum", quorum = 1, coverage = 1, on_failure = "escalate" }
        determinism = { level = "bounded", model = 1, on_violation = "halt" }
        tools = [{ function = "judged_parts.py:model" }]
        steps = [{ function = "judged_parts.py:price" }]
        checks = [{ function = "judged_parts.py:fair", tools = ["model"], budget = { tokens = 7 } }]
    """)
    flow = af.load_flow(str(tmp_path / "flow.toml"))
    run = await runtime.run(flow)
    assert [request.arguments["rule"] for request in run.waiting_on] == ["fair"]
    await runtime.approve(run.id, by="ops")
    run = await runtime.resume(run.id, flow)
    assert (run.status, run.spent.tokens, run.entropy.model) == ("accepted", 7, 1)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
