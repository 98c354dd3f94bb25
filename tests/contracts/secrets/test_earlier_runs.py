"""A run that began under the first edition of the default rules keeps them."""

from pathlib import Path

import pytest

import affidavit as af
from tests.compatibility.unpacking import unpacked

pytestmark = pytest.mark.anyio

FOLDER = Path(__file__).parent / "format1"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def old(tmp_path, monkeypatch):
    with unpacked(FOLDER / "clear_values.py", tmp_path, monkeypatch) as module:
        yield module


def writes():
    return Path("writes.txt").read_text().splitlines()


@pytest.mark.parametrize("way", ["resume", "join", "fork"])
async def test_an_open_run_goes_on_repeats_no_write_and_replays(old, way):
    before = writes()
    async with af.open_runtime("store") as runtime:
        await runtime.answer("open", "yes", by="ops")
        run = await {
            "resume": lambda: runtime.resume("open", old.flow),
            "join": lambda: runtime.run(old.flow, old.INPUTS, run_id="open"),
            "fork": lambda: runtime.fork("open", old.flow),
        }[way]()
        assert run.status == "accepted", run.reason
        assert (await runtime.replay(run.id, old.flow)).differences == ()
    assert writes() == [*before, old.INPUTS["link"]]


async def test_a_sealed_run_replays_and_its_id_takes_no_other_inputs(old):
    async with af.open_runtime("store") as runtime:
        assert (await runtime.replay("sealed", old.flow)).differences == ()
        with pytest.raises(af.Refusal, match="differs in its inputs"):
            await runtime.run(old.flow, {"link": "another"}, run_id="sealed")


async def test_a_new_run_in_the_same_store_has_the_latest_rules(old):
    before = writes()
    async with af.open_runtime("store") as runtime:
        run = await runtime.run(old.flow, old.INPUTS)
        assert old.TOKEN not in repr(await runtime.trace(run.id))
    assert (run.failure.code, writes()) == ("call.masked", before)
