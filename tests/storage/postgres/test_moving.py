"""A store goes on in its new place as it would have in the old, which is never written again."""

import json
import shutil
import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import anyio
import pytest

import affidavit as af
from affidavit.cli.main import invoke
from affidavit.storage.disk import Disk
from affidavit.storage.local.moving import LeavingFolder
from tests.compatibility.unpacking import unpacked
from tests.paths import ROOT
from tests.storage.records import Crash, refused
from tests.storage.shop import Shop, standing

pytest.importorskip("psycopg")
from affidavit.storage.postgres.leaving import LeavingSchema


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def new_place(postgres_server, tmp_path):
    with ExitStack() as schemas:

        def place(kind):
            name = schemas.enter_context(postgres_server.fresh_schema())
            return postgres_server.url(name) if kind == "postgres" else tmp_path / name

        yield place


def schema_of(url):
    return url.rpartition("=")[2]


def small_store(shop, place, **options):
    with af.open_sync_runtime(place, **options) as runtime:
        shop.run(runtime, "first", wait="ask", note=shop.long_text)
    return place


def is_writable(place):
    if not af.store_exists(place):
        return False
    with af.open_sync_runtime(place) as runtime:
        return runtime.damage is None


def test_a_store_goes_on_at_each_stop_and_passes_its_old_anchors(shop, new_place, tmp_path):
    place = new_place("folder")
    anchors = [shop.fill(place, tmp_path / "archive")]
    for kind, waiting in (("postgres", "first"), ("postgres", "third"), ("folder", "second")):
        with af.open_sync_runtime(place) as runtime:
            before, head = standing(runtime), runtime.audit().head
        old, place = place, new_place(kind)
        assert af.move_store(old, to=place).head == head
        with af.open_sync_runtime(old) as runtime, refused("store.moved", str(place)[-12:]):
            assert runtime.audit(head).ok
            shop.run(runtime, "never")
        with af.open_sync_runtime(place) as runtime:
            assert standing(runtime) == before
            refunded, shop.sleeps = [*shop.refunded], False
            runtime.answer(waiting, "yes", by="ops")
            resumed = runtime.resume_all([shop.flow])
            assert [run.status for run in resumed.values()] == ["accepted"] * 2
            again = {
                order: shop.run(runtime, order, run_id=f"{order}-{waiting}").outputs["reply"]
                for order in ("dropped", "erased", "sealed")
            }
            assert again == {"dropped": "denied", "erased": "denied", "sealed": "refunded sealed"}
            with refused("run.archived"):
                shop.run(runtime, "dropped")
            assert shop.refunded == refunded
            shop.run(runtime, "third", wait="ask")
            shop.sleeps = True
            shop.interrupt(runtime, f"cut-{waiting}")
            assert [runtime.audit(anchor).problems for anchor in anchors] == [()] * len(anchors)
            anchors.append(runtime.audit().head)
    with af.open_sync_runtime(place) as runtime:
        runtime.signal_session("talk", "go", "repeated", idempotency_key="taken")
        assert shop.run(runtime, "last", wait="signal").outputs["reply"] == "kept"
        assert shop.run(runtime, "later", wait="signal").status == "waiting"
        counted = [order for order in shop.refunded if not order.startswith("cut")]
        for report in runtime.quotas(labels={"customer": "42"}):
            assert report.use[0].calls == len(counted)


def test_use_of_periods_that_were_forgotten_still_counts(shop, new_place, postgres_server):
    url, folder = new_place("postgres"), new_place("folder")
    now_us = [1_700_000_000 * 10**6]

    def calls(runtime, period):
        runtime.set_quota(af.Quota("all", calls=100, period=period), by="ops")
        return runtime.quotas()[0].use[0].calls

    with af.open_sync_runtime(url, _now_us=lambda: now_us[0]) as runtime:
        runtime.set_quota(af.Quota("all", calls=100), by="ops")
        for days in (-40, 38, 2):
            now_us[0] += days * 86_400 * 10**6
            shop.run(runtime, str(days))
    ended = "start_us > 0 AND end_us < %s"
    postgres_server.admin(f"DELETE FROM {schema_of(url)}.quota_use WHERE {ended}", now_us)
    af.move_store(url, to=folder)
    with af.open_sync_runtime(folder, _now_us=lambda: now_us[0]) as runtime:
        assert [calls(runtime, period) for period in ("minute", "day", "month", None)] == [
            1,
            1,
            2,
            3,
        ]


