"""What erasure and drops do to a session's list."""

import pytest

import affidavit as af
from tests.host.runtime.sessions.chats import CHAT, go_on, say, seen

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """The store does all this in its own thread, and each erasure copies the database."""
    return "trio"


@pytest.mark.slow
async def test_new_reads_skip_erased_items_and_a_replay_that_needs_one_has_no_verdict(runtime):
    runs = [await say(runtime, item) for item in ("a", "yes", "yes")]
    await runtime.erase(run_id=runs[1].id, by="ann")
    later = await say(runtime, "d", last=2)
    assert seen(later) == ["a", "yes"]
    assert (await runtime.replay(later.id, CHAT)).verdict == "acceptable"
    report = await runtime.replay(runs[2].id, CHAT)
    assert report.verdict == "non_certifiable"
    assert "erased or dropped" in report.differences[0].message
    with pytest.raises(af.Refusal, match="erased or dropped"):
        await runtime.fork(runs[2].id, CHAT)
    assert (await runtime.audit()).ok


async def test_erasing_a_session_spares_what_an_open_run_has_read_until_that_ends(runtime):
    old, read = await say(runtime, "a"), await say(runtime, "b")
    parked = await say(runtime, "c", last=1, asks=True)
    other = await say(runtime, "x", session="other")
    report = await runtime.erase(session="s", by="ann")
    assert (report.runs, report.left_open) == ((old.id,), 2)
    left = [(run.run_id, run.is_open, run.held_by) for run in report.left]
    assert left == [(read.id, False, (parked.id,)), (parked.id, True, ())]
    assert not report.complete
    aged = await runtime.erase(before=other.started_at, by="ann")
    assert [run.run_id for run in aged.left] == [read.id]
    assert seen(await go_on(runtime, parked)) == ["b"]
    report = await runtime.erase(session="s", by="ann")
    assert (report.runs, report.complete) == ((read.id, parked.id), True)
    assert seen(await say(runtime, "d")) == []
    assert [await runtime.session_items(name) for name in ("s", "other")] == [["d"], ["x"]]


@pytest.mark.slow
async def test_dropped_items_keep_their_places_and_what_they_replaced_stays_gone(runtime, tmp_path):
    await say(runtime, "a")
    parked = await say(runtime, "b", asks=True)
    await say(runtime, "summary", replace=True)
    report = await runtime.archive(tmp_path / "archive", drop=True, by="ann")
    assert report.dropped == 1
    assert seen(await say(runtime, "c")) == []
    assert seen(await go_on(runtime, parked)) == ["a"]
    assert await runtime.session_items("s") == ["c"]
    assert (await runtime.audit()).ok


@pytest.mark.slow
async def test_a_session_is_erased_in_an_archive_too(runtime, tmp_path):
    archive, mine = tmp_path / "archive", await say(runtime, "a")
    await say(runtime, "x", session="other")
    await runtime.archive(archive, drop=True, by="ann")
    assert (await runtime.erase(session="s", by="ann")).archives
    report = await runtime.erase(session="s", by="ann", archive=archive)
    assert (report.runs, report.archives) == ((mine.id,), ())


@pytest.mark.slow
async def test_a_fork_of_a_fork_keeps_the_items_that_it_has_yet_to_read_again(runtime):
    flow = af.Flow("gated")

    @flow.step
    async def gate(ctx: af.Context, asks: bool) -> None:
        if asks:
            await ctx.ask("Go on?")

    @flow.step
    async def turn(ctx: af.Context, gate: None) -> list[str]:
        return await ctx.session.items()

    old = await say(runtime, "a")
    first = await runtime.run(flow, {"asks": False}, session="s")
    for _ in range(2):
        fork = await runtime.fork(first.id, flow, inputs={"asks": True})
    assert old.id not in (await runtime.erase(session="s", by="ann")).runs
    assert seen(await go_on(runtime, fork, flow)) == ["a"]
