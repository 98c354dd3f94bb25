import os
import sys
import typing

import pytest

from affidavit.contracts.refusals import Refusal
from affidavit.flows.loader import load_flow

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


def test_each_flow_gets_its_own_siblings_and_classes(write):
    flows = {}
    for folder, kind in (("a", "int"), ("b", "str")):
        write(f"{folder}/names.py", f"NAME = {folder!r}")
        text = f"""from __future__ import annotations
import dataclasses, names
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


def test_an_edited_sibling_is_read_again_whatever_its_size_and_time(write, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write("flow.py", "import names\n" + flow_text(name="names.NAME"))
    for name in "ab":
        os.utime(write("names.py", f"NAME = {name!r}"), (1e9, 1e9))
        assert load_flow("flow.py").name == name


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
