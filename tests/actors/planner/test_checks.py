"""When checks run, what they hold back, and how their findings decide a run."""

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


def writer(log):
    @af.tool(effect="write")
    async def write(what: str) -> None:
        log.append(what)

    async def step(ctx: af.Context) -> int:
        await write(ctx.step)
        return 1

    return step, [write]


def judged_by(answer, policy=None, **options):
    flow = af.Flow("judged", policy=policy)
    flow.step(lambda: 1, id="draft")
    flow.step(lambda draft: 2, id="final")

    @flow.check(**options)
    def rule(draft):
        return answer()

    return flow


def finding(run, rule):
    [found] = [found for found in run.findings if found.rule == rule]
    return found


@pytest.mark.parametrize("passes", [True, False])
@in_virtual_time
async def test_a_step_waits_for_the_checks_on_all_its_ancestors_and_inputs(runtime, passes):
    log = []
    flow = af.Flow("line")
    flow.step(lambda n: log.append("first"), id="first")
    flow.step(lambda first: log.append("second"), id="second")
    flow.step(lambda second: log.append("third"), id="third")

    @flow.check
    async def on_input(n) -> bool:
        await anyio.sleep(0.03)
        log.append("on_input")
        return True

    @flow.check
    async def on_both(first, second) -> bool:
        await anyio.sleep(0.03)
        log.append("on_both")
        return passes

    run = await runtime.run(flow, {"n": 1})
    assert log == ["on_input", "first", "second", "on_both", *["third"] * passes]
    assert run.status == ("accepted" if passes else "rejected")


@pytest.mark.parametrize("passes", [True, False])
@in_virtual_time
async def test_a_write_waits_for_a_check_on_another_branch_and_a_read_does_not(runtime, passes):
    log, read = [], anyio.Event()
    step, tools = writer(log)
    flow = af.Flow("branches")
    flow.step(step, id="payment", tools=tools)
    flow.step(lambda: 1, id="fraud")

    @flow.step
    async def reader():
        read.set()

    @flow.check
    async def honest(fraud) -> bool:
        await read.wait()
        await anyio.sleep(0.05)
        log.append("honest")
        return passes

    run = await runtime.run(flow)
    assert (run.status, log) == (
        ("accepted", ["honest", "payment"]) if passes else ("rejected", ["honest"])
    )


@in_virtual_time
async def test_a_write_waits_for_a_check_that_needs_only_earlier_writes(runtime):
    log = []
    step, tools = writer(log)
    flow = af.Flow("two writes")
    flow.step(step, id="reserve", tools=tools)
    flow.step(step, id="charge", tools=tools, needs=["reserve"])
    flow.step(lambda reserve: 1, id="summary")

    @flow.check
    async def sound(summary) -> bool:
        await anyio.sleep(0.05)
        return False

    assert ((await runtime.run(flow)).status, log) == ("rejected", ["reserve"])


async def test_writes_checked_after_the_fact_do_not_wait_for_each_other(runtime):
    log = []
    step, tools = writer(log)
    flow = af.Flow("crossed")
    flow.step(step, id="left", tools=tools)
    flow.step(step, id="right", tools=tools)

    @flow.check
    def left_done(left) -> bool:
        return True

    @flow.check
    def both_done(left, right) -> bool:
        return False

    assert ((await runtime.run(flow)).status, sorted(log)) == ("rejected", ["left", "right"])


async def test_an_advisory_check_holds_nothing_back_and_its_failure_is_reported(runtime):
    log, written = [], anyio.Event()
    step, tools = writer(log)
    flow = af.Flow("advice")
    flow.step(lambda: 1, id="draft")
    flow.step(step, id="send", tools=tools, needs=["draft"])

    @flow.step
    async def after(send):
        written.set()

    @flow.check(blocking=False)
    async def tone(draft):
        await written.wait()
        return af.Finding(False, "too curt")

    run = await runtime.run(flow)
    found = finding(run, "tone")
    assert (run.status, log) == ("accepted", ["send"])
    assert (found.passed, found.reason, found.targets) == (False, "too curt", ("draft",))
    assert any("tone" in warning for warning in run.warnings)


async def test_a_failed_check_gives_its_reason_and_findings_read_back_the_same(runtime):
    run = await runtime.run(judged_by(lambda: af.Finding(False, "over the limit")))
    assert (run.status, run.failure.code, run.outputs) == ("rejected", "check.failed", {"draft": 1})
    assert "over the limit" in run.failure.message
    assert await runtime.get(run.id) == run


async def test_a_check_that_returns_anything_else_makes_the_run_non_certifiable(runtime):
    for odd in (None, 1, 0, "True", [True], (True, "fine"), af.Finding("yes"), af.Finding(None)):
        for blocking in (True, False):
            run = await runtime.run(judged_by(lambda odd=odd: odd, blocking=blocking))
            assert (run.status, run.failure.code) == ("non_certifiable", "check.error"), odd
            assert ("final" in run.outputs) is not blocking


