"""Rules about the package as a whole."""

import ast
import subprocess
import sys
from enum import Enum, StrEnum

import affidavit as af
import affidavit.schemas
from affidavit.contracts.class_names import stored_name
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


def test_declaring_a_flow_loads_no_actor_and_a_context_is_known_once_it_is_loaded():
    script = """
import sys
import affidavit as af

@af.tool(effect="read")
async def look(key: str) -> str: ...

flow = af.Flow("plain")
flow.step(lambda: 1, id="one", tools=[look])
flow.program()
assert not [name for name in sys.modules if name.startswith("affidavit.actors")]

@flow.step
async def two(ctx: af.Context, one: int) -> int: ...

assert flow.program().plan.inputs == ()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_two_public_classes_share_a_stored_name():
    exported = (getattr(module, name) for module in (af, af.schemas) for name in module.__all__)
    classes = {each for each in exported if isinstance(each, type)}
    assert len({stored_name(each) for each in classes}) == len(classes)
