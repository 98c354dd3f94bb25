"""Moving open runs to new code."""

import zipfile

import anyio
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time

pytestmark = pytest.mark.anyio


class Shop:
    """Tools that outlast deploys, and what they were asked."""

    def __init__(self, bank):
        self.prompts, self.reads, self.bank = [], [], bank

        @af.tool(effect="model", reserve=af.Cost(usd="0.01"))
        async def think(prompt: str) -> str:
            self.prompts.append(prompt)
            return f"reply {len(self.prompts)}"

        @af.tool(effect="read")
        async def look(what: str) -> str:
            self.reads.append(what)
            return f"{what} {len(self.reads)}"

        self.think, self.look = think, look
        self.hold, self.pay = bank.tool(name="hold"), bank.tool(approval=True)
        self.tools = [think, look, self.hold, self.pay]

    def flow(self, version="1", prompts=("a",), held=1, paid=5, first=None, **options):
        flow = af.Flow("shop", version=version, **options)

        @flow.step(tools=self.tools)
        async def work(bonus: int = 0) -> list[str]:
            seen = await first() if first else ""
            replies = [await self.think(prompt + (seen or "")) for prompt in prompts]
            if held:
                await self.hold(held + bonus * (version != "1"))
            return [*replies, await self.pay(paid), await self.think(f"bye {version}")]

        return flow


@pytest.fixture
def shop(bank):
    return Shop(bank)


async def events_of(runtime, run):
    return [event.kind async for event in runtime.follow(run.id)]


async def upgraded(runtime, run, flow):
    assert await runtime.upgrade(flow, by="ci") == {run.id: None}
    return await runtime.get(run.id)


async def refusal_of(runtime, run, flow):
    before = await events_of(runtime, run)
    refusal = (await runtime.upgrade(flow, by="ci"))[run.id]
    assert refusal is not None and await events_of(runtime, run) == before
    return refusal


async def test_a_run_goes_on_under_a_new_prompt_with_what_it_had(runtime, shop, carry_on, refused):
    old, new = shop.flow(), shop.flow("2", prompts=["b"])
    run = await runtime.run(old)
    with refused("plan.changed") as changed:
        await runtime.resume(run.id, new)
    assert "affidavit upgrade" in changed.value.message
    after = await upgraded(runtime, run, new)
    assert (after.status, after.waiting_on, after.spent) == ("waiting", run.waiting_on, run.spent)
    assert after.fingerprint == new.program().plan.fingerprint
    assert "version: 1 -> 2" in after.warnings[0]
    with refused("plan.changed"):
        await runtime.resume(run.id, old)
    done = await carry_on(runtime, after, new)
    assert (done.status, done.outputs["work"]) == ("accepted", ["reply 1", "paid 5", "reply 2"])
    assert (shop.prompts, shop.bank.sent) == (["a", "bye 2"], [1, 5])
    assert (await runtime.run(new, run_id=run.id)).status == "accepted"
    report = await runtime.replay(run.id, new)
    assert (report.verdict, report.differences) == ("acceptable_with_warnings", ())
    assert (await runtime.rejudge(run.id, af.Policy())).status == "accepted"
    fork = await runtime.fork(run.id, new)
    assert (fork.status, len(shop.prompts), shop.bank.sent) == ("accepted", 2, [1, 5])


async def test_a_check_and_a_second_upgrade_record_nothing(runtime, shop, carry_on):
    run, new = await runtime.run(shop.flow()), shop.flow("2", prompts=["b"])
    before = await events_of(runtime, run)
    assert await runtime.upgrade(new, by="ci", check=True) == {run.id: None}
    await upgraded(runtime, run, shop.flow())
    assert await events_of(runtime, run) == before
    await upgraded(runtime, run, new)
    once = await events_of(runtime, run)
    await upgraded(runtime, run, new)
    assert await events_of(runtime, run) == once
    await upgraded(runtime, run, shop.flow("3", prompts=["c"]))
    back = await upgraded(runtime, run, shop.flow())
    assert (await carry_on(runtime, back, shop.flow())).status == "accepted"
    assert shop.prompts == ["a", "bye 1"]


@in_virtual_time
async def test_a_prompt_that_changes_under_the_same_plan_is_paired_and_binds(runtime, shop):
    run, new = await runtime.run(shop.flow()), shop.flow(prompts=["b"])
    await runtime.approve(run.id, by="ops")
    assert "affidavit upgrade" in (await runtime.resume(run.id, new)).failure.message
    warning = " ".join((await upgraded(runtime, run, new)).warnings)
    assert f"to new code, still under plan {run.fingerprint[:12]}." in warning
    third = await runtime.resume(run.id, shop.flow(prompts=["c"]))
    assert third.failure.code == "resume.diverged"
    assert (await runtime.resume(run.id, new)).status == "accepted"
    assert (shop.prompts, shop.bank.sent) == (["a", "bye 1"], [1, 5])


