#!/usr/bin/env python3
"""Work in a clone with nothing but Python. Each command sets up .venv first, if it needs to.

python3 scripts/dev.py example        run examples/refund.py
python3 scripts/dev.py test [ARGS]    run the tests; ARGS go to pytest, and `-m slow` runs the rest
python3 scripts/dev.py oldest [ARGS]  the same, with each dependency at its lower bound
python3 scripts/dev.py resolve        check that it can be installed beside CrewAI and others
python3 scripts/dev.py fleet [ARGS]   run the Ray and S3 tests; they need `weed` on the PATH
python3 scripts/dev.py postgres [--pgbouncer] [ARGS]
                                      run the store's tests on a throwaway PostgreSQL server
python3 scripts/dev.py lint [ARGS]    run ruff, mypy and import-linter; ARGS go to ruff check
python3 scripts/dev.py bench [ARGS]   compare with LangGraph and DBOS; ARGS go to bench/compare.py

DEV_VENV names another folder than .venv, as for a second version of Python.
POSTGRES_BIN names the folder that has `initdb`, as for a second version of PostgreSQL.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / os.environ.get("DEV_VENV", ".venv/oldest" if sys.argv[1:2] == ["oldest"] else ".venv")
BIN = VENV / "bin"
STAMP = VENV / "affidavit-installed.txt"
SOURCE_FOLDERS = ("actors", "contracts", "host", "storage")
OLDEST_PYTHON = (3, 11)
MOST_WORKERS = 4
NOT_PINNED = ("bench", "lint", "model-test", "oldest-test", "openai-agents", "test")
"""Extras for development, and those that `oldest` doesn't install."""
INSTALLABLE_TOGETHER = (
    (".", "crewai>=1.15.44"),
    (".[otel]", "google-adk>=2.17.1"),
    (".[otel]", "traceloop-sdk>=0.62.4"),
)
"""Without a recent lower bound, the resolver could go back to any old release that fits."""


def call(*command, **options):
    path = os.pathsep.join([str(BIN), os.environ.get("PATH", os.defpath)])
    # Tests start hundreds of processes, and without bytecode each would compile the package anew.
    environment = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=ROOT, env=environment, **options).returncode


def layout():
    """Changes when an install goes stale: a strict editable install links each file by name."""
    files = sorted(
        str(path)
        for folder in SOURCE_FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    )
    listing = "\n".join(files).encode()
    return hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + listing).hexdigest()


def set_up(*extras, pins=()):
    installed_layout, *installed_extras = STAMP.read_text().split() if STAMP.exists() else [None]
    links_exist = any((ROOT / "build").glob("__editable__.affidavit-*"))
    if installed_layout == layout() and set(extras) <= set(installed_extras) and links_exist:
        return
    extras = sorted({*extras, *installed_extras})
    print(f"Installing into {VENV} ...", file=sys.stderr, flush=True)
    if not (BIN / "pip").exists() and call(sys.executable, "-m", "venv", VENV):
        sys.exit("Can't make .venv. On Debian and Ubuntu, install the package python3-venv.")
    pip = [BIN / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    editable = ["-e", f".[{','.join(extras)}]" if extras else "."]
    if pins:
        # pip would download hundreds of releases to find the test tools that fit old pins.
        uv = [BIN / "uv", "pip", "install", "--quiet", "--python", BIN / "python"]
        failed = call(*pip, "uv") or call(*uv, "--reinstall-package=affidavit", *editable, *pins)
    else:
        failed = call(*pip, *editable, "--config-settings", "editable_mode=strict")
    if failed:
        sys.exit("Installing failed: see the message above. To start afresh, delete .venv.")
    STAMP.write_text(" ".join([layout(), *extras]))


def example(arguments):
    set_up()
    status = call(BIN / "python", "examples/refund.py", *arguments)
    if status == 0 and shutil.which("affidavit") != str(BIN / "affidavit"):
        print("To put `affidavit` on your PATH first:\n  . .venv/bin/activate")
    return status


def test(arguments, extra="test", module="pytest"):
    set_up(extra)
    workers = min(MOST_WORKERS, os.cpu_count() or 1)
    return call(BIN / "python", "-m", module, "-n", workers, "--dist=worksteal", *arguments)


def oldest(arguments):
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if sys.version_info[:2] > OLDEST_PYTHON:
        del extras["ray"]  # Its lower bound has no wheel for a later Python.
    for_users = [needs for name, needs in extras.items() if name not in NOT_PINNED]
    bounded = [need for needs in (project["dependencies"], *for_users) for need in needs]
    set_up("oldest-test", pins=[need.replace(">=", "==") for need in bounded if ">=" in need])
    return test(arguments, "oldest-test")


def resolve(arguments):
    set_up("lint")
    failed = False
    for pair in INSTALLABLE_TOGETHER:
        print("Resolving {} beside {}".format(*pair), flush=True)
        command = [BIN / "uv", "pip", "compile", "--quiet", "--python", BIN / "python", "-"]
        requirements = "\n".join(pair).encode()
        failed |= call(*command, input=requirements, stdout=subprocess.DEVNULL) != 0
    return int(failed)


def fleet(arguments):
    set_up("test", "ray")
    tests = [BIN / "python", "-m", "pytest", "-m", "fleet", *arguments]
    return call(BIN / "python", "scripts/loopback.py", *tests)


def postgres(arguments):
    return test(arguments, module="tests.postgres")


def lint(arguments):
    set_up("test", "lint")
    statuses = [
        call(BIN / "ruff", "check", ".", *arguments),
        call(BIN / "ruff", "format", "--check", "."),
        call(BIN / "mypy", "--strict"),
        call(BIN / "lint-imports"),
    ]
    return 1 if any(statuses) else 0


def bench(arguments):
    set_up("bench")
    return call(BIN / "python", "bench/compare.py", *arguments)


def main(arguments):
    commands = {
        "example": example,
        "test": test,
        "oldest": oldest,
        "resolve": resolve,
        "fleet": fleet,
        "postgres": postgres,
        "lint": lint,
        "bench": bench,
    }
    if not arguments or arguments[0] not in commands:
        print(__doc__, file=sys.stderr)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"Affidavit needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    try:
        return commands[arguments[0]](arguments[1:])
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
