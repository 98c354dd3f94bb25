"""Undos in forks, upgrades, replays of changed code, and packets."""

import pytest

import affidavit as af
from tests.host.runtime.undo.test_endings import replays
from tests.host.runtime.undo.travel import ALL, BACKWARDS, Travel, ask, ask_and_fail, fail

pytestmark = pytest.mark.anyio


async def test_forking_undoes_nothing(runtime):
    travel = Travel()
    run = await runtime.run(travel.flow(ask))
    assert (await runtime.fork(run.id, travel.flow())).status == "accepted"
    assert ((await runtime.get(run.id)).status, travel.log) == ("cancelled", ALL)


@pytest.mark.parametrize("asked_for", [ALL, ["seat"], []])
@pytest.mark.parametrize("forks", [1, 2])
async def test_a_fork_undoes_what_it_inherited_from_an_open_parent(runtime, asked_for, forks):
    travel = Travel()
    run = await runtime.run(travel.flow(ask))
    for _ in range(forks - 1):
        await runtime.fork(run.id, travel.flow(ask, things=asked_for))
    fork = await runtime.fork(run.id, flow := travel.flow(fail, things=asked_for))
    assert (fork.status, fork.warnings, travel.log) == ("failed", (), ALL + BACKWARDS)
    await replays(runtime, fork, flow)


async def test_a_fork_never_undoes_what_a_sealed_parent_left(runtime):
    travel = Travel()
    run = await runtime.run(travel.flow())
    await runtime.fork(run.id, travel.flow(ask, things=[*ALL, "bus"]))
    fork = await runtime.fork(run.id, travel.flow(fail, things=[*ALL, "bus"]))
    assert (fork.status, travel.log) == ("failed", [*ALL, "bus", "-bus"])


async def test_a_fork_never_undoes_what_its_parent_kept(runtime):
    travel = Travel()

    async def keep(ctx):
        await ctx.keep()
        await travel.book("bus")
        await ask(ctx)

    run = await runtime.run(travel.flow(keep))
    assert (await runtime.fork(run.id, travel.flow(keep))).status == "waiting"
    fork = await runtime.fork(run.id, travel.flow(fail, things=[*ALL, "bus"]))
    assert (fork.status, travel.log) == ("failed", [*ALL, "bus", "-bus"])


async def test_a_fork_makes_an_undone_write_anew_with_a_new_key_and_approval(runtime):
    travel = Travel({"approval": True})
    run = await runtime.run(flow := travel.flow(fail, things=["seat"]))
    for then in (fail, None):
        await runtime.approve(run.id, by="ann")
        assert (await runtime.resume(run.id, flow)).status == "failed"
        run = await runtime.fork(run.id, flow := travel.flow(then, things=["seat"]))
        assert ([each.kind for each in run.waiting_on], travel.held) == (["approval"], [])
    await runtime.approve(run.id, by="ann")
    assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert (travel.held, len(set(travel.keys))) == (["seat"], 3)


async def test_a_fork_takes_over_from_a_run_that_is_half_undone(runtime):
    travel = Travel()
    travel.broken.add("-room")
    run = await runtime.run(travel.flow(fail))
    travel.broken.clear()
    await runtime.fork(run.id, travel.flow(ask))
    assert ((await runtime.get(run.id)).status, travel.log) == ("failed", [*ALL, "-car", "car"])
    assert ((await runtime.fork(run.id, travel.flow(fail))).status, travel.held) == ("failed", [])


async def test_a_fork_goes_through_its_parents_undo_again(runtime):
    travel = Travel()

    async def take_the_train(ctx):
        await ctx.undo()
        await travel.book("train")
        await ask(ctx)

    run = await runtime.run(flow := travel.flow(take_the_train, things=["seat"]))
    assert (await runtime.fork(run.id, flow)).status == "waiting"
    assert travel.log == ["seat", "-seat", "train", "seat", "-seat"]


async def test_an_adopted_write_is_undone_as_it_was_sent(runtime):
    travel = Travel()
    run = await runtime.run(travel.flow(ask, things=["seat"]))
    await runtime.fork(run.id, travel.flow(ask, things=["berth"]), adopt=["book"])
    fork = await runtime.fork(run.id, travel.flow(fail, things=["berth"]))
    assert (fork.status, travel.log) == ("failed", ["seat", "-seat"])


async def test_a_fork_must_be_told_what_to_do_with_a_call_that_was_partly_undone(runtime):
    travel = Travel()

    @af.tool(effect="write")
    async def package() -> None:
        await travel.book("room")

    def flow(then):
        async def work(ctx):
            await package()
            await then(ctx)

        return travel.flow(work, things=[], step={"tools": [travel.book, package]})

    run = await runtime.run(flow(fail))
    with pytest.raises(af.Refusal, match="its write with book was undone"):
        await runtime.fork(run.id, flow(ask))
    await runtime.fork(run.id, flow(ask), repeat=["package"])
    assert travel.log == ["room", "-room", "room"]