def test_notices_go_on_from_where_they_were(shop, new_place):
    told, has_told = [], threading.Semaphore(0)

    def notify(notice):
        told.append(notice.run.id)
        has_told.release()

    place = new_place("folder")
    with af.open_sync_runtime(place, notify=notify):
        pass
    for order, kind in (("one", "postgres"), ("two", "folder")):
        with af.open_sync_runtime(place) as runtime:
            shop.run(runtime, order)
        old, place = place, new_place(kind)
        af.move_store(old, to=place)
        with af.open_sync_runtime(place, notify=notify):
            while order not in told:
                assert has_told.acquire(timeout=60)


def test_with_a_payload_store_the_blobs_stay_there(shop, new_place, postgres_server, tmp_path):
    blobs = af.FolderPayloadStore(tmp_path / "blobs")
    folder = small_store(shop, new_place("folder"), payload_store=blobs)
    files, url, back = set((tmp_path / "blobs").rglob("*")), new_place("postgres"), new_place("")
    with refused("store.damaged", "payload_store"):
        af.move_store(folder, to=url)
    af.move_store(folder, to=url, payload_store=blobs)
    inline = f"SELECT count(*) FROM {schema_of(url)}.payloads WHERE form = 0"
    assert postgres_server.admin(inline) == [(0,)]
    af.move_store(url, to=back, payload_store=blobs)
    assert set((tmp_path / "blobs").rglob("*")) == files
    assert not (back / "payloads").exists()
    with af.open_sync_runtime(back, payload_store=blobs) as runtime:
        assert runtime.trace("first").inputs["note"] == shop.long_text
        copy = runtime.backup(tmp_path / "copy").path
    af.move_store(copy, to=(restored := new_place("postgres")), payload_store=blobs)
    with af.open_sync_runtime(restored, payload_store=blobs) as runtime:
        assert runtime.audit().ok


def test_a_store_of_format_1_can_be_moved(postgres_url, tmp_path, monkeypatch):
    with unpacked(ROOT / "tests/compatibility/format1/refund.py", tmp_path, monkeypatch):
        af.move_store("store", to=postgres_url)
        anchor = json.loads((tmp_path / "expected.json").read_text())["head"]
        with af.open_sync_runtime(postgres_url) as runtime:
            runtime.approve("waiting", by="ops")
            assert runtime.resume("waiting", af.load_flow("refund.py")).status == "accepted"
            assert runtime.get("erased").outputs["order"] == af.Withheld("erased")
            assert runtime.audit(anchor).problems == ()
    # A release that knows nothing of moves refuses any format but 1.
    assert json.loads((tmp_path / "store/head").read_text())["format"] == 2


@contextmanager
def crashing(owner, method, *, after):
    real = getattr(owner, method)

    def crash(*arguments):
        if after:
            real(*arguments)
        raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, method, crash)
        yield


@pytest.mark.parametrize(
    ("source", "target", "leaving"),
    [("folder", "postgres", LeavingFolder), ("postgres", "folder", LeavingSchema)],
)
def test_the_two_are_never_both_writable_and_another_try_finishes(
    shop, new_place, source, target, leaving
):
    old, new = small_store(shop, new_place(source)), new_place(target)
    for method, after, writable in (
        ("retire", False, [True, False]),
        ("retire", True, [False, False]),
        ("finish", False, [False, True]),
    ):
        with crashing(leaving, method, after=after):
            af.move_store(old, to=new)
        assert [is_writable(old), is_writable(new)] == writable
        if after:
            with refused("store.moved"):
                af.move_store(old, to=new_place(target))
    with af.open_sync_runtime(new) as runtime:
        runtime.answer("first", "yes", by="ops")
        assert runtime.resume("first", shop.flow).status == "accepted"
    assert af.move_store(old, to=new) == af.move_store(old, to=new)
    with af.open_sync_runtime(new) as runtime:
        assert runtime.get("first").status == "accepted"


def test_a_copy_that_a_kill_left_is_removed_before_the_next_appears(shop, new_place, monkeypatch):
    old, new = small_store(shop, new_place("postgres")), new_place("folder")
    rename = Disk.rename

    def fail(disk, source, target):
        if target == new:
            raise OSError("the disk is gone")
        rename(disk, source, target)

    with monkeypatch.context() as patch, refused("move.io", "retired already"):
        patch.setattr(Disk, "rename", fail)
        patch.setattr("affidavit.storage.local.copies.shutil", Mock())
        af.move_store(old, to=new)
    assert len([*new.parent.glob(".partial-move-*")]) == 1
    af.move_store(old, to=new)
    assert [*new.parent.iterdir()] == [new]
    shutil.rmtree(new)
    with refused("store.moved"):  # It has gone on there since.
        af.move_store(old, to=new)


