import subprocess
import sys

import pytest

import affidavit as af
from tests.paths import ROOT

EXAMPLE = ROOT / "examples" / "research.py"
QUESTION = "When does the cafe open?"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my notes"
    (folder / "town").mkdir(parents=True)
    saved_on_windows = "\ufeffÉté\r\n\r\nDogs may come in. The café opens\r\nat nine.\r\n"
    (folder / "town" / "café.txt").write_bytes(saved_on_windows.encode())
    (folder / "trains.md").write_text("Trains leave hourly.\n\nTickets cost \x1b[2Jfour pounds.")
    (folder / "long.txt").write_text("filler " * 2000)
    (folder / "photo.jpg").write_bytes(b"\xff\xd8\xff")
    return folder


def research(folder, store, *arguments):
    line = [sys.executable, EXAMPLE, folder, *arguments, "--store", store]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_why_on_the_answer_reaches_the_source_file(anyio_backend, folder, store):
    done = research(folder, store, QUESTION)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The café opens at nine. [town/café.txt]\n")
    assert "photo.jpg" in done.stderr
    async with af.open_runtime(store) as runtime:
        (run,) = await runtime.runs()
        why = await runtime.why(f"{run.id}~answer")
    assert [(o.dataset, o.location) for o in why.origins if o.cited] == [
        ("documents", "town/café.txt")
    ]
    assert "context_package" in {ancestor.schema for ancestor in why.ancestors}


def test_a_forged_quote_is_rejected_as_the_fault_of_reason(folder, store):
    done = research(folder, store, QUESTION, "--forge")
    assert done.returncode == 1
    assert done.stdout.startswith("rejected (owner: reason)") and "opposite" not in done.stdout


def test_a_question_and_a_document_are_only_text(folder, store):
    done = research(folder, store, 'NOT "tickets* NEAR( text:')
    assert done.stdout.startswith("Tickets cost \\x1b[2Jfour pounds. [trains.md]\n")


@pytest.mark.parametrize("question", ["zebras", "???"])
def test_a_question_with_no_evidence_gets_no_answer(folder, store, question):
    done = research(folder, store, question)
    assert (done.returncode, "no document" in done.stdout) == (3, True)


def test_a_store_inside_the_folder_is_refused(folder):
    done = research(folder, folder / ".affidavit", QUESTION)
    assert (done.returncode, "--store outside" in done.stderr) == (2, True)
