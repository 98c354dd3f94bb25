import pytest

import affidavit as af
from affidavit.storage.disk import Disk
from affidavit.storage.local.store import FolderStore
from tests.storage.records import FaultyDisk, Run, abandon, files, opened, refused

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("own_payloads", [False, True])
async def test_a_backup_of_a_live_store_audits_and_resumes_by_itself(
    tmp_path, store, echo, pay, sent, words, own_payloads
):
    blobs = af.FolderPayloadStore(tmp_path / "blobs") if own_payloads else None
    inputs, copy = {"words": words()}, tmp_path / "it's" / "copy"
    async with af.open_runtime(store, payload_store=blobs) as runtime:
        await runtime.run(echo, {"words": words()})
        await runtime.erase(everything=True, by="ops")
        waiting = await runtime.run(pay, inputs, tenant="other")
        report = await runtime.backup(copy)
        await runtime.run(echo, inputs)
        assert (await runtime.audit(report.head)).ok
    assert [file.name for file in copy.parent.iterdir()] == ["copy"]
    async with af.open_runtime(copy, tenant="other", create=False) as runtime:
        assert (await runtime.audit(report.head)).problems == ()
        assert len(await runtime.runs(tenant="default")) == 1
        assert await runtime.confirm_restore(by="ops")
        await runtime.approve(waiting.id, by="ops")
        assert (await runtime.resume(waiting.id, pay)).status == "accepted"
    assert sent == [inputs["words"]]


@pytest.mark.folder_only
async def test_a_refused_backup_leaves_nothing_and_stops_nothing(
    tmp_path, store, runtime, echo, words
):
    await runtime.run(echo, {"words": words()})
    (out := tmp_path / "out").mkdir()
    (out / "file").write_text("mine")
    for path, code in {
        out: "file.exists",
        out / "file": "file.exists",
        out / "file" / "copy": "backup.io",
        store / "copy": "option.invalid",
        "": "option.invalid",
    }.items():
        with refused(code):
            await runtime.backup(path)
    next(store.glob("payloads/*/*")).write_text("damaged")
    with refused("payload.corrupt"):
        await runtime.backup(out / "copy")
    assert files(out) == {"file": b"mine"}
    assert (await runtime.run(echo, {"words": []})).status == "accepted"


async def test_a_runtime_for_some_tenants_makes_no_backup(tmp_path, store):
    async with af.open_runtime(store, grant=af.Grant(tenants=["default"])) as runtime:
        with refused("grant.tenant"):
            await runtime.backup(tmp_path / "copy")


@pytest.mark.folder_only
async def test_a_store_that_can_only_be_read_is_backed_up_with_its_journal(
    tmp_path, store, words, monkeypatch
):
    run, killed = Run("r"), FolderStore.open(store, disk=(disk := FaultyDisk()))
    output = run.step(killed, words())
    abandon(killed, disk)
    before = files(store)
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "writable", lambda *_: False)
        async with af.open_runtime(store) as runtime:
            report = await runtime.backup(tmp_path / "copy")
    assert before.items() <= files(store).items()
    with opened(report.path) as copy:
        assert copy.entries("acme", "r") == run.entries
        assert copy.payloads("acme", [output.ref]) == {output.ref: output.data}
        assert copy.audit(None, report.head).problems == ()