def test_a_store_in_use_stays_where_it_is(shop, new_place, monkeypatch):
    folder, url, new = new_place("folder"), new_place("postgres"), new_place("folder")
    with af.open_sync_runtime(folder), refused("store.locked", "has it open"):
        af.move_store(folder, to=url)
    with af.open_sync_runtime(url) as runtime:
        shop.interrupt(runtime, "cut")
        with refused("store.locked", "running run cut"):
            af.move_store(url, to=new)
    retire = LeavingSchema.retire

    def after_a_commit(*arguments):
        runtime.set_quota(af.Quota("late", calls=1), by="ops")
        retire(*arguments)

    with af.open_sync_runtime(url) as runtime:
        with monkeypatch.context() as patch, refused("store.locked", "changed"):
            patch.setattr(LeavingSchema, "retire", after_a_commit)
            af.move_store(url, to=new)
        assert not new.exists()
        af.move_store(url, to=new)
        with refused("store.moved"):
            shop.run(runtime, "never")
    assert shop.refunded == ["cut"]


def test_a_write_whose_host_was_lost_must_be_taken_over_first(new_place, postgres_server):
    sending = threading.Event()

    @af.tool(effect="write", reserve=af.Cost(tokens=7))
    async def pay() -> None:
        sending.set()
        await anyio.sleep_forever()

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def paid() -> None:
        await pay()

    url, new = new_place("postgres"), new_place("folder")
    with af.open_sync_runtime(url, grace_seconds=0.01) as runtime:
        runtime.set_quota(af.Quota("all", tokens=100), by="ops")
        runtime.start(flow, run_id="lost")
        assert sending.wait(60)
    postgres_server.admin(f"INSERT INTO {schema_of(url)}.leases VALUES ('default', 'lost', 0)")
    with refused("store.locked", "run lost", "Resume"):
        af.move_store(url, to=new)
    with af.open_sync_runtime(url) as runtime:
        assert runtime.resume("lost", flow).waiting_on[0].kind == "unknown_outcome"
    af.move_store(url, to=new)
    af.move_store(new, to=(url := new_place("postgres")))
    with af.open_sync_runtime(url) as runtime:
        assert runtime.quotas()[0].use[0].tokens == 7
        runtime.resolve("lost", happened=False, by="ops")
        assert runtime.quotas()[0].use[0].tokens == 0


def test_a_store_that_has_lost_a_carried_key_is_not_moved(
    shop, new_place, postgres_server, tmp_path
):
    folder, url = new_place("folder"), new_place("postgres")
    with af.open_sync_runtime(folder) as runtime:
        shop.run(runtime, "dropped")
        runtime.archive(tmp_path / "archive", drop=True, by="ops")
        shop.run(runtime, "kept")
    af.move_store(folder, to=url)
    postgres_server.admin(f"DELETE FROM {schema_of(url)}.key_events")
    with refused("store.damaged", "key_events"):
        af.move_store(url, to=new_place("folder"))


def test_the_command_overwrites_nothing_and_shows_no_password(
    shop, new_place, postgres_server, capfd
):
    def cli(old, new, *options):
        with ExitStack() as streams:
            status = invoke(["move", "--store", str(old), "--to", str(new), *options], streams)
        shown = "".join(capfd.readouterr())
        assert postgres_server.password not in shown
        return status, shown

    old, taken = (small_store(shop, new_place(kind)) for kind in ("folder", "postgres"))
    url = new_place("postgres")
    for source, target, code in (
        (old, taken, "file.exists"),
        (taken, old, "file.exists"),
        (old, old, "file.exists"),
        (old, old / "inside", "option.invalid"),
        (old, "", "option.invalid"),
        (url, old, "store.invalid"),
    ):
        status, shown = cli(source, target)
        assert (status, code in shown) == (2, True), shown
    status, shown = cli(old, url, "--json")
    assert (status, json.loads(shown)["store"][-12:]) == (0, url[-12:])
    assert postgres_server.password not in (old / "head").read_text()
    assert "moved to" in cli(old, url)[1]
