"""The architecture page sends its reader only to files and functions that exist."""

import re

from tests.paths import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_every_path_exists():
    paths = re.findall(r"`((?:contracts|storage|actors|host|tests)/[^`]*)`", PAGE)
    assert len(paths) > 30
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_each_step_of_a_write_names_functions_of_its_file():
    steps = re.findall(r"^\| \d+ \|.*\| `([\w/]+\.py)` \| (.*) \|$", PAGE, re.MULTILINE)
    assert len(steps) >= 10
    for path, functions in steps:
        for function in functions.replace("`", "").split(", "):
            assert f"def {function}(" in (ROOT / path).read_text(encoding="utf-8"), path
