import os
import sys
import typing

import pytest

from affidavit.contracts.refusals import Refusal
from affidavit.flows.loader import load_flow
from tests.modules import forget_flow_modules

IMPORT = "from affidavit.flows.flow import Flow\n"


def flow_text(variable="flow", name="'f'"):
    return f"{IMPORT}{variable} = Flow({name})\n{variable}.step(lambda: 1, id='s')\n"


def refused(target):
    with pytest.raises(Refusal) as refusal:
        load_flow(target)
    return refusal.value


@pytest.mark.parametrize("target", ["shop.py", "shop.py:mine", "shop:mine", "./shop.py"])
def test_a_target_names_a_file_or_a_module(write, target):
    path = write("shop.py", flow_text("mine") + "if __name__ == '__main__': 1 / 0")
    assert load_flow(target).program().origin == f"{path}:mine"


def test_of_several_flows_the_one_called_flow_is_taken_or_all_are_listed(write):
    write("a.py", flow_text("other") + flow_text("flow", "'chosen'"))
    write("b.py", flow_text("one") + flow_text("two"))
    assert load_flow("a.py").name == "chosen"
    assert "b.py:one, b.py:two" in refused("b.py").message


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("shpo.py", "Did you mean 'shop.py'"),
        ("shop", "Did you mean 'shop.py'"),
        ("shop.py:flw", "Did you mean 'flow'"),
        ("shpo:flow", "no module 'shpo'"),
        ("empty.py", "has no flow"),
        ("flow.toml", "no file"),
        ("", "Give file.py"),
    ],
)
def test_a_target_that_names_nothing_is_explained(write, target, said):
    write("shop.py", flow_text())
    write("empty.py", "")
    refusal = refused(target)
    assert refusal.code == "flow.not_found" and said in refusal.message


def test_files_of_one_name_each_get_their_own_siblings_and_classes(write):
    flows = {}
    for folder, kind in (("a", "int"), ("b", "str")):
        write(f"{folder}/{folder}_names.py", f"NAME = {folder!r}")
        text = f"""from __future__ import annotations
import dataclasses, {folder}_names as names
Kind = {kind}
@dataclasses.dataclass
class Order:
    id: Kind
{flow_text(name="names.NAME")}
@flow.step
def order() -> Order: ...
"""
        flows[folder] = load_flow(write(f"{folder}/flow.py", text))
    assert [flow.name for flow in flows.values()] == ["a", "b"]
    hints = [typing.get_type_hints(flow.program().types["order"]) for flow in flows.values()]
    assert hints == [{"id": int}, {"id": str}]


LAZY = IMPORT + "flow = Flow('f')\n@flow.step\ndef s():\n    import names\n"


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("names.py", "import names\n" + flow_text()),
        ("names.py", LAZY),
        ("names/__init__.py", "from names import NAME\n" + flow_text()),
        ("names_dir/short.py", "import names_dir.short\n" + flow_text()),
    ],
    ids=["at the top", "in a step", "package", "package with no __init__"],
)
@pytest.mark.parametrize("second_imports", [True, False])
def test_siblings_of_one_name_in_two_folders_are_refused(write, module, text, second_imports):
    for folder in "ab":
        write(f"{folder}/{module}", "NAME = 1")
    load_flow(write("a/flow.py", text))
    sys.modules.pop("names_dir", None)  # It has no file for the fixture to know it by.
    path = list(sys.path)
    refusal = refused(write("b/other.py", text if second_imports else flow_text()))
    assert refusal.code == "flow.invalid" and sys.path == path
    assert "a/names" in refusal.message and "b/names" in refusal.message


@pytest.mark.parametrize("target", ["app/flows.py", "app.flows:flow"])
def test_a_package_of_the_same_name_never_stands_in(write, monkeypatch, tmp_path, target):
    for folder in "ab":
        write(f"{folder}/app/__init__.py", "")
        write(f"{folder}/app/flows.py", flow_text(name=repr(folder)))
    monkeypatch.chdir(tmp_path / "a")
    assert load_flow(target).name == "a"
    monkeypatch.chdir(tmp_path / "b")
    assert "are both the module" in refused(target).message


def test_a_module_that_the_host_imported_never_stands_in_for_a_sibling(write, monkeypatch):
    monkeypatch.syspath_prepend(write("host/names.py", "").parent)
    __import__("names")
    write("a/names.py", "")
    assert "host/names.py" in refused(write("a/flow.py", "import names\n" + flow_text())).message


