import json
from contextlib import ExitStack

import pytest

import affidavit as af
from affidavit.cli.main import invoke


@pytest.fixture
def cli(capfd, store):
    def run(*arguments):
        with ExitStack() as streams:
            status = invoke([*map(str, arguments), "--store", str(store)], streams)
        return status, "".join(capfd.readouterr())

    return run


def test_erase_takes_one_clear_choice(cli, store, echo):
    af.run(echo, {"words": ["private"]}, store=store)
    for unclear in ([], ["last", "--all"], ["--older-than", "6m"], ["--before", "1/2/25"], [""]):
        assert cli("erase", *unclear)[0] == 2
    for too_old in (["--older-than", "30d"], ["--before", "2020-01-01"]):
        assert cli("erase", *too_old) == (0, "There was nothing to erase.\n")
    assert "private" in cli("show", "last")[1]
    assert len(json.loads(cli("erase", "last", "--by", "ops", "--json")[1])["runs"]) == 1
    status, shown = cli("show", "last")
    assert (status, "private" in shown, "erased" in shown) == (0, False, True)
    assert cli("audit")[0] == 0


def test_backup_and_sql_print_their_results(cli, store, echo, tmp_path):
    af.run(echo, {"words": []}, store=store)
    assert [cli("backup", "--out", tmp_path / "copy")[0] for _ in range(2)] == [0, 2]
    query = "SELECT flow, chr(27) AS odd, NULL AS nothing FROM runs"
    assert cli("sql", query) == (0, "flow  odd     nothing\necho  \\u001b  NULL\n1 row\n")
    assert json.loads(cli("sql", query, "--json")[1])["rows"] == [["echo", "\x1b", None]]
    assert cli("sql", "FROM runs", "--json")[0] == 0


def test_no_command_tells_another_tenants_run_from_none(cli, store, pay):
    af.run(pay, {"words": ["private"]}, store=store, tenant="globex", run_id="theirs")
    for name in ("show", "resume", "replay", "fork", "cancel", "approve", "deny", "erase"):
        status, said = cli(name, "theirs")
        assert (status, said.replace("theirs", "nobody")) == (2, cli(name, "nobody")[1])
    for arguments in (
        ["list"],
        ["show", "last"],
        ["audit"],
        ["erase", "--all"],
        ["sql", "FROM runs"],
    ):
        said = cli(*arguments)[1]
        assert not any(word in said for word in ("theirs", "globex", "private"))


@pytest.mark.folder_only
def test_confirm_restore_says_whether_there_was_one(cli, store, echo, tmp_path):
    with af.open_sync_runtime(tmp_path / "original") as runtime:
        runtime.run(echo, {"words": []})
        runtime.backup(store)
    said = [cli("confirm-restore", "--by", "ops", "--json") for _ in range(2)]
    assert [(status, json.loads(text)["confirmed"]) for status, text in said] == [
        (0, True),
        (0, False),
    ]


@pytest.mark.parametrize(
    "command", ["list", "list --json", "show last", "show lost", "sql FROM runs"]
)
@pytest.mark.folder_only
def test_every_command_says_that_a_store_lost_commits_and_fails(cli, store, echo, command):
    af.run(echo, {"words": []}, store=store)
    (store / "head").unlink()
    status, said = cli(*command.split(maxsplit=1))
    assert status != 0 and said.count("store.damaged") == 1


@pytest.mark.parametrize(
    "command",
    [
        *("why r~said", "diff r r", "export r --out r.zip", "backup --out copy", "archive --out a"),
        *("erase r", "cancel r", "approve r", "deny r", "answer r 1", "resolve r --not-happened"),
        *("raise-budget r --calls 9", "confirm-restore", "resume r --flow flow.py"),
        *("fork r --flow flow.py", "replay r --flow flow.py", "replay --all --flow flow.py"),
    ],
)
@pytest.mark.folder_only
def test_commands_that_trace_or_change_runs_fail_on_a_store_that_lost_commits(
    cli, store, echo, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flow.py").write_text(
        "import affidavit as af\nflow = af.Flow('echo')\nflow.step(lambda: 1, id='said')"
    )
    with af.open_sync_runtime(store) as runtime:
        runtime.run(echo, {"words": []}, run_id="r")
    (store / "head").unlink()
    status, said = cli(*command.split())
    assert status != 0 and said.count("store.damaged") == 1
