"""An erasure that comes after a run's items were found, and before the run's record says so."""

import pytest

import affidavit as af
from affidavit.actors.mail import messages as m
from affidavit.actors.system import System
from affidavit.runtime import sessions
from tests.host.runtime.sessions.chats import CHAT, go_on, say, seen

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def erase_before(runtime, monkeypatch):
    """Has a run erased just before the planner gets its `nth` request of a kind."""

    def arrange(kind, run, nth=1):
        drive, refusals, count = System.drive, [], 0

        async def erasing(system, request):
            nonlocal count
            count += isinstance(request, kind)
            if isinstance(request, kind) and count == nth:
                try:
                    await runtime.erase(run_id=run.id, by="bob")
                except af.Refusal as refusal:
                    refusals.append(refusal.code)
            return await drive(system, request)

        monkeypatch.setattr(System, "drive", erasing)
        return refusals

    return arrange


def reading(last):
    flow = af.Flow("chat", version=str(last))

    @flow.step
    async def turn(ctx: af.Context) -> list[str]:
        items = await ctx.session.items(last=last)
        await ctx.ask("Go on?")
        return items

    return flow


async def test_a_fork_whose_items_are_erased_as_it_starts_is_refused_and_runs_nothing(
    runtime, erase_before
):
    old, parent = await say(runtime, "a"), await say(runtime, "b", asks=True)
    erase_before(m.Start, old)
    with pytest.raises(af.Refusal, match="erased or dropped"):
        await runtime.fork(parent.id, CHAT)
    runs = await runtime.runs(session="s")
    assert [run.status for run in runs] == ["cancelled", "cancelled", "accepted"]
    stepped = await runtime.sql("SELECT DISTINCT run_id FROM events WHERE kind = 'step.started'")
    assert set(stepped.rows) == {(old.id,), (parent.id,)}
    assert (await runtime.audit()).ok


async def test_once_a_fork_is_on_record_its_items_are_spared(runtime, erase_before):
    old, parent = await say(runtime, "a"), await say(runtime, "b")
    refusals = erase_before(m.Resume, old)
    fork = await runtime.fork(parent.id, CHAT)
    assert (refusals, seen(fork)) == (["run.busy"], ["a"])
    assert (await runtime.replay(fork.id, CHAT)).verdict == "acceptable"


@pytest.mark.parametrize(
    ("nth", "refused", "items"), [(1, [], ["b"]), (2, ["run.busy"], ["a", "b"])]
)
async def test_an_upgraded_run_can_go_on_whenever_what_its_trial_read_is_erased(
    runtime, erase_before, nth, refused, items
):
    old, _ = await say(runtime, "a"), await say(runtime, "b")
    run, new = await runtime.run(reading(1), session="s"), reading(2)
    refusals = erase_before(m.Upgrade, old, nth)
    assert await runtime.upgrade(new, by="ann") == {run.id: None}
    assert (seen(await go_on(runtime, run, new)), refusals) == (items, refused)
    assert (await runtime.audit()).ok


async def test_a_run_whose_upgrade_gets_no_further_than_its_reads_goes_on_under_the_old_code(
    runtime, monkeypatch
):
    async def fail(*_):
        raise af.Refusal("run.busy", "Not now.")

    await say(runtime, "a")
    await say(runtime, "b")
    run = await runtime.run(old := reading(1), session="s")
    monkeypatch.setattr(sessions, "are_still_there", fail)
    assert (await runtime.upgrade(reading(2), by="ann"))[run.id].code == "run.busy"
    assert (await runtime.wait(run.id)).status == "waiting"
    assert seen(await go_on(runtime, run, old)) == ["b"]
    assert (await runtime.replay(run.id, old)).verdict == "acceptable"
