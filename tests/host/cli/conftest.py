import json
import os
import shlex
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

import affidavit as af
from affidavit.cli.main import invoke
from tests.modules import forget_flow_modules

SHOP = """
from pathlib import Path

def note(text):
    with Path("sent.txt").open("a") as file:
        file.write(text + "\\n")

@af.tool(effect="write", approval=lambda cents: cents > 100, reserve=af.Cost(usd="0.02"))
async def pay(to: str, cents: int) -> str:
    note(f"{to} {cents}")
    return "receipt-1"

flow = af.Flow("shop", budget=af.Budget(usd="0.50", calls=9))

@flow.step
async def price(cents: int = 5) -> int:
    return cents

@flow.check
def within_limit(price: int) -> af.Finding:
    return af.Finding(price <= 1000, f"{price} against a limit of 1000")

@flow.step(tools=[pay])
async def payment(price: int, to: str = "shop") -> str:
    return await pay(to, price)
"""


def as_pasted(command):
    """The arguments that a shell would make of it."""
    variables = {"$AFFIDAVIT_STORE": os.environ.get("AFFIDAVIT_STORE")}
    return [variables.get(word, word) for word in shlex.split(command)[1:]]


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def command(self, name):
        """The arguments of the one `affidavit NAME` line that was offered for pasting."""
        [offered] = [row for row in self.out.split("\n") if row.startswith(f"  affidavit {name} ")]
        return as_pasted(offered)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for variable in ("AFFIDAVIT_STORE", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)
    return folder


@pytest.fixture
def cli(capfd, project, either_store, monkeypatch):
    if not isinstance(either_store, Path):
        monkeypatch.setenv("AFFIDAVIT_STORE", either_store)

    def run(*arguments):
        forget_flow_modules()
        capfd.readouterr()
        with ExitStack() as streams:
            status = invoke([str(argument) for argument in arguments], streams)
        return Printed(status, *capfd.readouterr())

    return run


@pytest.fixture
def write_flow():
    def write(source, name="flow.py"):
        Path(name).write_text("import affidavit as af\n" + textwrap.dedent(source))
        return Path(name)

    return write


@pytest.fixture
def shop(write_flow):
    """A flow that pays. It needs approval above 100 cents, and is rejected above 1000."""
    return write_flow(SHOP, "shop.py")


@pytest.fixture
def sent(project):
    record = project / "sent.txt"
    return lambda: record.read_text().splitlines() if record.exists() else []


def has_store():
    return Path(".affidavit").exists() or af.store_exists()
