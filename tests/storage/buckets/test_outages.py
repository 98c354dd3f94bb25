"""A payload store that is out of reach for a while."""

from contextlib import suppress
from pathlib import Path

import anyio
import pytest

import affidavit as af
from affidavit.actors.store_access import RecentPayloads
from tests.storage.either import sql

pytestmark = pytest.mark.anyio


class Flaky(af.FolderPayloadStore):
    down = False

    def for_store(self, store_id):
        return self  # A copy would have a `down` of its own.

    def put(self, tenant, blobs):
        self._reach()
        super().put(tenant, blobs)

    def get(self, tenant, refs):
        self._reach()
        return super().get(tenant, refs)

    def _reach(self):
        if self.down:
            raise ConnectionError("no answer")


def shop(blobs, paid, reader):
    """The payload store goes down in the write. Then `reader` needs a payload from before."""

    @af.tool(effect="write")
    async def pay(what: str) -> str:
        paid.append(what)
        blobs.down = blobs.down or len(paid) == 1
        return f"paid for {what}"

    @af.tool(effect="read")
    async def look() -> str:
        return "seen"

    flow, child = af.Flow("shop"), af.Flow("child")
    child.step(lambda: "early", id="early")
    child.step(lambda: pay_later(), id="late", tools=[pay], needs=["early"])

    async def pay_later():
        return await pay("the child")

    @flow.step(tools=[pay, look])
    async def payment(item: str, ctx: af.Context) -> str:
        if reader == "child":
            return (await ctx.run(child)).outputs["late"]
        note = await ctx.artifact("a note")
        await look()
        receipt = await pay(item)
        try:
            await {"guard": look, "load": lambda: ctx.load(note)}.get(
                reader, anyio.lowlevel.checkpoint
            )()
        except Exception:
            return "swallowed"
        return receipt

    if reader == "guard":
        flow.guard(lambda call, calls: True, name="fine", tools=[look])
    if reader == "check":
        flow.check(lambda item, payment: True, name="fine")
    if reader == "step":
        flow.step(lambda item, payment: item, id="after")
    return flow


@pytest.mark.parametrize("reader", ["none", "check", "guard", "step", "load", "child"])
async def test_an_outage_decides_nothing_and_loses_no_receipt(store, tmp_path, monkeypatch, reader):
    if reader != "none":
        monkeypatch.setattr(RecentPayloads, "add", lambda *_: None)
    blobs, paid = Flaky(tmp_path / "blobs"), []
    flow = shop(blobs, paid, reader)
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        with suppress(af.Refusal):  # With nothing cached, the run can't even be read.
            await runtime.run(flow, {"item": "tea"}, run_id="one")
        assert (await runtime.sql("SELECT status FROM runs")).rows == (("interrupted",),)
        with pytest.raises(af.Refusal, match="no answer"):
            await runtime.audit()
    blobs.down = False
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        failure = (await runtime.get("one")).failure
        assert failure.code == "payload.unavailable"
        assert "no answer" in failure.message
        run = await runtime.resume("one", flow)
        assert (run.status, run.outputs["payment"]) == ("accepted", f"paid for {paid[0]}")
        assert (len(paid), (await runtime.audit()).ok) == (1, True)
    if isinstance(store, Path):
        assert not [file for file in (store / "spool").rglob("*") if file.is_file()]
    else:
        assert sql(store, "SELECT ref FROM payloads WHERE form = 0") == []
