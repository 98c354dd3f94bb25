"""Files as editors and other systems save them, each in a folder with an awkward name."""

import json
import tomllib
import unicodedata
from pathlib import Path

import pytest

from tests.host.importers.samples import agent, asks, otlp, replies, tool

MODULE = """
from typing import Literal

import affidavit as af

@af.tool(effect="write")
async def régler(cents: int) -> str: ...

async def choose(día: int, size: Literal["peque\\u00f1o"]) -> str:
    return f"{día} {size}"

async def after(café: str = "taken for an input") -> str:
    return café

def vérifié(café: str):
    return True

def jamais(call, calls):
    return False

flow = af.Flow("shop")
flow.step(choose, id="café", tools=[régler])
flow.step(after, needs=["café"])
flow.guard(jamais, tools=[régler])
"""
MANIFEST = """
name = "shop"
policy = { required_checks = ["vérifié"] }
tools = [{ function = "le café.py:régler" }]
checks = [{ function = "le café.py:vérifié" }]

[[steps]]
id = "café"
function = "le café.py:choose"
tools = ["régler"]

[[steps]]
function = "le café.py:after"
"""
INPUTS = '"día" = 7\nsize = "pequeño"\n'
FOLDER = Path("My Files (été)")


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def on_windows(text):
    return "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n"


def as_json(toml):
    return json.dumps(tomllib.loads(toml), indent=2, ensure_ascii=False)


@pytest.fixture(params=[on_windows, decomposed])
def save(request):
    def save(name, text):
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / name).write_bytes(request.param(text).encode())
        return FOLDER / name

    return save


def test_flows_manifests_and_inputs_give_the_clean_result(cli, save):
    for flow, inputs in (
        (save("le café.py", MODULE), save("in puts.toml", INPUTS)),
        (save("a flow.toml", MANIFEST), save("in puts.json", as_json(INPUTS))),
        (save("a flow.json", as_json(MANIFEST)), FOLDER / "in puts.json"),
    ):
        run = cli("run", flow, "--inputs", inputs, "--json").json
        assert run["outputs"] == {"café": "7 pequeño", "after": "7 pequeño"}
    assert cli("replay", "last").status == 0


def test_a_manifest_finds_a_file_whose_name_was_decomposed(cli, save):
    save(decomposed("le café.py"), MODULE)
    assert cli("plan", save("flow.toml", MANIFEST)).status == 0


def test_a_policy_and_an_anchor_give_the_clean_result(cli, save):
    save("le café.py", MODULE)
    pairs = [f"--input={decomposed(pair)}" for pair in ("día=7", "size=pequeño")]
    assert cli("run", save("flow.toml", MANIFEST), *pairs).status == 0
    policy = 'required_checks = ["vérifié"]\n'
    for file in (save("p.toml", policy), save("p.json", as_json(policy)), FOLDER / "flow.toml"):
        assert cli("rejudge", "last", "--policy", file, "--json").json["status"] == "accepted"
    anchor = save("the anchor.txt", cli("audit", "--json").json["head"] + "\n")
    assert cli("audit", "--anchor", anchor, "--json").json["anchored"]


def test_a_guard_sees_its_tool_in_a_transcript_or_trace_however_it_is_spelled(cli, save):
    rules = save("le café.py", MODULE)
    talk = [asks(("c", "régler", '{"cents": 5}')), replies("c", "ok")]
    trace = otlp(agent(1, called="café"), tool(2, 1, called="régler"))
    lines = "".join(json.dumps(one, ensure_ascii=False) + "\n\n" for one in (talk, trace))
    runs = cli("observe", save("my work.jsonl", lines), "--flow", rules, "--json").json
    assert [run["status"] for run in runs] == ["rejected", "rejected"]
    assert not any("no such step" in warning for warning in runs[1]["warnings"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "it is empty"),
        ("coverage = 1\n[policy]\nquorum = 1", "'coverage' is beside the policy"),
        ('name = "shop"\nsteps = []', "'policy' is missing"),
    ],
)
def test_a_policy_file_that_would_judge_by_less_than_it_seems_to_is_refused(cli, text, said):
    Path("p.toml").write_text(text)
    printed = cli("rejudge", "last", "--policy", "p.toml")
    assert printed.status == 2 and f"p.toml: {said}" in printed.err


def test_an_archives_anchor_can_be_a_file_too(cli, shop):
    cli("run", shop)
    head = cli("archive", "--out", "the archive", "--json").json["head"]
    Path("anchor.txt").write_bytes(on_windows(head).encode())
    report = cli("audit", "--archive", "the archive", "--anchor", "anchor.txt", "--json").json
    assert (report["ok"], report["anchored"]) == (True, True)
