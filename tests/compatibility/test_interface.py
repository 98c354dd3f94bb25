"""Programs written against a release keep working, so its names and shapes are pinned."""

import re
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest

from affidavit.contracts.refusals import CODES
from tests.paths import ROOT

HERE = Path(__file__).parent
DOCS = ROOT / "docs"
MIGRATIONS = {
    "storage/migrations/001_record.sql": "b65cef669041f0cf",
    "storage/migrations/002_views.sql": "6d7f3c535f9f5838",
    "storage/migrations/003_format_2.sql": "4bc593d7fe94d180",
    "storage/postgres/migrations/001_tables.sql": "80221edae740cc65",
}
"""A store that has had one never gets it again. So add a file and a line, and change none."""
POSTGRES_FUNCTIONS = {1: "668aca580ea7ee5f"}
"""By the schema's version. They are put in place only after a migration, so a change needs one."""


@pytest.mark.slow
def test_the_interface_is_the_one_that_was_promised():
    pytest.importorskip("agents")
    found = subprocess.check_output([sys.executable, HERE / "surface.py"], text=True)
    assert found.splitlines() == (HERE / "interface.txt").read_text().splitlines()


def test_the_reference_gives_every_refusal_code_with_its_gate_and_category():
    (page,) = DOCS.rglob("codes.md")
    documented = {
        code: (gate, category)
        for gate, table in re.findall(r"## The (\w+) gate\n\n((?:\|.*\n)+)", page.read_text())
        for codes, category in re.findall(r"^\| (`.*?`) \| (\w+) \|", table, re.MULTILINE)
        for code in re.findall("`(.*?)`", codes)
    }
    assert documented == CODES


def digest(*files):
    return sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:16]


def test_no_migration_has_changed_since_its_release():
    files = sorted((ROOT / "storage").rglob("*.sql"))
    numbered = [file for file in files if file.name[0].isdigit()]
    assert {file.relative_to(ROOT).as_posix(): digest(file) for file in numbered} == MIGRATIONS
    version = sum("postgres" in name for name in MIGRATIONS)
    assert digest(*(file for file in files if file not in numbered)) == POSTGRES_FUNCTIONS[version]