def flow_with(book, then, version):
    flow = af.Flow("trip", version=version)

    @flow.step(tools=[book])
    async def trip(ctx: af.Context) -> None:
        await book("seat")
        await then(ctx)

    return flow


def plain_book(undo=None):
    @af.tool(effect="write", undo=undo)
    async def book(what: str) -> str:
        return f"ref-{what}"

    return book


async def test_an_upgrade_mends_an_undo_that_fails(runtime):
    travel, released = Travel(), []
    travel.broken.add("-seat")
    run = await runtime.run(flow_with(travel.book, fail, "1"))

    @af.tool(effect="write")
    async def release(what: str, result: str) -> None:
        released.append(result)

    mended = flow_with(plain_book(release), fail, "2")
    assert await runtime.upgrade(mended, by="ann") == {run.id: None}
    await runtime.approve(run.id, by="ann")
    assert ((await runtime.resume(run.id, mended)).status, released) == ("failed", ["ref-seat"])


async def test_an_upgrade_cannot_drop_an_undo_that_may_be_needed(runtime):
    run = await runtime.run(flow_with(Travel().book, ask_and_fail, "1"))
    refusals = await runtime.upgrade(flow_with(plain_book(), ask_and_fail, "2"), by="ann")
    assert "may yet have to be undone" in refusals[run.id].message


async def test_an_upgrade_goes_past_an_undo_and_cannot_drop_it(runtime):
    travel = Travel()

    async def undo_and_ask(ctx):
        await ctx.undo()
        await ask(ctx)

    run = await runtime.run(flow_with(travel.book, undo_and_ask, "1"))
    assert (await runtime.upgrade(flow_with(travel.book, ask, "2"), by="ann"))[run.id] is not None
    flow = flow_with(travel.book, undo_and_ask, "2")
    assert await runtime.upgrade(flow, by="ann") == {run.id: None}
    assert travel.log == ["seat", "-seat"]


async def test_a_fork_without_the_undo_asks_a_person(runtime):
    run = await runtime.run(flow_with(Travel().book, ask, "1"))
    [request] = (await runtime.fork(run.id, flow_with(plain_book(), fail, "2"))).waiting_on
    assert (request.kind, request.arguments) == ("undo", {"what": "seat"})
    assert "no longer has book with an undo" in request.objection


@pytest.mark.parametrize("change", ["dropped", "added", "other arguments"])
async def test_a_replay_shows_a_changed_undo(runtime, change):
    @af.tool(effect="write")
    async def release(what: str) -> None:
        pass

    was = plain_book() if change == "added" else Travel().book
    now = plain_book(None if change == "dropped" else release)
    run = await runtime.run(flow_with(was, fail, "1"))
    report = await runtime.replay(run.id, flow_with(now, fail, "1"))
    assert report.verdict == "unacceptable"
    assert any(each.kind == "write" for each in report.differences)


async def test_sql_and_a_packet_show_each_undo_with_its_write(runtime, tmp_path):
    travel = Travel()
    travel.broken.add("-seat")
    run = await runtime.run(travel.flow(fail, things=["seat", "room"]))
    await runtime.deny(run.id, by="ann")
    found = await runtime.sql(
        "SELECT w.tool, u.tool, u.status FROM calls u JOIN calls w ON u.undoes = w.call_id "
        "ORDER BY u.seq"
    )
    assert list(found.rows) == [("book", "release", "returned"), ("book", "release", "failed")]
    await runtime.export(run.id, tmp_path / "run.zip")
    report = af.verify_packet(tmp_path / "run.zip")
    says = {link.id: link.says for link in report.walk}
    undos = [link for link in report.walk if link.kind == "call" and link.rests_on]
    assert [(link.says, says[link.rests_on[0]]) for link in undos] == [
        ("write release: returned", "write book: returned, and undone"),
        ("write release: failed", "write book: returned"),
    ]
    assert "was not undone" in report.contents.warnings[0]


async def test_a_fork_is_not_given_a_reused_result_whose_write_was_undone(runtime):
    travel = Travel({"once_per": lambda what: what})
    run = await runtime.run(travel.flow(fail, things=["seat", "seat"]))
    assert travel.log == ["seat", "-seat"]
    fork = await runtime.fork(run.id, travel.flow(things=["seat", "seat"]))
    first, second = (await runtime.trace(fork.id)).steps[0].calls
    assert (fork.status, travel.held) == ("accepted", ["seat"])
    assert (first.reused, second.reused_from) == (False, fork.id)
