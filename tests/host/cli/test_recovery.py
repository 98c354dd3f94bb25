import os
from pathlib import Path

import duckdb
import pytest

from affidavit.cli.recorded_flows import is_local
from tests.host.cli.conftest import as_pasted


def edit(file, old, new):
    source = file.read_text()
    assert old in source
    file.write_text(source.replace(old, new))


@pytest.mark.parametrize("command", ["resume", "replay", "fork"])
@pytest.mark.parametrize("way_out", ["another directory", "a link"])
def test_a_recorded_flow_outside_the_working_directory_is_not_loaded_unasked(
    cli, shop, project, tmp_path, monkeypatch, command, way_out
):
    marker = tmp_path / "loaded"
    edit(shop, "def note", f"Path({str(marker)!r}).touch()\n\ndef note")
    cli("run", shop, "--input", "cents=500" if command == "resume" else "cents=5")
    marker.unlink()
    if way_out == "a link":
        shop.symlink_to(shop.rename(tmp_path / "outside.py"))
    else:
        (tmp_path / "proj").mkdir()  # Its name is a prefix of the project's.
        monkeypatch.chdir(tmp_path / "proj")
    arguments = [command, "last", "--store", os.getenv("AFFIDAVIT_STORE", project / ".affidavit")]
    refused = cli(*arguments)
    assert (refused.status, marker.exists()) == (2, False)
    assert "--flow" in refused.err
    assert cli(*arguments, "--flow", project / shop).status == (4 if command == "resume" else 0)


def test_the_offered_resume_names_a_flow_that_lies_outside(cli, shop, tmp_path):
    waiting = cli("run", shop.rename(tmp_path / "far away.py"), "--input", "cents=500")
    cli(*waiting.command("approve"))
    assert cli(*waiting.command("resume")).status == 0


def test_a_changed_plan_is_refused_on_resume_and_goes_on_as_a_fork(cli, shop):
    parent = cli("run", shop, "--input", "cents=500", "--json").json["id"]
    edit(shop, "return cents", "return cents // 10")
    refused = cli("resume", parent, "--json")
    assert (refused.status, refused.json["code"]) == (2, "plan.changed")
    forked = cli("fork", parent, "--json")
    assert (forked.status, forked.json["parent"]) == (0, parent)
    assert forked.json["outputs"]["price"] == 50


@pytest.mark.parametrize(
    ("options", "status", "payments"),
    [
        ([], 0, ["ann 5"]),
        (["--repeat", "pay"], 0, ["ann 5", "ann 5"]),
        (["--input", "cents=6", "--adopt", "pay"], 0, ["ann 5"]),
        (["--input", "cents=6", "--set-aside", "pay"], 0, ["ann 5", "ann 6"]),
        (["--repeat", "unheard-of"], 2, ["ann 5"]),
    ],
)
def test_a_fork_repeats_a_write_only_when_told_to(cli, shop, sent, options, status, payments):
    cli("run", shop, "--input", "to=ann")
    assert (cli("fork", "last", *options).status, sent()) == (status, payments)


@pytest.mark.parametrize(
    ("option", "payments"),
    [("--adopt", ["ann 5"]), ("--repeat", ["ann 5", "ann 6"]), ("--set-aside", ["ann 5", "ann 6"])],
)
@pytest.mark.slow
def test_a_diverged_fork_prints_commands_that_get_past_it(cli, shop, sent, option, payments):
    cli("run", shop, "--input", "to=ann")
    lines = cli("fork", "last", "--input", "cents=6").out.splitlines()
    forks = [as_pasted(line) for line in lines if line.startswith("  affidavit fork")]
    [command] = [words for words in forks if option in words]
    assert (len(forks), cli(*command).status, sent()) == (3, 0, payments)


def test_cancel_succeeds_only_if_the_run_ends_cancelled(cli, shop):
    cli("run", shop, "--run-id", "open", "--input", "cents=500")
    cli("run", shop, "--run-id", "done")
    cancelled, late = cli("cancel", "open", "--json"), cli("cancel", "done", "--json")
    assert (cancelled.status, cancelled.json["status"]) == (0, "cancelled")
    assert (late.status, late.json["status"]) == (1, "accepted")
    assert cli("run", shop, "--run-id", "open", "--input", "cents=500").status == 1


