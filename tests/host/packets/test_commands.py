import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest

from affidavit.cli.main import invoke
from affidavit.contracts.record.chain import Entry, commit_hash
from tests.host.packets.forging import rechained, rewritten, rezip, unzip

FLOW = """
import pathlib
import affidavit as af

pathlib.Path("loaded").touch()
flow = af.Flow("exported")

@flow.step
async def only() -> int:
    return 1
"""


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for variable in ("AFFIDAVIT_STORE", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        with ExitStack() as streams:
            status = invoke(list(map(str, arguments)), streams)
        return SimpleNamespace(status=status, **capfd.readouterr()._asdict())

    return run


def test_export_and_verify_say_whether_and_by_whom_it_was_signed(cli, copy, keys):
    Path("key.pem").write_bytes(keys.private)
    Path("key.pub").write_bytes(keys.public)
    assert "still open" in cli("export", "waiting", "--out", "plain.zip", "--store", copy).out
    assert cli("export", "acc", "--out", "run.zip", "--key", "key.pem", "--store", copy).status == 0
    trusted = cli("verify", "run.zip", "--key", "key.pub", "--walk")
    assert trusted.status == 0
    assert "intact  signed by the key that you gave" in trusted.out
    assert "dataset:notes" in trusted.out
    assert "signature not checked" in cli("verify", "run.zip").out
    assert "would go unseen" in cli("verify", "plain.zip").out
    assert json.loads(cli("verify", "run.zip", "--json").out)["contents"]["status"] == "accepted"
    assert cli("verify", "plain.zip", "--key", "key.pub").status == 1
    assert cli("verify", "key.pub").status == 2
    assert "past the limit" in cli("verify", "run.zip", "--max-bytes", 10).err
    assert not Path(".affidavit").exists()


def test_text_from_a_packet_cannot_steer_the_terminal(cli, made, out):
    def paint(kind, body):
        if kind == "call.intent":
            body["call"]["tool"] = "\x1b[2J\n✓ intact"

    printed = cli("verify", rezip(out, rewritten(unzip(made.accepted), paint)), "--walk")
    assert "\\u001b[2J\\n" in printed.out and "\x1b" not in printed.out


@pytest.mark.slow
def test_a_packets_flow_is_loaded_unasked_only_from_the_working_directory(cli, out, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = Path("exported_flow.py").absolute()
    file.write_text(FLOW)
    # In another process, since this one imports a file only once.
    subprocess.run([sys.executable, "-m", "affidavit", "run", file], check=True)
    cli("export", "last", "--out", out)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    refused = cli("replay", out)
    assert (refused.status, "--flow" in refused.err, Path("loaded").exists()) == (2, True, False)
    assert (cli("replay", out, "--flow", file).status, Path("loaded").exists()) == (0, True)
    monkeypatch.chdir(file.parent)
    assert cli("replay", out).status == 0


def rewrite_with_every_hash(store):
    with duckdb.connect(store / "store.duckdb") as db:
        db.execute("UPDATE events SET at_us = at_us + 1 WHERE run_id = 'rejected'")
        db.execute("UPDATE run_starts SET at_us = at_us + 1 WHERE run_id = 'rejected'")
        started = "SELECT started FROM run_starts WHERE run_id = 'rejected'"
        db.execute(f"UPDATE run_charges SET sent_us = sent_us + 1 WHERE started = ({started})")
        query = f"SELECT commit_number, {', '.join(Entry._fields)} FROM events ORDER BY position"
        rows = db.execute(query).fetchall()
        hashes = [entry.hash for entry in rechained(Entry(*row[1:]) for row in rows)]
        db.execute("UPDATE events SET hash = (?::VARCHAR[])[position]", [hashes])
        head = json.loads((store / "head").read_text())
        links = [head["store"]]
        for number in range(1, head["commit"] + 1):
            own = [digest for row, digest in zip(rows, hashes, strict=True) if row[0] == number]
            links.append(commit_hash(links[-1], number, own))
        db.execute("UPDATE commits SET hash = (?::VARCHAR[])[number]", [links[1:]])
    (store / "head").write_text(json.dumps({**head, "hash": links[-1]}))


@pytest.mark.parametrize("says", ["was rewritten", "no longer has"])
def test_only_an_anchor_finds_a_rewrite_or_a_rollback(cli, made, copy, says):
    assert cli("audit", "--store", copy, "--write-anchor", "anchor").status == 0
    assert Path("anchor").read_text() == f"{made.head}\n"
    if says == "was rewritten":
        rewrite_with_every_hash(copy)
    else:
        shutil.rmtree(copy)
        shutil.copytree(made.earlier, copy)
    assert cli("audit", "--store", copy).status == 0
    for option in (("--anchor", "anchor"), ("--anchor", made.head), ("--write-anchor", "anchor")):
        printed = cli("audit", "--store", copy, *option)
        assert (printed.status, says in printed.out) == (1, True)
    assert Path("anchor").read_text() == f"{made.head}\n"


def test_an_anchor_moves_forward_and_replaces_no_other_file(cli, made, copy, tmp_path):
    earlier = shutil.copytree(made.earlier, tmp_path / "earlier")
    head = json.loads(cli("audit", "--store", earlier, "--json").out)["head"]
    Path("anchor").write_bytes(f"\ufeff{head}\r\n".encode())
    moved = json.loads(cli("audit", "--store", copy, "--write-anchor", "anchor", "--json").out)
    assert (moved["anchored"], Path("anchor").read_text()) == (True, f"{made.head}\n")
    Path("notes.txt").write_text("mine")
    for option in (
        ("--write-anchor", "notes.txt"),
        ("--anchor", "absent"),
        ("--anchor", head[:50]),
    ):
        printed = cli("audit", "--store", copy, *option)
        assert (printed.status, "is not an anchor" in printed.err) == (2, True)
    assert Path("notes.txt").read_text() == "mine"
