import json
from pathlib import Path

import pytest
from attrs import fields_dict

import affidavit as af
from tests.contracts.limits.capped import capped
from tests.host.importers.samples import openai_refund, saved

# Each command line is carried out in one process, since starting one takes most of the time.
EACH = """
import contextlib, json, sys
from affidavit.cli.main import invoke

for arguments in json.loads(sys.argv[1]):
    with contextlib.ExitStack() as streams:
        print(invoke(arguments, streams))
"""


def readers_of(file):
    """Every command line that reads such a file."""
    lines = [
        ["plan", file],
        ["plan", "shop.py", "--inputs", file],
        ["rejudge", "last", "--policy", file],
    ]
    return [*lines, ["observe", file]] if file.endswith(".json") else lines


@pytest.mark.slow
def test_a_monstrous_file_is_refused_in_little_memory_and_time(shop):
    levels, digits = 100_000, "7" * 3_000_000
    files = {
        "lists.json": ('{"a": ' + "[" * levels + "]" * levels + "}", "nested too deeply"),
        "tables.json": ('{"a": ' * levels + "1" + "}" * levels, "nested too deeply"),
        "lists.toml": ("a = " + "[" * levels + "]" * levels, "nested too deeply"),
        "tables.toml": ("a = " + "{a = " * levels + "1" + "}" * levels, "nested too deeply"),
        "keys.toml": ("\na" + '.a."b"' * levels + " = 1", "line 2: This is nested too deeply"),
        "inline.toml": ("a = {a" + ".a" * levels + " = 1}", "line 1: This is nested too deeply"),
        "header.toml": ("[a" + " . a" * levels + "]", "line 1: This is nested too deeply"),
        "whole.json": (f'{{"a": [{digits}]}}', "a[0]: A number has more than 3,000 digits"),
        "fraction.json": (f'{{"a": 0.{digits}}}', "a: A number has more than 3,000 digits"),
        "whole.toml": (f"a = 0x{digits}", "line 1: A number has more than 3,000 digits"),
        "fraction.toml": (f"a = 0.{digits}", "line 1: A number has more than 3,000 digits"),
        "huge.json": ("", "larger than the limit of 134,217,728 bytes"),
        "endless.json": ("", "larger than the limit of 134,217,728 bytes"),
    }
    Path("endless.json").symlink_to("/dev/zero")
    for name, (text, _) in files.items():
        if text:
            Path(name).write_text(text)
    with Path("huge.json").open("wb") as file:
        file.truncate(10**10)
    cases = [(line, name, said) for name, (_, said) in files.items() for line in readers_of(name)]
    done = capped("-c", EACH, json.dumps([line for line, *_ in cases]), megabytes=400)
    assert done.stdout.split() == ["2"] * len(cases), done.stderr
    for (_, name, said), refusal in zip(cases, done.stderr.splitlines(), strict=True):
        assert name in refusal and said in refusal


def test_the_size_of_a_file_is_limited_to_the_byte(cli, shop, monkeypatch):
    Path("f.json").write_text('{"unknown": 1}')
    for line in readers_of("f.json"):
        for limit, is_past in (("14", False), ("13", True)):
            monkeypatch.setenv("AFFIDAVIT_MAX_IMPORT_BYTES", limit)
            printed = cli(*line)
            assert (printed.status, "AFFIDAVIT_MAX_IMPORT_BYTES" in printed.err) == (2, is_past)
    assert cli("observe", "f.json", "--json").json["code"] == "file.limit"


@pytest.mark.parametrize("name", fields_dict(af.Limits))
@pytest.mark.parametrize("text", ["1 GB", "0", "-5", "9" * 5000])
def test_a_bad_limit_is_refused_by_its_variable(cli, monkeypatch, name, text):
    monkeypatch.setenv(f"AFFIDAVIT_{name.upper()}", text)
    printed = cli("list")
    assert printed.status == 2 and f"AFFIDAVIT_{name.upper()}=" in printed.err


@pytest.mark.slow
def test_limits_reach_plans_runs_replays_and_observations(cli, shop, project, monkeypatch):
    monkeypatch.setenv("AFFIDAVIT_MAX_PLAN_STEPS", "")
    assert cli("run", shop).status == cli("export", "last", "--out", "p.zip").status == 0
    monkeypatch.setenv("AFFIDAVIT_MAX_PLAN_STEPS", "1")
    talk = saved(project, openai_refund("yes"))
    for line in (
        ["plan", shop],
        ["run", shop],
        ["fork", "last"],
        ["replay", "last"],
        ["replay", "p.zip"],
        ["observe", talk, "--flow", shop],
        ["stress", "--runs", "1"],
    ):
        printed = cli(*line, "--json")
        assert (printed.status, printed.json["code"]) == (2, "plan.limit"), line
