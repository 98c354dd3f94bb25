"""Rules about the package as a whole."""

import ast
from enum import Enum, StrEnum

import affidavit as af
from tests.paths import ROOT


def test_every_public_enumeration_is_made_of_strings():
    public = [getattr(af, name) for name in af.__all__ if name[0].isupper() and "Ray" not in name]
    kinds = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Enum)]
    assert af.Status in kinds
    assert [kind for kind in kinds if not issubclass(kind, StrEnum)] == []


def test_nothing_is_pickled():
    imported = set()
    for folder in ("contracts", "storage", "actors", "host"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module)
    assert "orjson" in imported
    assert not imported & {"pickle", "cloudpickle", "dill", "marshal", "shelve"}
