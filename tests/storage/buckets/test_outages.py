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


@pytest.mark.parametrize("reader", ["contract", "reuse"])
async def test_a_single_failed_read_decides_nothing(store, tmp_path, monkeypatch, reader):
    class Blinking(Flaky):
        def get(self, tenant, refs):
            found = super().get(tenant, refs)
            if any(b"Within 30 days." in data for data in found.values()) and not next(blinks, 1):
                raise ConnectionError("no answer")
            return found

    @af.tool(effect="write", once_per=lambda: "only")
    async def pay() -> str:
        paid.append(1)
        return "Within 30 days."

    monkeypatch.setattr(RecentPayloads, "add", lambda *_: None)
    dataset = af.Dataset("docs", version="1", hash="0" * 64, location="s3://docs")
    flow, paid, blinks = af.Flow("shop", version="1", datasets=[dataset]), [], iter([])
    if reader == "reuse":
        flow.step(lambda: pay(), id="payment", tools=[pay])
    else:
        flow.step(lambda: [af.Passage.of("docs", "a", "Within 30 days.")], id="a", kind="retrieval")
    async with af.open_runtime(store, payload_store=Blinking(tmp_path / "blobs")) as runtime:
        assert (await runtime.run(flow)).status == "accepted"
        blinks = iter([0])
        run = await runtime.run(flow)
        assert (run.status, run.failure.code) == ("interrupted", "payload.unavailable")
        assert ((await runtime.resume(run.id, flow)).status, paid[1:]) == ("accepted", [])
