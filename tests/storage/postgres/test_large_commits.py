"""Payloads that don't fit one statement are written, and copied out, in several."""

import pytest

import affidavit as af

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_store"), pytest.mark.postgres]


async def test_payloads_sent_in_parts_and_a_key_that_was_freed_survive_a_backup(
    runtime, tmp_path, monkeypatch
):
    monkeypatch.setattr("affidavit.storage.postgres.committer._MOST_BYTES", 1)
    monkeypatch.setattr("affidavit.storage.postgres.mirror._BYTES_AT_ONCE", 100)
    sent = []

    @af.tool(effect="write")
    async def refund() -> None: ...

    @af.tool(effect="write", once_per=lambda: "order", undo=refund)
    async def pay() -> str:
        sent.append(1)
        return f"receipt {len(sent)}" * 1000

    flow = af.Flow("shop")

    @flow.step(tools=[pay])
    async def work(ctx: af.Context) -> str:
        receipt = await pay()
        if len(sent) == 1:
            await ctx.undo()
        return receipt

    runs = [await runtime.run(flow) for _ in range(2)]
    assert (await runtime.audit()).ok
    await runtime.backup(tmp_path / "copy")
    async with af.open_runtime(tmp_path / "copy") as copy:
        assert (await copy.audit()).ok
        assert [(await copy.get(run.id)).outputs for run in runs] == [run.outputs for run in runs]
        assert (await copy.run(flow)).outputs == runs[1].outputs
    assert len(sent) == 2
