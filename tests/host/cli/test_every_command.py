"""Rules that hold across the commands."""

from pathlib import Path

import pytest

ON_A_WAITING_RUN = [
    (["show"], 0),
    (["resume"], 4),
    (["replay"], 3),
    (["export", "--out", "run.zip"], 0),
    (["approve"], 0),
    (["deny"], 0),
    (["cancel"], 0),
    (["fork"], 4),
]


@pytest.mark.slow
def test_a_flow_is_a_file_a_name_in_one_a_module_or_a_manifest(cli, shop):
    Path("parts.py").write_text("def price() -> int:\n    return 5\n")
    Path("shop.toml").write_text('name = "shop"\nsteps = [{ function = "parts.py:price" }]')
    Path("shop.json").write_text('{"name": "shop", "steps": [{"function": "parts.py:price"}]}')
    Path("shop_module.py").write_text(shop.read_text())
    for target in ("shop.py", "shop.py:flow", "shop_module:flow", "shop.toml", "shop.json"):
        run = cli("run", target, "--json").json
        assert (run["status"], run["outputs"]["price"]) == ("accepted", 5), target
        assert cli("replay", "last").status == 0, target


@pytest.mark.slow
def test_each_command_takes_a_prefix_of_a_run_id_and_prints_only_json(cli, shop):
    for (command, *options), status in ON_A_WAITING_RUN:
        run_id = cli("run", shop, "--input", "cents=500", "--json").json["id"]
        printed = cli(command, run_id[:16], *options, "--json")
        assert printed.status == status, command
        assert run_id in repr(printed.json), command


def test_no_command_changes_a_run_whose_chosen_id_only_begins_so(cli, shop):
    cli("run", shop, "--input", "cents=500", "--run-id", "order-12")
    before = cli("show", "order-12", "--json").json
    for line in (
        *([command, "order-1"] for command in ("approve", "deny", "cancel", "resume", "fork")),
        ["signal", "order-1", "paid"],
        ["upgrade", shop, "--run", "order-1"],
    ):
        printed = cli(*line, "--json")
        assert (printed.status, printed.json["code"]) == (2, "run.unknown"), line
        assert "'order-12'" in printed.json["message"]
    assert cli("show", "order-1", "--json").json == before


def test_each_command_that_takes_a_run_exits_2_for_an_unknown_one(cli, shop):
    cli("run", shop)
    others = [["answer", "yes"], ["resolve", "--happened"], ["diff", "last"]]
    for command, *options in [line for line, _ in ON_A_WAITING_RUN] + others:
        printed = cli(command, "absent", *options, "--json")
        assert (printed.status, printed.json["code"]) == (2, "run.unknown"), command


def test_a_dry_run_that_fails_exits_1(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("broken")
        flow.step(lambda: 1 / 0, id="divide")
    """)
    printed = cli("run", flow, "--mode", "dry-run", "--json")
    assert (printed.status, printed.json["status"]) == (1, "failed")
