"""Replays that make read and model calls anew, alone and as samples."""

import itertools

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


class Desk:
    """Asks a model for a score, and pays if that is high enough. `scores` is what it will say."""

    def __init__(self, envelope=None, visibility="operator", **options):
        self.scores, self.executed = itertools.repeat(80), []

        @af.tool(effect="read")
        async def look():
            self.executed.append("look")
            return "claim"

        @af.tool(effect="model", reserve=af.Cost(tokens=10))
        async def rate(text):
            self.executed.append("rate")
            return next(self.scores)

        @af.tool(effect="write")
        async def pay():
            self.executed.append("pay")

        self.rate, self.pay = rate, pay
        self.flow = flow = af.Flow("desk", envelope=envelope, **options)

        @flow.step(tools=[look, rate], visibility=visibility)
        async def score():
            text = await look()
            first = await rate(text)
            return first if first is not None else await rate(f"{text}, again")

        @flow.step(tools=[pay])
        async def payment(score):
            if score >= 50:
                await pay()

    async def recorded(self, runtime, *then):
        run = await runtime.run(self.flow)
        assert run.status == "accepted"
        self.executed.clear()
        self.scores = iter(then) if then else self.scores
        return run.id


def near(**options):
    return af.Envelope(tolerances={"score": 5, "tool:rate.result": 5}, **options)


async def test_only_the_chosen_tools_are_executed_and_the_replay_records_them(runtime):
    desk = Desk()
    run_id = await desk.recorded(runtime)
    for fresh, executed in [
        ("rate", ["rate"]),
        ([desk.rate], ["rate"]),
        (["read"], ["look"]),
        (["model", "read"], ["look", "rate"]),
    ]:
        report = await runtime.replay(run_id, desk.flow, fresh=fresh)
        assert (report.verdict, desk.executed, list(report.fresh)) == (
            "acceptable",
            executed,
            executed,
        )
        calls = [call for step in (await runtime.trace(report.id)).steps for call in step.calls]
        assert [call.tool for call in calls if not call.reused] == executed
        desk.executed.clear()


async def test_a_write_or_an_unknown_tool_is_refused_before_anything_runs(runtime):
    desk = Desk()
    run_id = await desk.recorded(runtime)
    relabelled = af.Flow("desk")
    harmless = af.tool(effect="read", name="pay")(lambda: desk.executed.append("pay"))
    relabelled.step(lambda: harmless(), id="payment", tools=[harmless])
    for flow, fresh, code, gate in [
        (desk.flow, ["rate", "pay"], "replay.write", "replay"),
        (desk.flow, [desk.pay], "replay.write", "replay"),
        (desk.flow, "write", "replay.write", "replay"),
        (relabelled, "pay", "replay.write", "replay"),
        (desk.flow, "rates", "tool.unknown", "resolution"),
        (desk.flow, [print], "option.invalid", "resolution"),
    ]:
        with pytest.raises(af.Refusal) as refused:
            await runtime.replay(run_id, flow, fresh=fresh)
        assert (refused.value.code, refused.value.gate) == (code, gate)
    assert await runtime.runs(mode="replay") == []
    assert (await runtime.replay(run_id, relabelled, fresh="read")).verdict == "unacceptable"
    assert desk.executed == [] and (await runtime.audit()).ok


async def test_a_fresh_result_that_differs_is_the_first_divergence(runtime):
    desk = Desk()
    report = await runtime.replay(await desk.recorded(runtime, 81), desk.flow, fresh="model")
    assert report.verdict == "unacceptable"
    assert [(d.kind, d.recorded, d.replayed) for d in report.differences] == [
        ("result", 80, 81),
        ("output", 80, 81),
    ]


async def test_an_extra_fresh_call_is_tolerated_only_if_its_tool_is_named(runtime):
    for path, verdict in [
        ("tool:rate", "acceptable_with_warnings"),
        ("tool:rate.result", "unacceptable"),
    ]:
        desk = Desk(af.Envelope(may_differ=path))
        report = await runtime.replay(
            await desk.recorded(runtime, None, 80), desk.flow, fresh="rate"
        )
        assert (report.verdict, [d.kind for d in report.differences]) == (
            verdict,
            ["result", "call"],
        )


@pytest.mark.parametrize(
    ("scores", "verdict", "taken"),
    [
        ([80, 80, 80, 80], "acceptable", 4),
        ([80, 83, 77, 85], "acceptable_with_warnings", 4),
        ([80, 99, 80, 80], "acceptable_with_warnings", 4),
        ([80, 99, 80, 60], "unacceptable", 4),
        ([99, 99], "unacceptable", 2),
        ([80, 80, 80, 10], "unacceptable", 4),
        ([10], "unacceptable", 1),
    ],
)
async def test_enough_samples_must_pass_and_none_may_alter_a_write(runtime, scores, verdict, taken):
    desk = Desk(near(samples=4, pass_rate=0.75))
    report = await runtime.replay(await desk.recorded(runtime, *scores), desk.flow, fresh="model")
    assert (report.verdict, len(report.samples), desk.executed) == (
        verdict,
        taken,
        ["rate"] * taken,
    )
    assert (report.first_divergence is None) == (verdict != "unacceptable")
    assert any(d.kind == "write" for d in report.differences) == (10 in scores)


async def test_a_replay_with_nothing_fresh_takes_one_sample(runtime):
    desk = Desk(near(samples=4))
    report = await runtime.replay(await desk.recorded(runtime), desk.flow)
    assert (report.verdict, len(report.samples)) == ("acceptable", 1)


async def test_fresh_calls_stay_inside_the_budget_and_a_stop_gives_no_verdict(runtime):
    desk = Desk(af.Envelope(may_differ="*"), budget=af.Budget(tokens=15))
    report = await runtime.replay(await desk.recorded(runtime, None, 80), desk.flow, fresh="rate")
    assert (report.verdict, desk.executed) == ("non_certifiable", ["rate"])
    assert "budget" in report.first_divergence.message


async def test_a_hidden_steps_values_are_in_no_report(runtime):
    desk = Desk(visibility="secret")
    run_id = await desk.recorded(runtime, 123456789123, 123456789123)
    report = await runtime.replay(run_id, desk.flow, fresh="rate")
    diff = await runtime.diff(run_id, (await runtime.run(desk.flow)).id)
    assert (report.verdict, diff.first.kind) == ("unacceptable", "result")
    assert "123456789123" not in repr((report, diff))


async def test_a_judge_is_compared_by_its_finding_and_calls(runtime):
    flow, said = af.Flow("judged"), {"grade": "good", "reason": "fine"}

    @af.tool(effect="model")
    async def grade(text):
        return said["grade"]

    flow.step(lambda: "essay", id="essay")

    @flow.check(tools=[grade])
    async def graded(essay):
        return af.Finding(await grade(essay) == "good", said["reason"])

    run = await runtime.run(flow)
    said.update(grade="bad", reason="reworded")
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    report = await runtime.replay(run.id, flow, fresh="model")
    assert [difference.kind for difference in report.differences] == ["result", "finding"]


async def test_a_degraded_run_replays_with_warnings_at_best(runtime):
    flow = af.Flow("dice", determinism=af.Determinism("strict", on_violation="degrade"))
    flow.step(lambda: af.current().now(), id="clock")
    report = await runtime.replay((await runtime.run(flow)).id, flow)
    assert (report.verdict, report.differences) == ("acceptable_with_warnings", ())
    assert "degraded" in report.warnings[0]