async def test_a_crashing_check_shows_its_error_and_lets_no_later_step_start(runtime):
    run = await runtime.run(judged_by(lambda: 1 / 0))
    assert (run.status, run.outputs) == ("non_certifiable", {"draft": 1})
    assert finding(run, "rule").result == "error"
    assert "1 / 0" in run.failure.traceback


async def test_a_finding_whose_reason_cannot_be_printed_harms_only_its_run(runtime):
    class Table:
        def __bool__(self):
            raise ValueError("the truth value of a table is ambiguous")

        __str__ = __bool__

    run = await runtime.run(judged_by(lambda: af.Finding(False, Table())))
    assert run.status in ("rejected", "non_certifiable")


async def test_a_finding_that_contradicts_itself_is_not_a_pass(runtime):
    run = await runtime.run(judged_by(lambda: af.Finding(True, result=af.Result.FAILED)))
    assert run.status != "accepted"


async def test_a_check_cannot_set_its_own_name_or_weight(runtime):
    run = await runtime.run(judged_by(lambda: af.Finding(False, rule="other", blocking=False)))
    assert (run.status, finding(run, "rule").blocking) == ("rejected", True)


async def test_a_model_judge_can_reject_but_cannot_outvote_a_deterministic_failure(runtime):
    run = await runtime.run(judged_by(lambda: False, deterministic=False))
    assert (run.status, finding(run, "rule").deterministic) == ("rejected", False)
    flow = judged_by(lambda: False)

    @flow.check(deterministic=False)
    def judge(draft) -> bool:
        return True

    assert (await runtime.run(flow)).status == "rejected"


async def test_a_check_can_read_a_steps_calls(runtime):
    seen = []
    double = af.tool(effect="read", name="double")(lambda n: n * 2)
    flow = af.Flow("calls")
    flow.step(lambda: [double(2), double(n=1)], id="agent", tools=[double])

    @flow.check
    def saw(agent: af.Calls) -> bool:
        seen.extend((call.tool, call.arguments, call.result) for call in agent)
        return True

    assert (await runtime.run(flow)).status == "accepted"
    assert seen == [("double", {"n": 2}, 4), ("double", {"n": 1}, 2)]


async def test_built_in_checks_cover_every_step_and_coverage_names_the_rest(runtime):
    run = await runtime.run(judged_by(lambda: True))
    built_in = {f.rule: (f.passed, set(f.targets)) for f in run.findings if f.engine == "builtin"}
    assert built_in == dict.fromkeys(
        ("schema", "provenance", "payload_hash"), (True, {"draft", "final"})
    )
    assert run.coverage == af.Coverage(checked=("draft",), unchecked=("final",))


async def test_an_output_that_breaks_its_annotation_is_rejected_before_it_is_used(runtime):
    log = []
    step, tools = writer(log)
    flow = af.Flow("schema")
    flow.step(step, id="pay", tools=tools, needs=["cents"])

    @flow.step
    async def cents() -> int:
        return "12"

    run = await runtime.run(flow)
    assert (run.status, log) == ("rejected", [])
    assert "int" in run.failure.message


async def test_a_policy_can_require_checks_and_coverage(runtime):
    required = af.Policy(required_checks=["rule"])
    assert (await runtime.run(judged_by(bool, required, blocking=False))).status == "rejected"
    covered = af.Policy(required_checks=["rule"], checked_steps=["draft"])
    assert (await runtime.run(judged_by(lambda: True, covered))).status == "accepted"
    for policy in (af.Policy(checked_steps=["final"]), af.Policy(required_checks=["absent"])):
        with pytest.raises(af.Refusal, match=r"final|absent"):
            await runtime.run(judged_by(lambda: True, policy))
    assert len(await runtime.runs()) == 2


async def test_a_check_cut_short_by_closing_still_gates_the_write_on_resume(anyio_backend, store):
    log, checking = [], anyio.Event()
    step, tools = writer(log)
    flow = af.Flow("reopened")
    flow.step(lambda: 1, id="order")
    flow.step(step, id="pay", tools=tools, needs=["order"])

    @flow.check
    async def slow(order) -> bool:
        if not checking.is_set():
            checking.set()
            await anyio.sleep_forever()
        return False

    async with af.open_runtime(store) as runtime:
        run = await runtime.start(flow)
        await checking.wait()
    async with af.open_runtime(store) as runtime:
        assert ((await runtime.resume(run.id, flow)).status, log) == ("rejected", [])


@in_virtual_time
async def test_a_check_that_never_answers_cannot_outlast_the_budget_or_a_cancel(runtime):
    for budget, status in [(af.Budget(seconds=0.3), "failed"), (None, "cancelled")]:
        flow = af.Flow("silent", budget=budget)
        flow.step(lambda: 1, id="draft")

        @flow.check(blocking=False)
        async def silent(draft) -> bool:
            await anyio.sleep_forever()

        with anyio.fail_after(30):
            run = await runtime.start(flow)
            run = await (runtime.wait if budget else runtime.cancel)(run.id)
        assert run.status == status


async def test_a_failure_outranks_an_advisory_check_that_crashed_first(runtime):
    flow = judged_by(lambda: 1 / 0, blocking=False)

    @flow.check
    def last(final) -> bool:
        return False

    assert (await runtime.run(flow)).status == "rejected"
