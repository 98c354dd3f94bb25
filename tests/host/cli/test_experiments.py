"""`affidavit experiment`."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.processes import python
from tests.waiting import eventually

DESK = """
import time
from pathlib import Path

def note(file, text):
    with Path(file).open("a") as lines:
        lines.write(f"{text}\\n")

@af.tool(effect="model", reserve=af.Cost(usd="0.01", tokens=10))
def ask(prompt: str, cents: int) -> int:
    note("asked.txt", prompt)
    while cents == 5 and Path("hold").exists():
        time.sleep(0.01)
    return min(cents, 50) if "cap" in prompt else cents

@af.tool(effect="write")
def pay(cents: int, memo: str) -> str:
    note("sent.txt", cents)
    return "paid"

flow = af.Flow("desk")

@flow.step(tools=[ask, pay])
def payment(cents: int) -> str:
    import prompts
    return pay(ask(prompts.PROMPT, cents), prompts.MEMO)
"""


def prompt(text, memo="thanks"):
    Path("prompts.py").write_text(f"PROMPT, MEMO = {text!r}, {memo!r}")


def asked():
    return Path("asked.txt").read_text().splitlines()[3:]


@pytest.fixture
def experiment(cli, write_flow, sent):
    """Three runs have been made, and `old/` has their code."""
    write_flow(DESK)
    prompt("old")
    Path("old").mkdir()
    for file in ("flow.py", "prompts.py"):
        shutil.copy(file, "old")
    for cents in (5, 6, 70):
        size = f"size={'large' if cents > 50 else 'small'}"
        cli("run", "flow.py", "--run-id", f"r{cents}", "--input", f"cents={cents}", "--label", size)
    yield lambda *options: cli("experiment", "flow.py", *options)
    assert sent() == ["5", "6", "70"]


def test_a_changed_write_exits_1_and_is_in_each_kind_of_report(cli, experiment):
    prompt("cap it")
    printed = experiment("--usd", "1", "--junit", "out/e.xml", "--html", "out/e.html")
    assert printed.status == 1 and "[3/3]  1 changed, 2 same" in printed.err
    assert "$.cents  70 → 50" in printed.out
    assert "$.cents" in Path("out/e.html").read_text()
    assert ElementTree.parse("out/e.xml").find(".//testcase[failure]").get("name") == "r70"
    assert "experiment" in cli(*printed.command("show")).out

    paid_for, given = asked(), re.search(r"--id (\w+)", printed.err)[1]
    again = experiment("--usd", "1", "--id", given)
    assert again.status == 2 and "has finished" in again.err
    report = cli("show", given, "--json", "--html", "again.html").json
    assert (report["id"], report["spent"]["usd"], asked()) == (given, "0.05", paid_for)
    assert Path("again.html").read_text() == Path("out/e.html").read_text()
    assert report["runs"][0]["changes"][0]["now"] == {"cents": 50, "memo": "thanks"}


def test_the_baseline_in_another_checkout_runs_its_own_prompt(experiment):
    prompt("cap it")
    report = experiment("--usd", "1", "--baseline", "old/flow.py", "--samples", "2", "--json").json
    assert (report["counts"]["changed"], report["baseline_rates"]["differing"]) == (1, 0)
    assert sorted(asked()) == ["cap it"] * 4 + ["old"] * 2


def test_options_choose_the_runs_and_what_may_differ(experiment):
    assert "3 of 3 runs tested nothing new" in experiment("--calls", "9").out
    prompt("cap it", memo="thank you")
    small = "--tokens", "999", "--label", "size=small", "--since", "1h", "--status", "accepted"
    assert "2 runs: 2 changed" in experiment(*small).out
    printed = experiment(*small, "--may-differ", "tool:pay.arguments.memo", "--limit", "1")
    assert printed.status == 0 and "1 run: 1 same" in printed.out
    printed = experiment("--usd", "1", "--name", "absent")
    assert printed.status == 3 and "nothing was tried" in printed.out


def test_a_budget_that_runs_out_exits_3_and_says_how_to_go_on(experiment):
    prompt("reworded")
    printed = experiment("--usd", "0.02", "--id", "e1", "--jobs", "1")
    assert printed.status == 3 and "--id e1 and a higher total" in printed.err
    assert "samples are kept" not in printed.err
    printed = experiment("--usd", "0.02", "--id", "e1", "--tolerate", "0.4")
    assert printed.status == 0 and "samples are kept" in printed.err
    assert (experiment("--usd", "0.03", "--id", "e1").status, len(asked())) == (0, 3)


@pytest.mark.slow
def test_after_ctrl_c_it_goes_on_without_paying_again(experiment):
    prompt("reworded")
    Path("hold").touch()
    command = "-m", "affidavit", "experiment", "flow.py", "--usd", "1", "--jobs", "1"
    with python(*command, stderr=subprocess.PIPE) as process:
        eventually(lambda: len(asked()) == 3)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 4
    Path("hold").unlink()
    given = re.search(r"without paying again.* --id (\w+)", said)[1]
    assert experiment("--usd", "1", "--id", given).status == 0
    assert len(asked()) == 4  # Only the call that was cut is made again.


def test_observed_runs_take_their_inputs_from_a_function(cli, experiment):
    call = {"name": "pay", "arguments": '{"cents": 80, "memo": "thanks"}'}
    messages = [
        {"role": "user", "content": "80"},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "paid"},
    ]
    Path("chat.json").write_text(json.dumps({"messages": messages}))
    cli("observe", "chat.json", "--flow", "flow.py", "--label", "from=file")
    Path("history.py").write_text(
        "def inputs(trace):\n"
        "    [paid] = [call for call in trace.steps[0].calls if call.tool == 'pay']\n"
        "    return {'cents': paid.arguments['cents']}\n"
        "def broken(trace): return trace.calls\n"
        "async def empty(trace): ..."
    )
    prompt("cap it")
    printed = experiment("--usd", "1", "--label", "from=file", "--inputs", "history.py:inputs")
    assert printed.status == 1 and "$.cents  80 → 50" in printed.out
    for function, named in [("broken", "history.py:4"), ("empty", "NoneType")]:
        options = "--label", "from=file", "--inputs", f"history.py:{function}"
        printed = experiment("--usd", "1", *options)
        assert printed.status == 3 and named in printed.out


def test_misuse_is_refused_before_any_money_is_spent(experiment):
    assert "--usd 5" in experiment().err
    source = Path("flow.py").read_text()
    for options, named in [
        (["--html", "flow.py"], ".html"),
        (["--junit", "flow.py/e.xml"], "--junit"),
        (["--html", "e", "--junit", "./e"], "same file"),
        (["--usd", "five"], "five"),
        (["--tolerate", "5"], "--tolerate"),
        (["--tolerate", "nan"], "--tolerate"),
        (["--fresh", "pay"], "write"),
        (["--may-differ", "tool:pya.arguments.memo"], "pay"),
        (["--baseline", "old/flwo.py"], "flow.py"),
        (["--baseline", ""], "doesn't name a flow"),
        (["--inputs", "inputs.json"], "FILE.py:FUNCTION"),
        (["--inputs", "flow.py:nte"], "'note'"),
        (["--id", ""], "''"),
        (["--store", "absent"], "absent"),
    ]:
        printed = experiment("--usd", "1", *options)
        assert printed.status == 2 and named in printed.err, options
    assert (asked(), Path("flow.py").read_text()) == ([], source)