def test_an_edit_is_refused_until_a_restart_whatever_its_size_and_time(write, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write("flow.py", "import names\n" + flow_text(name="names.NAME"))
    os.utime(write("names.py", "NAME = 'a'"), (1e9, 1e9))
    assert load_flow("flow.py") is load_flow("flow.py")
    os.utime(write("names.py", "NAME = 'b'"), (1e9, 1e9))
    assert "names.py has been edited" in refused("flow.py").message
    forget_flow_modules()
    assert load_flow("flow.py").name == "b"


@pytest.mark.parametrize("name", ["flow.py", "my flow.py", "email.py"])
def test_an_edited_flow_file_runs_anew_and_the_earlier_flow_keeps_its_code(write, name):
    text = "WORD = {!r}\n" + flow_text(name="WORD") + "@flow.step\ndef word(): return WORD\n"
    flows = [load_flow(write(name, text.format(word))) for word in ("one", "two", "three", "two")]
    assert [flow.program().steps["word"].call() for flow in flows] == ["one", "two", "three", "two"]
    assert load_flow(name) is flows[1]


@pytest.mark.parametrize(
    ("other", "target"),
    [
        ("import child\n", "other.py"),
        ("import affidavit\naffidavit.load_flow('child.py')\n", "other.py"),
        ("", "child:flow"),
    ],
    ids=["import", "load_flow", "by name"],
)
def test_an_edited_flow_file_is_refused_if_its_old_code_could_be_reached(write, other, target):
    load_flow(write("child.py", flow_text()))
    write("other.py", other + flow_text())
    load_flow(target)
    write("child.py", flow_text(name="'edited'"))
    assert "child.py has been edited" in refused(target).message


def test_an_edited_helper_is_refused_only_to_flows_that_can_reach_it(write):
    write("a/helper.py", "import deeper")
    write("a/deeper.py", "")
    load_flow(write("a/flow.py", "import helper\n" + flow_text()))
    write("a/deeper.py", "EDITED = True")
    assert load_flow(write("b/apart.py", flow_text())).name == "f"
    for target in ("a/flow.py", write("c/borrowing.py", "import helper\n" + flow_text())):
        assert "deeper.py has been edited" in refused(target).message


def test_an_edited_file_in_a_package_is_refused(write):
    write("app/__init__.py", "")
    load_flow(write("app/flows.py", flow_text()))
    assert "flows.py has been edited" in refused(write("app/flows.py", flow_text() + "#")).message


CATCHING = """import affidavit as af
class Declined(Exception): ...
@af.tool(effect="read")
def check(): raise Declined
flow = af.Flow("f")
@flow.step(tools=[check])
def s():
    try:
        check()
    except Declined:
        return "caught"
"""


@pytest.mark.anyio
async def test_a_stored_error_is_caught_whichever_name_its_file_was_imported_by(runtime, write):
    load_flow(write("a/flow.py", flow_text()))
    run = await runtime.run(load_flow(write("b/flow.py", CATCHING)))
    assert run.outputs == {"s": "caught"}
    forget_flow_modules()
    first = load_flow("b/flow.py")
    edited = load_flow(write("b/flow.py", CATCHING + "# A comment.\n"))
    for flow in (first, edited):
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


@pytest.mark.anyio
@pytest.mark.parametrize("restart", [True, False])
async def test_a_stored_error_is_caught_after_its_file_is_renamed(runtime, write, restart):
    text = CATCHING.replace("def s():", "def s(ctx: af.Context):").replace(
        '"caught"', 'ctx.ask("?")'
    )
    run = await runtime.run(load_flow(write("old_name.py", text)))
    await runtime.answer(run.id, "caught", by="ops")
    if restart:
        forget_flow_modules()
    run = await runtime.resume(run.id, load_flow(write("new_name.py", text)))
    assert (run.status, run.outputs) == ("accepted", {"s": "caught"})


def test_a_file_that_failed_to_import_loads_once_it_is_mended(write):
    for name in ("flow.py", "my flow.py"):
        refused(write(name, "1 / 0"))
        assert load_flow(write(name, flow_text())).name == "f"


def test_a_file_in_a_package_can_import_relatively(write):
    write("app/__init__.py", "NAME = 'packaged'")
    write("app/flows.py", "from . import NAME\n" + flow_text(name="NAME"))
    assert load_flow("app/flows.py").name == "packaged"


@pytest.mark.parametrize("name", ["email.py", "wave.py", "my flow.v2.py", "__main__.py"])
def test_any_file_name_loads_and_hides_no_standard_module(write, name):
    assert load_flow(write(name, "from wave import Wave_read\n" + flow_text())).name == "f"


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("def f(): 1 / 0\nf()", "flow.invalid", "ZeroDivisionError"),
        ("import no_such_module", "flow.invalid", "No module named"),
        ("def f(:", "flow.invalid", "SyntaxError"),
        ("raise SystemExit(3)", "flow.invalid", "__main__"),
        (flow_text(name="'a/b'"), "name.invalid", "line 2"),
    ],
)
def test_a_failing_module_shows_only_the_users_frames(write, text, code, said):
    path = write("flow.py", text)
    for target in ("flow.py", "flow:flow"):
        refusal = refused(target)
        frames = [line for line in refusal.message.splitlines() if line.startswith("  File")]
        assert frames and all(str(path) in frame for frame in frames)
        assert refusal.code == code and said in refusal.message
