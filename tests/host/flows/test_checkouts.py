"""Loading an older checkout of a flow beside the current one."""

import sys

import pytest

import affidavit as af
from affidavit.contracts.class_names import stored_name

pytestmark = pytest.mark.anyio

FLOW = """
import affidavit as af
{top}
flow = af.Flow("f")

@flow.step
def said() -> str:
    {inside}
    return {value}
"""
LAYOUTS = {
    "sibling": ("flows.py", "prompts.py", "from prompts import TEXT", "", "TEXT"),
    "late": ("flows.py", "prompts.py", "", "import prompts", "prompts.TEXT"),
    "package": ("app/flows.py", "app/prompts.py", "import app.prompts", "", "app.prompts.TEXT"),
    "relative": ("app/flows.py", "app/prompts.py", "", "from . import prompts", "prompts.TEXT"),
    "namespace": ("flows.py", "texts/en/ask.py", "", "from texts.en import ask", "ask.TEXT"),
}


@pytest.fixture(autouse=True)
def no_finder_is_left(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("texts")]:
        del sys.modules[name]


async def said(runtime, flow):
    return (await runtime.run(flow)).outputs["said"]


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_each_checkout_runs_its_own_modules(runtime, write, layout):
    file, helper, top, inside, value = LAYOUTS[layout]
    for checkout in ("new", "old"):
        write(f"{checkout}/{file}", FLOW.format(top=top, inside=inside, value=value))
        write(f"{checkout}/{helper}", f"TEXT = {checkout!r}")
        if "/" in file:
            write(f"{checkout}/app/__init__.py", "")
    new, old = af.load_flow(f"new/{file}"), af.load_flow(f"old/{file}", isolated=True)
    assert [await said(runtime, flow) for flow in (old, new, old)] == ["old", "new", "old"]


@pytest.mark.parametrize("function", ["parts.py:said", "parts:said"])
async def test_a_manifest_gets_its_own_modules_too(runtime, write, function):
    for checkout in ("new", "old"):
        write(f"{checkout}/flow.toml", f'name = "f"\nsteps = [{{ function = "{function}" }}]')
        write(f"{checkout}/parts.py", "import prompts\ndef said() -> str: return prompts.TEXT")
        write(f"{checkout}/prompts.py", f"TEXT = {checkout!r}")
    new, old = af.load_flow("new/flow.toml"), af.load_flow("old/flow.toml", isolated=True)
    assert [await said(runtime, flow) for flow in (old, new)] == ["old", "new"]


async def test_an_old_checkout_that_extends_the_path_lends_the_new_one_nothing(runtime, write):
    extend = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n"
    late = {"inside": "import prompts", "value": "prompts.TEXT"}
    write("new/flows.py", FLOW.format(top=extend, **late))
    write(
        "old/flows.py", FLOW.format(top=extend + "import prompts", inside="", value="prompts.TEXT")
    )
    for checkout in ("new", "old"):
        write(f"{checkout}/lib/prompts.py", f"TEXT = {checkout!r}")
    new, old = af.load_flow("new/flows.py"), af.load_flow("old/flows.py", isolated=True)
    assert [await said(runtime, flow) for flow in (new, old)] == ["new", "old"]


async def test_a_folder_hides_no_installed_package(runtime, write):
    write("old/attrs/notes.py", "")
    write("old/flows.py", FLOW.format(top="import attrs", inside="", value="attrs.__name__"))
    assert await said(runtime, af.load_flow("old/flows.py", isolated=True)) == "attrs"


def test_its_classes_are_stored_under_their_ordinary_names(write):
    write("old/app/__init__.py", "")
    write("old/app/errors.py", "class SoldOut(Exception): ...")
    write("old/app/flows.py", FLOW.format(top="from app.errors import SoldOut", inside="", value=1))
    step = af.load_flow("old/app/flows.py", isolated=True).own_code.steps[0]
    assert stored_name(step.__globals__["SoldOut"]) == ("app.errors", "SoldOut")


async def test_a_flow_in_a_folder_that_is_loaded_shares_its_modules(write):
    write("flows.py", FLOW.format(top="", inside="", value=1))
    assert af.load_flow("flows.py") is af.load_flow("flows.py", isolated=True)
