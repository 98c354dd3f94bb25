"""From format 1 to format 2: the migration, and what a release of format 1 makes of the result.

FORMAT1_PYTHON names a Python that has such a release. Without it, the tests that need one skip.
"""

import itertools
import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import affidavit as af
from affidavit.storage.local.store import FolderStore
from affidavit.storage.migrations import runner
from tests.compatibility.unpacking import unpack
from tests.storage.records import Crash, FaultyDisk, files, opened, sql

FORMAT1 = Path(__file__).parent / "format1"
ROWS = ("events", "commits", "payloads", "runs", "steps", "calls", "findings", "replays")


@pytest.fixture
def head(tmp_path, monkeypatch):
    """Unpacks what format 1 stored into the working folder, and gives its store's head."""
    unpack(FORMAT1 / "stored.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())["head"]


@pytest.fixture
def old_python():
    return os.environ.get("FORMAT1_PYTHON") or pytest.skip("FORMAT1_PYTHON is not set")


def schema_version(store):
    return sql(Path(store), "SELECT max(version) FROM migrations")[0][0]


def rows(store):
    return {name: sql(Path(store), f"FROM {name} ORDER BY ALL") for name in ROWS}


def one_step():
    flow = af.Flow("new")
    flow.step(lambda: 1, id="one")
    return flow


def refusal_by(python, statement):
    """The code with which the other release refuses."""
    script = f"import affidavit as af\ntry: {statement}\nexcept af.Refusal as no: print(no.code)"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def test_one_migration_reaches_format_2_and_changes_no_row(head):
    before = shutil.copytree("store", "before")
    with opened(Path(before), migrations=runner.shipped()[:2]), opened(Path("store")):
        pass
    assert (schema_version(before), schema_version("store")) == (2, 3)
    now, then = rows("store"), rows(before)
    # Format 1 has no provider, model, session, labels, undo or edits: it sent what was asked for.
    arguments, status = 15, 8
    # Its view took a question that was answered for one that is open.
    answered = {row[:3] for row in now["calls"] if row[6:9] == ("ctx.ask", "wait", "returned")}
    assert [row[status] for row in then["calls"] if row[:3] in answered] == ["requested"] * 2
    for each in (now, then):
        each["calls"] = [row for row in each["calls"] if row[:3] not in answered]
    assert now == then | {
        "calls": [(*row, None, None, row[arguments], None) for row in then["calls"]],
        "findings": [(*row, []) for row in then["findings"]],
        "runs": [(*row, None, {}) for row in then["runs"]],
    }


@pytest.mark.slow
def test_a_crash_at_any_point_of_the_migration_loses_nothing(head):
    for at in itertools.count(1):
        path, disk = Path(shutil.copytree("store", f"crashed at {at}")), FaultyDisk()
        disk.fail(Crash, at=at)
        try:
            FolderStore.open(path, disk=disk).close()
        except Crash:
            with opened(path) as store:
                report = store.audit(None, head)
            assert (report.ok, report.anchored, schema_version(path)) == (True, True, 3)
        else:
            break
    assert at > 4


def test_an_archive_of_format_1_goes_on_in_format_2(head):
    with af.open_sync_runtime("store") as runtime:
        runtime.run(one_step())
        runtime.archive("archive")
    listings = sorted(Path("archive").glob("*/batches/*/*.json"))
    formats = [json.loads(listing.read_text())["format"] for listing in listings]
    assert (formats[0], formats[-1]) == (1, 2)
    assert af.audit_archive("archive").ok


def test_a_packet_is_of_version_2_even_for_a_run_of_format_1(head):
    with af.open_sync_runtime("store") as runtime:
        runtime.export("accepted", "again.zip")
    with zipfile.ZipFile("again.zip") as packet:
        assert json.loads(packet.read("packet.json"))["version"] == 2
    assert af.verify_packet("again.zip").ok


@pytest.mark.slow
def test_a_backup_by_the_old_release_opens_whole(head, old_python):
    script = "import affidavit as af\nwith af.open_sync_runtime('store') as r: r.backup('backup')"
    subprocess.run([old_python, "-c", script], check=True)
    assert schema_version("backup") == 2
    with af.open_sync_runtime("backup") as runtime:
        report = runtime.audit(head)
        assert (report.ok, report.anchored, len(runtime.runs())) == (True, True, 10)


@pytest.mark.slow
def test_the_old_release_refuses_all_of_format_2_and_leaves_it_as_it_is(head, old_python):
    with af.open_sync_runtime("store") as runtime:
        runtime.export(runtime.run(one_step()).id, "new.zip")
        runtime.archive("archive")
        runtime.backup("backup")
        shutil.copytree("store", "killed", ignore=lambda *_: ["store.socket"])
        assert refusal_by(old_python, "af.open_sync_runtime('store').__enter__()") == (
            "store.protocol"
        )
    before = files(Path())
    for store in ("store", "backup", "killed"):
        opening = f"af.open_sync_runtime({store!r}).__enter__()"
        assert refusal_by(old_python, opening) == "store.newer"
    assert refusal_by(old_python, "af.verify_packet('new.zip')") == "packet.newer"
    assert refusal_by(old_python, "af.audit_archive('archive')") == "archive.newer"
    assert files(Path()) == before


@pytest.mark.slow
def test_a_store_that_the_old_release_holds_is_neither_joined_nor_upgraded(head, old_python):
    script = "import affidavit as af\nwith af.open_sync_runtime('store'): input('open\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([old_python, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == "open\n"
        with pytest.raises(af.Refusal) as refusal, af.open_sync_runtime("store"):
            pass
        holder.communicate("\n")
    assert (refusal.value.code, holder.returncode) == ("store.protocol", 0)
    assert schema_version("store") == 2
