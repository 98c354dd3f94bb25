from pathlib import Path

import attrs
import pytest

import affidavit as af
from affidavit.cli.main import cli as group
from tests.host.cli.conftest import has_store


def test_init_writes_a_flow_that_runs_and_replays_as_it_is(cli):
    assert cli("init").status == 0
    assert cli("run", "flow.py", "--json").json["outputs"]["advice"] == "Leave the coat at home."
    assert cli("replay", "last").status == 0


def test_init_never_overwrites(cli):
    Path("flow.py").write_text("mine")
    printed = cli("init")
    assert (printed.status, Path("flow.py").read_text()) == (2, "mine")
    assert "already exists" in printed.err


def test_init_gives_the_path_as_json(cli, project):
    assert cli("init", "--json").json == {"path": str(project / "flow.py")}


@pytest.mark.parametrize("arguments", [["plan"], ["run", "--mode", "plan"]])
def test_a_plan_runs_nothing_and_makes_no_store(cli, shop, sent, arguments):
    printed = cli(*arguments, shop)
    assert printed.status == 0
    for expected in ("payment", "after price", "may need approval", "within_limit", "$0.50"):
        assert expected in printed.out
    order = cli(*arguments, shop, "--json").json["order"]
    assert [node["id"] for node in order] == ["price", "payment"]
    assert (sent(), has_store()) == ([], False)


def test_plan_checks_inputs_only_when_given_some(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("two")
        @flow.step
        def total(a: int, b: int) -> int:
            return a + b
    """)
    assert cli("plan", flow).status == 0
    assert cli("plan", flow, "--input", "a=1", "--json").json["code"] == "input.missing"


@pytest.mark.parametrize(
    ("cents", "status", "exit_status"),
    [(5, "accepted", 0), (5000, "rejected", 1), (500, "waiting", 4)],
)
def test_run_prints_the_run_and_exits_by_its_status(cli, shop, cents, status, exit_status):
    printed = cli("run", shop, "--input", f"cents={cents}", "--json")
    assert (printed.status, printed.json["status"]) == (exit_status, status)
    assert list(printed.json) == [field.name for field in attrs.fields(af.Run)]


def test_a_crashing_check_exits_3(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("doubt")
        @flow.step
        def one() -> int:
            return 1
        @flow.check
        def broken(one: int) -> bool:
            return 1 / 0
    """)
    printed = cli("run", flow)
    assert printed.status == 3
    assert "non_certifiable" in printed.out.splitlines()[0]


def test_a_failing_step_shows_the_users_traceback_and_none_of_ours(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("broken")
        @flow.step
        async def lookup() -> int:
            return {}["missing"]
    """)
    printed = cli("run", flow)
    assert printed.status == 1
    assert 'return {}["missing"]' in printed.out
    frames = [row for row in (printed.out + printed.err).splitlines() if 'File "' in row]
    assert frames and all("flow.py" in row for row in frames)


def test_a_known_run_id_returns_the_run_and_sends_nothing_again(cli, shop, sent):
    for _ in range(2):
        assert cli("run", shop, "--run-id", "once", "--json").json["id"] == "once"
    assert sent() == ["shop 5"]
    clash = cli("run", shop, "--run-id", "once", "--input", "cents=6", "--json")
    assert (clash.status, clash.json["code"]) == (2, "run.conflict")


def test_a_refusal_is_json_on_stdout_and_leaves_no_store(cli, shop):
    printed = cli("run", shop, "--input", "cent=5", "--json")
    message = printed.json["message"]
    assert printed.status == 2
    assert printed.json == {
        "code": "input.unknown",
        "gate": "resolution",
        "category": "structural",
        "owner": "runtime",
        "message": message,
        "problems": [{"code": "input.unknown", "message": message}],
    }
    assert "Did you mean 'cents'?" in message
    assert not has_store()


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "absent.py"],
        ["run", "absent_module:flow"],
        ["run", "shop.py:absent"],
        ["run", "."],
        ["run", ""],
        ["run", "syntax.py"],
        ["run", "raises.py"],
        ["run", "exits.py"],
        ["run", "empty.py"],
        ["run", "bad.toml"],
        ["run"],
        ["run", "shop.py", "--mode", "replay"],
        ["run", "shop.py", "--run-id", ""],
        ["run", "shop.py", "--tenant", ""],
        ["run", "shop.py", "--store", "shop.py"],
        ["run", "shop.py", "--store", "shop.py/below"],
        ["run", "shop.py", "--store", ""],
        ["run", "shop.py", "--bogus"],
        ["list", "--status", "done"],
        ["list", "--limit", "0"],
        ["show", "last"],
        ["audit"],
        ["bogus"],
    ],
    ids=" ".join,
)
def test_a_mistake_gets_a_message_and_exit_2(cli, shop, arguments):
    Path("syntax.py").write_text("def (:")
    Path("raises.py").write_text("import not_installed_anywhere")
    Path("exits.py").write_text("raise SystemExit(0)")
    Path("empty.py").write_text("")
    Path("bad.toml").write_text("name = ")
    printed = cli(*arguments)
    assert (printed.status, printed.out) == (2, "")
    assert printed.err.startswith("Refused")
    assert str(Path(af.__file__).parent) not in printed.err
    assert cli(*arguments, "--json").json["message"]


def every_command():
    for name, command in group.commands.items():
        yield from [f"{name} {inner}" for inner in getattr(command, "commands", ())] or [name]


@pytest.mark.parametrize("name", list(every_command()))
def test_every_command_takes_the_shared_options(cli, name):
    printed = cli(*name.split(), "--help")
    assert printed.status == 0
    assert all(option in printed.out for option in ("--store", "--tenant", "--json"))


def test_the_store_comes_from_the_option_before_the_environment(cli, shop, monkeypatch):
    monkeypatch.setenv("AFFIDAVIT_STORE", "from-environment")
    cli("run", shop, "--run-id", "first")
    cli("run", shop, "--run-id", "second", "--store", "from-option")
    for store, run_id in (("from-environment", "first"), ("from-option", "second")):
        assert [run["id"] for run in cli("list", "--store", store, "--json").json] == [run_id]


def test_a_plan_is_printed_as_mermaid(cli, shop):
    assert cli("plan", shop, "--mermaid").out.splitlines() == [
        "flowchart TD",
        '    n0[/"cents"/]',
        '    n1[/"to"/]',
        '    n2["price"]',
        "    n0 --> n2",
        '    n3[["payment"]]',
        "    n2 --> n3",
        "    n1 --> n3",
        '    c0{{"within_limit"}}',
        "    n2 -.-> c0",
    ]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--store", "x", "list"], "after the command's name"),
        (["answer", "last", "-5"], "after `--`"),
        (["replay", "--all", "--since", "3m"], "15min"),
    ],
)
def test_a_likely_slip_gets_advice(cli, arguments, advice):
    printed = cli(*arguments)
    assert printed.status == 2 and advice in printed.err
