"""Runs that format 1 recorded go on and replay, however hard their calls are to match."""

import json
from pathlib import Path

import pytest

import affidavit as af
from tests.compatibility.unpacking import unpacked
from tests.event_loops import in_virtual_time, on_asyncio

pytestmark = [pytest.mark.anyio, on_asyncio]

FOLDER = Path(__file__).parent / "format1_calls"
LINES = {
    "gather": "B C A",
    "timeout": "too late",
    "stream": "one two",
    "map": "A, no gone, B",
    "child": "confirmed",
    "retry": "steady",
    "one_object": "ann 5, ann 6",
    "two_objects": "ann 5, bob 5",
    "partial": "hello by mail",
    "error": "402 [99]",
    "fork": "A",
}
"""What each step had made of its calls when it asked a person."""


@pytest.fixture
def flows(tmp_path, monkeypatch):
    with unpacked(FOLDER / "hard_calls.py", tmp_path, monkeypatch) as module:
        yield module.FLOWS


@pytest.fixture
def ids(flows):
    return json.loads(Path("ids.json").read_text())


@pytest.fixture
async def opened(ids):
    async with af.open_runtime("store") as runtime:
        yield runtime


def made():
    """The writes, and the other calls, that tools have really made."""
    return [Path(name).read_text().splitlines() for name in ("writes.txt", "reads.txt")]


def assert_faithful(report):
    """Another Python or another version of a package is drift, which earns a warning."""
    assert [difference.message for difference in report.differences] == []
    assert report.verdict in ("acceptable", "acceptable_with_warnings")


@pytest.mark.parametrize("case", LINES)
async def test_an_open_run_goes_on_repeats_no_call_and_replays(case, ids, flows, opened):
    run_id, (writes, reads) = ids[f"{case}-open"], made()
    await opened.answer(run_id, "go", by="ops")
    run = await opened.resume(run_id, flows[case])
    assert (run.status, run.outputs) == ("accepted", {"result": f"go: {LINES[case]}"}), run.reason
    assert_faithful(await opened.replay(run_id, flows[case]))
    assert made() == [[*writes, f"{case}-open go: {LINES[case]}"], reads]
    assert (await opened.audit()).ok


@pytest.mark.parametrize("case", LINES)
async def test_an_open_run_that_is_resumed_too_early_still_goes_on(case, ids, flows, opened):
    run_id, (writes, reads) = ids[f"{case}-open"], made()
    assert (await opened.resume(run_id, flows[case])).status == "waiting"
    await opened.answer(run_id, "go", by="ops")
    assert (await opened.resume(run_id, flows[case])).status == "accepted"
    assert made() == [[*writes, f"{case}-open go: {LINES[case]}"], reads]


@pytest.mark.parametrize("case", LINES)
@in_virtual_time
async def test_a_new_fork_of_an_open_run_repeats_no_write(case, ids, flows, opened):
    writes, _ = made()
    fork = await opened.fork(ids[f"{case}-open"], flows[case])
    assert [request.kind for request in fork.waiting_on] == ["question"], fork.reason
    await opened.answer(fork.id, "go", by="ops")
    assert (await opened.resume(fork.id, flows[case])).status == "accepted"
    assert made()[0] == [*writes, f"{case}-open go: {LINES[case]}"]
    assert_faithful(await opened.replay(fork.id, flows[case]))


@pytest.mark.parametrize("case", LINES)
async def test_a_sealed_run_replays_and_makes_no_call(case, ids, flows, opened):
    run_id, before = ids[f"{case}-sealed"], made()
    assert (await opened.get(run_id)).outputs == {"result": f"done: {LINES[case]}"}
    assert_faithful(await opened.replay(run_id, flows[case]))
    assert made() == before


@pytest.mark.slow
@pytest.mark.parametrize("case", LINES)
async def test_an_open_run_is_upgraded_and_repeats_no_call(case, ids, flows, opened):
    run_id, (writes, reads), flow = ids[f"{case}-open"], made(), flows[case]
    flow.check(_is_text)
    assert await opened.upgrade(flow, by="ci", run_ids=[run_id]) == {run_id: None}
    await opened.answer(run_id, "go", by="ops")
    run = await opened.resume(run_id, flow)
    assert (run.status, run.outputs) == ("accepted", {"result": f"go: {LINES[case]}"}), run.reason
    assert_faithful(await opened.replay(run_id, flow))
    assert made() == [[*writes, f"{case}-open go: {LINES[case]}"], reads]


def _is_text(result: str) -> bool:
    return isinstance(result, str)