def test_replay_sends_nothing_and_names_a_changed_write(cli, shop, sent):
    cli("run", shop, "--run-id", "paid")
    assert cli("replay", "paid", "--json").json["verdict"] == "acceptable"
    edit(shop, "pay(to, price)", "pay(to, price + 1)")
    printed = cli("replay", "paid")
    assert (printed.status, sent()) == (1, ["shop 5"])
    assert "unacceptable" in printed.out and "tool pay" in printed.out


def test_audit_passes_with_and_without_an_anchor(cli, shop):
    cli("run", shop)
    first = cli("audit", "--json")
    assert (first.status, first.json["ok"], first.json["anchored"]) == (0, True, False)
    assert first.json["head"] in cli("audit").out
    cli("run", shop)
    assert cli("audit", "--anchor", first.json["head"], "--json").json["anchored"]


def test_audit_fails_against_another_stores_anchor(cli, shop):
    cli("run", shop)
    cli("run", shop, "--store", "other")
    anchor = cli("audit", "--store", "other", "--json").json["head"]
    assert cli("audit", "--anchor", anchor).status == 1


@pytest.mark.folder_only
def test_a_tampered_record_fails_audit_and_cannot_be_certified_by_replay(cli, shop):
    cli("run", shop, "--run-id", "paid")
    with duckdb.connect(Path(".affidavit/store.duckdb")) as database:
        database.execute("DELETE FROM events WHERE kind = 'call.receipt'")
    printed = cli("audit")
    assert printed.status == 1
    assert "paid" in printed.out
    assert cli("replay", "paid", "--flow", shop).status == 3


@pytest.mark.parametrize(
    ("origin", "local"),
    [
        ("{project}/flow.py:flow", True),
        ("{project}/a:b/FLOW.TOML", True),
        ("{project}/../flow.py:flow", False),
        ("{project}/deep/../../flow.py:flow", False),
        ("{project}/../flow.py:/../project/name", False),
        ("{project}/module:flow", False),
        ("flow.py:flow", False),
    ],
)
def test_an_origin_is_local_only_if_the_file_that_it_would_load_is(project, origin, local):
    (project / "a" / "b").mkdir(parents=True)
    (project / "deep").symlink_to(project / "a" / "b")
    assert is_local(origin.format(project=project)) is local


def test_a_fork_keeps_an_input_that_the_operator_may_not_see(cli, write_flow):
    source = """
        flow = af.Flow("cards", visibility={"card": "secret"})

        @flow.step
        async def seen(card: str, times: int) -> int:
            return len(card) * times
    """
    cli("run", write_flow(source), "--input", "card=4242", "--input", "times=1")
    assert cli("fork", "last", "--input", "times=2", "--json").json["outputs"] == {"seen": 8}
    assert "4242" not in cli("show", "last", "--json").json["inputs"].values()


def test_the_runs_that_are_due_are_listed_and_resumed_together(cli, shop, sent):
    for name in ("approved", "denied", "unanswered"):
        cli("run", shop, "--input", "cents=500", "--run-id", name)
    cli("approve", "approved")
    assert [run["id"] for run in cli("list", "--due", "--since=1h", "--json").json] == ["approved"]
    assert cli("list", "--due", "--until=1h", "--json").json == []
    printed = cli("resume-all", shop)
    assert (printed.status, printed.out.split()[:3]) == (0, ["approved", "✓", "accepted"])
    assert cli("show", "approved", "--wait", "--json").json["status"] == "accepted"
    cli("deny", "denied")
    shop.write_text(shop.read_text().replace("return cents", "return cents + 1"))
    printed = cli("resume-all", shop, "--json")
    codes = {run_id: refusal["code"] for run_id, refusal in printed.json.items()}
    assert (printed.status, codes, sent()) == (1, {"denied": "plan.changed"}, ["shop 500"])


def test_a_cancel_that_leaves_writes_to_undo_says_who_undoes_them(cli):
    Path("trip.py").write_text("""
import affidavit as af

release = af.tool(effect="write", name="release")(lambda: None)
book = af.tool(effect="write", name="book", undo=release)(lambda: None)
flow = af.Flow("trip")

@flow.step(tools=[book])
async def go(ctx: af.Context) -> None:
    await ctx.call(book)
    await ctx.receive("paid")
""")
    cli("run", "trip.py")
    cancelled = cli("cancel", "last")
    assert (cancelled.status, "has writes to undo. A host" in cancelled.err) == (4, True)
    assert cli(*cancelled.command("resume"), "--json").json["status"] == "cancelled"
