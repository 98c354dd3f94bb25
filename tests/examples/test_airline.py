import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.paths import ROOT

HERE = Path(__file__).resolve().parent
AIRLINE = ROOT / "examples" / "airline.py"
BOOKING_CHANGE = re.compile("book_reservation|cancel_reservation|update_reservation_.*")


class Sample(NamedTuple):
    file: Path
    accepted: int
    rejected: int
    airline_calls: int
    booking_changes: int

    @property
    def statuses(self):
        return {"accepted": self.accepted, "rejected": self.rejected}


class Change(NamedTuple):
    tool: str
    position: int


@pytest.fixture(scope="module", params=["small", "public"])
def sample(request):
    if request.param == "small":
        return Sample(HERE / "small_airline.jsonl", 2, 1, 8, 4)
    data = request.getfixturevalue("public_data")
    return Sample(data / "airline" / "conversations.jsonl", 120, 28, 914, 186)


def launch(script, *arguments):
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)


def airline(sample, store, *options, script=AIRLINE, status=0):
    done = launch(script, sample.file, "--store", store, "--json", *options)
    assert done.returncode == status, done.stderr + done.stdout
    return json.loads(done.stdout)


def changes_made(store):
    with closing(sqlite3.connect(store / "airline-ledger.sqlite")) as ledger:
        rows = ledger.execute("SELECT tool, position FROM changes ORDER BY rowid").fetchall()
    return [Change(*row) for row in rows]


def changes_in_file(sample, *, until_unconfirmed=False):
    """Worked out from the file alone, with no help from the example."""
    changes = []
    for row in sample.file.read_text(encoding="utf-8").rstrip("\n").split("\n"):
        confirmed = False
        for position, message in enumerate(json.loads(row)["traj"]):
            if message["role"] == "user":
                confirmed = "yes" in re.findall(r"\w+", message["content"].lower())
            elif message["role"] == "tool":
                booking = BOOKING_CHANGE.fullmatch(message["name"])
                if booking and until_unconfirmed and not confirmed:
                    break
                if booking or message["name"] == "send_certificate":
                    changes.append(Change(message["name"], position))
    return changes


def test_conversations_are_judged_once_and_then_replay_with_no_tool_executed(sample, tmp_path):
    first = airline(sample, tmp_path)
    assert first["statuses"] == sample.statuses
    assert first["airline_calls"] == sample.airline_calls
    assert first["booking_changes"] == sample.booking_changes
    assert airline(sample, tmp_path) == {**first, "tools_executed": 0}

    replayed = airline(sample, tmp_path, "--replay")
    assert replayed["verdicts"] == {"acceptable": sample.accepted + sample.rejected}
    assert replayed["tools_executed"] == 0
    assert changes_made(tmp_path) == changes_in_file(sample)


def test_replay_names_the_first_call_that_an_edit_to_the_loop_changes(sample, tmp_path):
    rows = sample.file.read_text(encoding="utf-8").split("\n")
    few = sample._replace(file=tmp_path / "few.jsonl")
    few.file.write_text("\n".join([row for row in rows if '"tool_calls"' in row][:3]), "utf-8")
    airline(few, tmp_path / "store")
    edited = tmp_path / "airline.py"
    edited.write_text(AIRLINE.read_text().replace('"content": reply}', '"content": reply + "!"}'))

    replayed = airline(few, tmp_path / "store", "--replay", script=edited, status=1)
    assert (replayed["verdicts"], replayed["tools_executed"]) == ({"unacceptable": 3}, 0)
    for row, problem in zip(
        few.file.read_text("utf-8").split("\n"), replayed["problems"], strict=True
    ):
        first_reply = [message["role"] for message in json.loads(row)["traj"]].index("tool")
        assert "model" in problem and f"messages[{first_reply}].content" in problem


def test_as_a_guard_the_rule_lets_no_unconfirmed_change_be_sent(sample, tmp_path):
    assert airline(sample, tmp_path, "--guard")["statuses"] == sample.statuses
    assert changes_made(tmp_path) == changes_in_file(sample, until_unconfirmed=True)


def test_killed_after_every_booking_change_each_is_made_once_and_in_order(sample, tmp_path):
    killer = launch(HERE / "killed_airline.py", sample.file, tmp_path)
    assert (killer.returncode, killer.stdout) == (0, f"{sample.booking_changes}\n"), killer.stderr
    assert changes_made(tmp_path) == changes_in_file(sample)
    after = airline(sample, tmp_path)
    assert (after["statuses"], after["tools_executed"]) == (sample.statuses, 0)
    assert after["booking_changes"] == sample.booking_changes
    assert launch("-m", "affidavit", "audit", "--store", tmp_path).returncode == 0


@pytest.mark.parametrize("content", ["\n{", '\n{"traj": []}', "\n[1]"])
def test_a_bad_line_is_named(tmp_path, content):
    (tmp_path / "bad.jsonl").write_text(content)
    done = launch(AIRLINE, tmp_path / "bad.jsonl", "--store", tmp_path / "store")
    assert done.returncode == 2
    assert "line 2" in done.stderr and "Traceback" not in done.stderr
