"""Stores that keep their payloads in one folder erase all of their own, and nothing else."""

import shutil

import pytest

import affidavit as af
from affidavit.storage.disk import Disk
from affidavit.storage.migrations.runner import shipped
from affidavit.storage.payload_stores import PayloadFiles
from tests.storage.records import Run, opened, refused

pytestmark = pytest.mark.anyio


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "mount" / "blobs"


@pytest.fixture
def sharing(tmp_path, blobs):
    return lambda name: af.open_runtime(tmp_path / name, payload_store=af.FolderPayloadStore(blobs))


@pytest.fixture
def of_format_1(tmp_path, blobs):
    """Makes a store that used the top of the folder, with a sealed run that holds the words."""

    def make(name, words):
        flat = PayloadFiles(blobs, Disk())
        with opened(tmp_path / name, migrations=shipped()[:2], payload_store=flat) as store:
            run = Run("old", "default")
            store.write([run.started()], [], sync=True)
            run.step(store, words)
            store.write([run.event("run.sealed", status="accepted")], [], sync=True)

    return make


async def erase(sharing, name):
    async with sharing(name) as runtime:
        await runtime.erase(everything=True, by="ops")


async def assert_whole(sharing, *names):
    for name in names:
        async with sharing(name) as runtime:
            assert (await runtime.audit()).problems == (), name


@pytest.mark.parametrize("outage", [False, True])
@pytest.mark.parametrize("erasing", ["first", "second"])
async def test_whichever_store_came_first_and_whether_it_could_reach_the_folder(
    sharing, blobs, echo, words, traces, erasing, outage
):
    private = {"first": words(), "second": words()}
    if outage:
        blobs.parent.touch()
    async with sharing("first") as first:
        blobs.parent.unlink(missing_ok=True)
        async with sharing("second") as second:
            await second.run(echo, {"words": private["second"]})
        await first.run(echo, {"words": private["first"]})
    await erase(sharing, erasing)
    for name, own in private.items():
        assert traces(blobs, own) == ([] if name == erasing else own)
    await assert_whole(sharing, *private)


@pytest.mark.parametrize("erasing", ["old", "new"])
async def test_a_store_of_format_1_beside_a_new_one(
    tmp_path, sharing, of_format_1, blobs, echo, words, traces, erasing
):
    private = {"new": words(), "old": words()}
    of_format_1("old", private["old"])
    async with sharing("new") as runtime:
        await runtime.run(echo, {"words": private["new"]})
    async with af.open_runtime(tmp_path / "old"):
        pass  # It is upgraded with no payload store at hand.
    await erase(sharing, erasing)
    for name, own in private.items():
        assert traces(blobs, own) == ([] if name == erasing else own)
    await assert_whole(sharing, *private)


async def test_stores_of_format_1_that_shared_it_erase_those_runs_only_once_they_are_apart(
    tmp_path, sharing, of_format_1, blobs, echo, words, traces
):
    same = words()
    for name in ("old", "older"):
        of_format_1(name, [*same, name])
    async with sharing("old") as runtime:
        await runtime.erase(run_id=(await runtime.run(echo, {"words": []})).id, by="ops")
        with refused("option.invalid", "format1-alone"):
            await runtime.erase(everything=True, by="ops")
    await assert_whole(sharing, "old", "older")
    apart = shutil.copytree(blobs, tmp_path / "apart")
    (tmp_path / "old" / "format1-alone").touch()
    async with af.open_runtime(tmp_path / "old", payload_store=af.FolderPayloadStore(apart)) as old:
        await old.erase(everything=True, by="ops")
    assert traces(apart, same) == []


async def test_bytes_of_format_1_go_only_with_the_store_that_put_them(
    sharing, of_format_1, blobs, echo, words, traces
):
    of_format_1("old", same := words()[:1])
    for name in ("new", "old"):
        async with sharing(name) as runtime:
            await runtime.run(echo, {"words": same})
        await erase(sharing, name)
        await assert_whole(sharing, "old")
        assert traces(blobs, same) == (same if name == "new" else [])


@pytest.mark.parametrize("erasing", ["store", "copy"])
async def test_a_store_and_its_backup(tmp_path, sharing, blobs, echo, words, traces, erasing):
    earlier, later = words(), {"store": words(), "copy": words()}
    async with sharing("store") as runtime:
        await runtime.run(echo, {"words": earlier})
        await runtime.backup(tmp_path / "copy")
    for name, own in later.items():
        async with sharing(name) as runtime:
            await runtime.run(echo, {"words": own})
    await erase(sharing, erasing)
    await assert_whole(sharing, *later)
    assert traces(blobs, later[erasing]) == []
    assert traces(blobs if erasing == "store" else tmp_path / "copy", earlier) == []
