"""Help and the version are printed without loading what the commands need."""

import ast
import inspect
import subprocess
import sys
from importlib import import_module

import pytest

import affidavit as af
from affidavit.cli.syntax import COMMANDS

HEAVY = {"duckdb", "trio", "anyio", "asyncio", "rich"}
FOR_THE_INVOCATION = {"store", "tenant", "as_json", "backend", "settle_seconds"}


def printed(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("line", ["--help", "--version", "run --help"])
def test_help_loads_no_database_and_no_event_loop(line):
    output = printed(
        "import contextlib, sys\n"
        "from affidavit.cli.main import invoke\n"
        f"assert invoke({line.split()}, contextlib.ExitStack()) == 0\n"
        "print(*sys.modules)"
    )
    assert output.startswith(("Usage: affidavit", "affidavit "))
    assert not HEAVY & set(output.splitlines()[-1].split())


LEAVES = [leaf for each in COMMANDS for leaf in getattr(each, "commands", {"": each}).values()]


@pytest.mark.parametrize("command", LEAVES, ids=lambda command: command.name)
def test_a_commands_function_takes_just_what_it_declares(command):
    declared = inspect.getclosurevars(command.callback).nonlocals
    module = import_module(f"affidavit.cli.commands.{declared['module']}")
    function = getattr(module, declared["declaration"].__name__)
    names = {parameter.name for parameter in command.params} - FOR_THE_INVOCATION
    inspect.signature(function).bind(None, **dict.fromkeys(names))


def test_type_checkers_and_dir_see_the_names_that_the_package_loads():
    imports = (n for n in ast.walk(ast.parse(inspect.getsource(af))) if type(n) is ast.ImportFrom)
    checked = {alias.name: node.module for node in imports for alias in node.names}
    assert checked.keys() == set(af.__all__)
    for name, module in checked.items():
        assert getattr(af, name) is getattr(import_module(module), name)
    assert checked.keys() <= set(printed("import affidavit; print(*dir(affidavit))").split())
