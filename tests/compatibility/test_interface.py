"""Programs written against a release keep working, so its names and shapes are pinned."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from affidavit.contracts.refusals import CODES
from tests.paths import ROOT

HERE = Path(__file__).parent
DOCS = ROOT / "docs"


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
