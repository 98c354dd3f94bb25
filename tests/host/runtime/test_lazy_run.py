"""A `Run` works out some fields when they are read, and is the same value as if it hadn't."""

import copy
import gc
import pickle

import attrs
import pytest

import affidavit as af
from affidavit.contracts.record.state import Record
from affidavit.contracts.summaries import runs

pytestmark = pytest.mark.anyio


@pytest.fixture
def flow():
    flow = af.Flow("checked")
    flow.step(lambda: 1, id="one")
    flow.step(lambda: "kept back", id="two", visibility="restricted")

    @flow.check(blocking=False)
    def even(one):
        return af.Finding(False, "it is odd")

    return flow


@pytest.mark.parametrize(
    "use", [repr, attrs.asdict, attrs.evolve, copy.copy, copy.deepcopy, pickle.dumps]
)
async def test_an_unread_run_is_like_one_made_from_its_fields(runtime, flow, use):
    read = await runtime.run(flow)
    whole = af.Run(**attrs.asdict(read, recurse=False))
    assert "it is odd" in [found.reason for found in whole.findings]
    unread = await runtime.get(read.id, flow)
    if use is pickle.dumps:
        assert pickle.loads(pickle.dumps(unread)) == whole
    else:
        assert use(unread) == use(whole)


async def test_a_field_is_worked_out_once_and_only_if_it_is_read(runtime, flow, monkeypatch):
    sums = []
    monkeypatch.setattr(runs, "spent_of", lambda amounts: sums.append(amounts) or af.Spent())
    run = await runtime.run(flow)
    assert (run.status, sums) == ("accepted", [])
    assert run.spent is run.spent
    assert len(sums) == 1


async def test_an_unread_field_cannot_be_set_or_changed_through_the_outputs(runtime, flow):
    run = await runtime.run(flow)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        run.coverage = None
    assert not hasattr(run, "amounts")
    run.outputs.clear()
    assert run.coverage == af.Coverage(checked=("one",), unchecked=("two",))


async def test_a_run_shows_its_own_moment_when_it_is_read_after_going_on(runtime):
    flow = af.Flow("asks")

    @flow.step
    async def ask(ctx: af.Context):
        return await ctx.ask("why?")

    waiting = await runtime.run(flow)
    await runtime.answer(waiting.id, "because", by="ops")
    ended = await runtime.resume(waiting.id, flow)
    assert (waiting.ended_at, waiting.findings, waiting.spent.artifacts) == (None, (), 0)
    assert ended.ended_at and ended.findings and ended.spent.artifacts


async def test_a_run_keeps_neither_its_record_nor_any_payload(runtime, flow):
    held, waiting = {}, [await runtime.run(flow)]
    while waiting:
        if id(each := waiting.pop()) not in held and not isinstance(each, type):
            held[id(each)] = each
            waiting += gc.get_referents(each)
    assert [each for each in held.values() if isinstance(each, Record | bytes)] == []