@in_virtual_time
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"held": 2}, "differs at $.cents"),
        ({"held": 0}, "hold"),
        ({"paid": 6}, "differs at $.cents"),
        ({"prompts": ["a"]}, "think"),
        ({"prompts": ["b", "a"]}, "another place"),
        ({"prompts": ["new", "a", "b"]}, "another place"),
        ({"prompts": ["a", "b", "new"]}, "think"),
        ({"budget": af.Budget(usd="0.01")}, "usd budget"),
    ],
)
async def test_a_refused_run_is_left_for_the_old_code(runtime, shop, carry_on, change, said):
    old = shop.flow(prompts=["a", "b"])
    run = await runtime.run(old)
    refusal = await refusal_of(runtime, run, shop.flow("2", **{"prompts": ["a", "b"], **change}))
    assert (refusal.code, said in refusal.message) == ("upgrade.refused", True), refusal.message
    assert (await carry_on(runtime, run, old)).status == "accepted"
    assert (shop.prompts, shop.bank.sent) == (["a", "b", "bye 1"], [1, 5])


async def test_a_new_plan_that_could_not_start_a_run_upgrades_none(reopen, shop, flow_of, carry_on):
    async def work() -> str:
        return await shop.pay(5)

    old, new = flow_of(work, shop.pay), flow_of(work, shop.pay, shop.think)
    async with reopen(grant=af.Grant(effects=["write"])) as runtime:
        run = await runtime.run(old)
        with pytest.raises(af.Refusal) as at_the_start:
            await runtime.run(new)
        assert (await refusal_of(runtime, run, new)).code == at_the_start.value.code
        assert (await carry_on(runtime, run, old)).status == "accepted"


async def test_the_old_plan_stays_in_the_record(runtime, shop, tmp_path):
    run = await upgraded(runtime, await runtime.run(shop.flow()), shop.flow("2"))
    await runtime.export(run.id, tmp_path / "run.zip")
    with zipfile.ZipFile(tmp_path / "run.zip") as packet:
        held = b"".join(map(packet.read, packet.namelist()))
    assert [f'"version":"{version}"'.encode() in held for version in "123"] == [True, True, False]


async def test_only_the_runs_whose_write_changes_are_refused(runtime, shop, monkeypatch):
    monkeypatch.setattr("affidavit.runtime.upgrades._AT_ONCE", 2)
    runs = [await runtime.run(shop.flow(), {"bonus": n % 2}) for n in range(5)]
    outcomes = await runtime.upgrade(shop.flow("2"), by="ci")
    assert [outcomes.pop(run.id) is None for run in runs] == [True, False, True, False, True]
    assert not outcomes
    await runtime.cancel(runs[0].id)
    named = await runtime.upgrade(shop.flow("2"), by="ci", run_ids=[runs[0].id, "none"])
    assert [refusal.code for refusal in named.values()] == ["run.sealed", "run.unknown"]


@in_virtual_time
async def test_a_new_read_is_sent_once_and_kept(runtime, shop, carry_on):
    @af.tool(effect="read")
    async def large() -> str:
        return "x" * 3_000_000

    async def first():
        return await shop.look("policy") + str(len(await large()))

    run = await runtime.run(shop.flow())
    shop.tools.append(large)
    new = shop.flow("2", first=first)
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, shop.reads, shop.prompts) == ("accepted", ["policy"], ["a", "bye 2"])
    assert (await runtime.replay(run.id, new)).verdict == "acceptable_with_warnings"


async def test_a_trial_sends_no_approved_write(runtime, shop):
    run, new = await runtime.run(shop.flow()), shop.flow("2")
    await runtime.approve(run.id, by="ops")
    await upgraded(runtime, run, new)
    assert shop.bank.sent == [1]
    assert (await runtime.resume(run.id, new)).status == "accepted"


async def test_an_answer_during_the_trial_is_kept(runtime, shop, reopen):
    run, passes = await runtime.run(shop.flow()), []
    checking, answered = anyio.Event(), anyio.Event()

    async def first():
        passes.append(checking.set())
        await answered.wait()

    new = shop.flow("2", prompts=["b"], first=first)
    async with reopen() as other, anyio.create_task_group() as tasks:
        tasks.start_soon(upgraded, runtime, run, new)
        await checking.wait()
        await other.approve(run.id, by="ops")
        answered.set()
    assert len(passes) == 2
    assert (await runtime.resume(run.id, new)).status == "accepted"
    assert (shop.prompts, shop.bank.sent) == (["a", "bye 2"], [1, 5])


