"""An installation with no extra, made by hiding every package that the core doesn't require."""

import json
import subprocess
import sys
import textwrap
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    "anthropic": "anthropic",
    "langgraph": "langgraph",
    "mcp": "mcp",
    "openai": "openai",
    "openai_agents": "openai-agents",
    "otel": "otel",
    "prices": "prices",
    "pydantic_ai": "pydantic-ai",
}


@pytest.fixture(scope="module")
def beyond_core():
    core, wanted = {"affidavit"}, list(PROJECT["dependencies"])
    for requirement in map(Requirement, wanted):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in core and (marker is None or marker.evaluate({"extra": ""})):
            core.add(name)
            wanted += metadata.requires(name) or ()
    return [
        module
        for module, owners in metadata.packages_distributions().items()
        if not core & set(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]


def printed(script, folder, hidden=()):
    hide = f"import json, sys; sys.modules.update(dict.fromkeys({hidden!r}))\n"
    command = [sys.executable, "-c", hide + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_importing_affidavit_loads_no_extra(beyond_core, tmp_path):
    script = """
        before = set(sys.modules)
        from affidavit import Context, Flow, tool
        print(json.dumps([name.split(".")[0] for name in set(sys.modules) - before]))
    """
    loaded = set(printed(script, tmp_path))
    assert "anyio" in loaded
    assert {"opentelemetry", "cryptography", "pydantic"} <= set(beyond_core)
    # anyio takes sniffio if it is there.
    assert loaded & set(beyond_core) <= {"sniffio"}


@pytest.mark.slow
def test_with_the_core_alone_the_commands_work_and_each_missing_extra_is_named(
    beyond_core, tmp_path
):
    script = f"""
        import importlib, pathlib
        import affidavit as af
        from affidavit.cli.main import main

        def status(line):
            sys.argv = ["affidavit", *line.split()]
            try:
                return main() or 0
            except SystemExit as exit:
                return exit.code or 0

        def refusal(action, *arguments, **options):
            try:
                action(*arguments, **options)
            except af.Refusal as error:
                return error.code, error.message, isinstance(error, ImportError)

        lines = ["init", "run flow.py", "list", "show last", "replay last", "audit"]
        lines += ["export last --out run.zip", "verify run.zip", "backup --out copy"]
        lines += ["show last --html run.html", "stress --runs 2"]
        statuses = dict(zip(lines, map(status, lines)))
        refusals = {{
            extra: refusal(importlib.import_module, "affidavit.integrations." + module)
            for module, extra in {EXTRAS!r}.items()
        }}
        pathlib.Path("key.pem").write_text("")
        refusals["ui"] = refusal(importlib.import_module, "affidavit.ui.server")
        refusals["sign"] = refusal(af.verify_packet, "run.zip", key=pathlib.Path("key.pem"))
        print(json.dumps([statuses, refusals]))
    """
    statuses, refusals = printed(script, tmp_path, beyond_core)
    assert statuses == dict.fromkeys(statuses, 0)
    for extra, (code, message, is_import_error) in refusals.items():
        assert extra in PROJECT["optional-dependencies"]
        assert (code, is_import_error) == ("extra.missing", True)
        assert f"[{extra}]" in message.partition("`pip install ")[2]
