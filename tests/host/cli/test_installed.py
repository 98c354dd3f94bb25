"""The package as users get it. Only Affidavit is installed: its dependencies are this run's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.paths import ROOT

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for folder in ("actors", "contracts", "host", "storage"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def wheel(source):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    [built] = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    settings = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the source"]):
        run("git", *settings, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_package_inits_runs_and_replays(tmp_path, source, package):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(*PIP, "--python", python, "install", "--no-deps", package(source))
    shutil.rmtree(source)
    # A folder named in a .pth file has its own .pth files ignored, the editable install's too.
    [site] = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    environment = {**os.environ, "PATH": f"{home / 'bin'}{os.pathsep}{os.defpath}"}
    environment.pop("PYTHONPATH", None)
    where = run(python, "-c", "import affidavit; print(affidavit.__file__)", env=environment)
    assert Path(where.strip()).is_relative_to(site)
    assert (site / "affidavit" / "py.typed").exists()
    session = "affidavit init && affidavit run flow.py && affidavit replay last"
    printed = run("sh", "-c", session, env=environment)
    assert "✓ accepted" in printed and "✓ acceptable" in printed


def test_importing_the_package_loads_no_database_and_no_extra():
    script = "import sys; from affidavit import Flow, Run, tool; print(*sys.modules)"
    loaded = run(sys.executable, "-c", script).split()
    assert not {"duckdb", "jinja2", "obstore", "ray", "rich", "trio"} & set(loaded)