async def test_a_run_that_the_old_code_finishes_meanwhile_is_not_upgraded(runtime, shop, carry_on):
    run, checking, finished = await runtime.run(shop.flow()), anyio.Event(), anyio.Event()

    async def first():
        checking.set()
        await finished.wait()

    async def finish():
        await checking.wait()
        await carry_on(runtime, run, shop.flow())
        finished.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(finish)
        outcomes = await runtime.upgrade(shop.flow("2", first=first), by="ci")
    assert (outcomes[run.id].code, shop.bank.sent) == ("run.sealed", [1, 5])


async def test_a_running_run_is_busy_and_a_crashed_one_is_upgraded(
    runtime, bank, paying, crash_image
):
    pay = bank.tool("hang", reconcile=bank.look_up)
    run = await runtime.start(paying(pay, 5, version="1"))
    await bank.receives(1)
    new = paying(pay, 5, 6, version="2")
    assert (await runtime.upgrade(new, by="ci"))[run.id].code == "run.busy"
    async with af.open_runtime(crash_image()) as later:
        assert (await upgraded(later, run, new)).status == "interrupted"
        assert bank.sent == [5]
        assert (await later.resume(run.id, new)).outputs["work"] == ["found 5", "paid 6"]


@in_virtual_time
async def test_an_answer_covers_only_its_question_and_an_open_one_is_asked_anew(runtime, flow_of):
    def asking(*questions):
        async def work(ctx: af.Context):
            return [await ctx.ask(question) for question in questions]

        return flow_of(work, version="-".join(questions))

    run = await runtime.run(asking("who", "why"))
    await runtime.answer(run.id, "me", by="ops")
    run = await runtime.resume(run.id, asking("who", "why"))
    assert "ctx.ask" in (await refusal_of(runtime, run, asking("whom", "why"))).message
    assert (await upgraded(runtime, run, asking("who", "when"))).waiting_on == ()
    [request] = (await runtime.resume(run.id, asking("who", "when"))).waiting_on
    await runtime.answer(run.id, "now", by="ops", request=request.id)
    assert (await runtime.resume(run.id, asking("who", "when"))).outputs["work"] == ["me", "now"]


def two_steps(shop, prompt="a", *, holds="quote", first="quote"):
    flow = af.Flow("shop", version=f"{prompt}-{holds}-{first}")

    @flow.step(id=first, tools=[shop.think, shop.hold])
    async def quote() -> str:
        if holds == "quote":
            await shop.hold(1)
        return await shop.think(prompt)

    @flow.step(tools=[shop.pay, *[shop.hold] * (holds == "payment")], needs=[first])
    async def payment() -> str:
        receipt = await shop.pay(5)
        if holds == "payment":
            await shop.hold(1)
        return receipt

    return flow


@in_virtual_time
async def test_a_finished_step_stands_and_its_replay_proves_nothing(runtime, shop, carry_on):
    run, new = await runtime.run(two_steps(shop)), two_steps(shop, "b")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, shop.prompts, shop.bank.sent) == ("accepted", ["a"], [1, 5])
    assert (await runtime.replay(run.id, new)).verdict == "non_certifiable"
    moved = two_steps(shop, holds="payment")
    assert (await runtime.replay(run.id, moved)).verdict == "unacceptable"


@in_virtual_time
async def test_a_write_that_has_moved_is_not_sent_again(runtime, shop, carry_on):
    run = await runtime.run(two_steps(shop))
    assert "is gone" in (await refusal_of(runtime, run, two_steps(shop, first="offer"))).message
    moved = two_steps(shop, holds="payment")
    stopped = await carry_on(runtime, await upgraded(runtime, run, moved), moved)
    assert (stopped.failure.code, shop.bank.sent) == ("resume.diverged", [1, 5])
    assert "hold" in (await refusal_of(runtime, run, moved)).message
    await upgraded(runtime, run, two_steps(shop))
    assert (await runtime.resume(run.id, two_steps(shop))).status == "accepted"


