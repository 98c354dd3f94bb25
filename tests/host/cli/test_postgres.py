"""The command line on a store whose URL has a password."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from affidavit.storage.addresses import place_of
from affidavit.storage.postgres import schema


@pytest.fixture(params=["before the host", "as a parameter"])
def url(request, postgres_url, postgres_server):
    password = postgres_server.password
    if request.param == "before the host":
        return postgres_url
    return f"{postgres_url.replace(f':{password}', '')}&password={password}"


def test_no_command_prints_or_keeps_the_password(cli, shop, url, postgres_server, project):
    said = []
    for status, *line in (
        (2, "show", "last"),
        (0, "quota", "set", "all", "--calls", 99),
        (4, "run", shop, "--input", "cents=500", "--run-id", "r"),
        (0, "requests"),
        (0, "approve", "r"),
        (0, "resume", "r"),
        (0, "show", "r", "--all", "--html", "run.html"),
        (0, "replay", "r"),
        (0, "experiment", shop, "--usd", 1, "--html", "tried.html"),
        (0, "export", "r", "--out", "r.zip"),
        (0, "audit", "--json"),
        (0, "sql", "SELECT * FROM events"),
        (0, "archive", "--out", "archive"),
        (0, "backup", "--out", "copy"),
        (2, "backup", "--out", url),
        (2, "archive", "--out", url),
        (2, "list", url),
        (2, "show", url, "--json"),
        (2, "run", url),
    ):
        printed = cli(*line, "--store", url)
        assert printed.status == status, printed
        said += [printed.out.encode(), printed.err.encode()]
    with zipfile.ZipFile("r.zip") as packet:
        said += map(packet.read, packet.namelist())
    said += [bytes(path) + path.read_bytes() for path in project.rglob("*") if path.is_file()]
    assert postgres_server.password.encode() not in b"".join(said)


def test_a_hint_names_the_variable_that_has_the_url(cli, shop, url, monkeypatch, sent):
    monkeypatch.setenv("AFFIDAVIT_STORE", url)
    waiting = cli("run", shop, "--input", "cents=500")
    assert '--store "$AFFIDAVIT_STORE"' in waiting.out
    assert cli(*cli(*waiting.command("approve")).command("resume")).status == 0
    assert sent() == ["shop 500"]


def test_a_hint_gives_any_other_url_without_its_password(
    cli, shop, url, postgres_server, monkeypatch
):
    monkeypatch.delenv("AFFIDAVIT_STORE", raising=False)
    approve = cli("run", shop, "--input", "cents=500", "--store", url).command("approve")
    assert approve[-1] == str(place_of(url))
    assert "PGPASSWORD" in cli(*approve).err
    monkeypatch.setenv("PGPASSWORD", postgres_server.password)
    assert cli(*approve).status == 0
    assert not Path(".affidavit").exists()


def test_a_url_that_a_step_lets_slip_is_masked(cli, write_flow, url, postgres_server, monkeypatch):
    monkeypatch.setenv("AFFIDAVIT_STORE", url)
    flow = write_flow("""
        import os
        flow = af.Flow("careless")
        flow.step(lambda: os.environ["AFFIDAVIT_STORE"], id="where")
    """)
    cli("run", flow)
    shown = cli("show", "last", "--all", "--json").out
    assert "postgresql://app" in shown and postgres_server.password not in shown


def test_a_test_that_fails_on_the_store_does_not_print_the_password(
    shop, url, postgres_server, monkeypatch
):
    monkeypatch.setenv("AFFIDAVIT_STORE", url)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("test_it.py").write_text(
        "import os, affidavit as af, shop\n"
        "def test_it(affidavit_experiment):\n"
        "    affidavit_experiment(os.getenv('AFFIDAVIT_STORE'), shop.flow, budget=af.Budget(usd=1))"
    )
    command = [sys.executable, "-m", "pytest", "-p", "affidavit.testing.plugin", "--tb=long"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "There is no store in postgresql://app@" in printed
    assert postgres_server.password not in printed


def test_stress_leaves_no_schema_behind(cli, postgres_url, postgres_server, monkeypatch):
    measured, size = [], schema.size
    monkeypatch.setattr(schema, "size", lambda at: measured.append(at.schema) or size(at))
    assert cli("stress", "--runs", 3, "--store", postgres_url, "--json").json["ok"]
    names = [*measured, place_of(postgres_url).schema]
    assert len(set(names)) == 2
    assert (
        postgres_server.admin("SELECT 1 FROM pg_namespace WHERE nspname = ANY(%s)", [names]) == []
    )


@pytest.mark.parametrize("command", ["list", "requests", "quota list"])
def test_a_mistyped_schema_is_not_shown_as_empty(cli, postgres_url, command):
    printed = cli(*command.split(), "--store", postgres_url)
    assert (printed.status, "There is no store" in printed.err) == (2, True)