@pytest.mark.parametrize("was_checked", [False, True])
async def test_a_new_or_changed_check_runs_before_anything_is_sent(
    runtime, shop, carry_on, was_checked
):
    old, new = two_steps(shop), two_steps(shop, "b")

    def lenient(quote: str) -> bool:
        return True

    def strict(quote: str) -> bool:
        return False

    if was_checked:
        old.check(lenient, name="sound")
    new.check(strict, name="sound")
    done = await carry_on(runtime, await upgraded(runtime, await runtime.run(old), new), new)
    assert (done.status, shop.bank.sent) == ("rejected", [1])


async def test_a_changed_judge_is_asked_anew(runtime, shop, carry_on, tmp_path):
    old, new = two_steps(shop), two_steps(shop, "b")

    @old.check(name="fair", tools=[shop.think])
    async def fair(quote: str) -> bool:
        return bool(await shop.think("fair?"))

    @new.check(name="fair", tools=[shop.think])
    async def fairer(quote: str) -> bool:
        return await shop.think("really fair?") == "reply 3"

    done = await carry_on(runtime, await upgraded(runtime, await runtime.run(old), new), new)
    assert (done.status, shop.prompts) == ("accepted", ["a", "fair?", "really fair?"])
    await runtime.export(done.id, tmp_path / "run.zip")
    assert af.verify_packet(tmp_path / "run.zip").problems == ()


async def test_an_open_step_can_take_the_output_of_a_new_one(runtime, shop, carry_on, flow_of):
    async def work(rate: str = "") -> str:
        return await shop.think("a" + rate) + await shop.pay(5)

    run, new = await runtime.run(flow_of(work, *shop.tools)), flow_of(work, *shop.tools)

    @new.step(tools=[shop.look])
    async def rate() -> str:
        return await shop.look("rate")

    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert (done.status, shop.reads, shop.prompts) == ("accepted", ["rate"], ["a"])


async def test_a_new_budget_takes_over(runtime, shop):
    def within(calls):
        return shop.flow(budget=af.Budget(calls=calls, on_exhaustion="wait"))

    run = await runtime.run(within(1))
    assert [request.kind for request in run.waiting_on] == ["budget"]
    assert (await upgraded(runtime, run, within(9))).waiting_on == ()
    run = await runtime.resume(run.id, within(9))
    assert [request.kind for request in run.waiting_on] == ["approval"]


async def test_child_flows_and_map_items_are_upgraded_too(runtime, shop, carry_on, flow_of):
    def parent(version, prompt):
        async def about(item: str) -> str:
            return await shop.think(prompt + item)

        async def muse() -> str:
            return await shop.think(prompt)

        ended = flow_of(muse, shop.think, name="ended", version=version)

        async def work(ctx: af.Context):
            mapped = await ctx.map(about, ["x", "y"])
            await ctx.run(ended)
            return mapped, str((await ctx.run(shop.flow(version, prompts=[prompt]))).status)

        return flow_of(work, *shop.tools, version=version)

    run, new = await runtime.run(parent("1", "a")), parent("2", "b")
    done = await carry_on(runtime, await upgraded(runtime, run, new), new)
    assert done.status == "accepted", done.failure
    assert done.outputs["work"][1] == "accepted"
    assert (sorted(shop.prompts), shop.bank.sent) == (["a", "a", "ax", "ay", "bye 2"], [1, 5])


async def test_an_edit_is_kept(runtime, shop):
    run, new = await runtime.run(shop.flow()), shop.flow("2", prompts=["b"])
    await runtime.approve(run.id, by="ops", arguments={"cents": 3})
    assert "pay" in (await refusal_of(runtime, run, shop.flow("2", paid=3))).message
    await upgraded(runtime, run, new)
    assert ((await runtime.resume(run.id, new)).status, shop.bank.sent) == ("accepted", [1, 3])


@in_virtual_time
async def test_an_append_must_be_made_again_and_a_trial_makes_none(
    runtime, shop, flow_of, carry_on
):
    def chat(version, *said):
        async def work(ctx: af.Context):
            history = await ctx.session.items()
            await ctx.session.append(*said)
            await shop.think(f"{version} {history}")
            await shop.pay(5)
            await ctx.session.append("paid")

        return flow_of(work, *shop.tools, version=version)

    run = await runtime.run(chat("1", "hi"), session="chat")
    for changed in (chat("2"), chat("2", "hello")):
        assert "ctx.session.append" in (await refusal_of(runtime, run, changed)).message
    await upgraded(runtime, run, chat("2", "hi"))
    assert list(await runtime.session_items("chat")) == ["hi"]
    assert (await carry_on(runtime, run, chat("2", "hi"))).status == "accepted"
    assert (list(await runtime.session_items("chat")), shop.prompts) == (["hi", "paid"], ["1 []"])
