import json
import re
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
import trio

import affidavit as af
from affidavit.cli.main import invoke
from tests.host.importers.samples import openai_refund, saved
from tests.paths import ROOT

MANUAL = ROOT / "docs" / "guides" / "observing.md"


@pytest.fixture
def observe(capfd, store, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        with ExitStack() as streams:
            status = invoke(["observe", *map(str, arguments), "--store", str(store)], streams)
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def rules(tmp_path):
    """The observer flow that the manual shows."""
    source = re.search(r"```python\n(# rules\.py.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "rules.py").write_text(source)
    return tmp_path / "rules.py"


def recorded_calls(store):
    async def read():
        async with af.open_runtime(store) as runtime:
            traces = [await runtime.trace(run.id) for run in await runtime.runs()]
        return [call for trace in traces for step in trace.steps for call in step.calls]

    return trio.run(read)


@pytest.mark.parametrize(("name", "tokens"), [("tempo", 4777), ("jaeger", 3906)])
def test_a_real_trace_gives_its_counts_once(observe, store, public_data, name, tokens):
    file = public_data / "traces" / f"{name}.json"
    status, out, _ = observe(file, "--json")
    [run] = json.loads(out)
    assert (status, run["status"], run["spent"]["tokens"]) == (0, "non_certifiable", tokens)
    assert observe(file, "--json")[:2] == (0, out)
    assert [call.tool for call in recorded_calls(store)] == ["model", "helm_list_releases", "model"]


def test_the_yes_rule_flags_28_real_conversations(observe, store, public_data, rules):
    file = public_data / "airline" / "conversations.jsonl"
    status, out, _ = observe(file, "--flow", rules, "--json")
    statuses = [run["status"] for run in json.loads(out)]
    assert (status, Counter(statuses)) == (1, {"non_certifiable": 120, "rejected": 28})
    talks = [json.loads(line)["traj"] for line in file.read_text().split("\n") if line]
    assert [status == "rejected" for status in statuses] == list(map(lacks_a_yes, talks))
    tools = Counter(call.tool for call in recorded_calls(store))
    assert [tools.pop(turn) for turn in ("model", "customer", "system")] == [1889, 1123, 148]
    assert tools.total() == 914
    assert sum(count for name, count in tools.items() if changes_a_booking(name)) == 186


def changes_a_booking(tool):
    return tool.startswith(("book_reservation", "cancel_reservation", "update_reservation_"))


def lacks_a_yes(messages):
    agreed = False
    for message in messages:
        if message["role"] == "user":
            agreed = "yes" in re.findall(r"\w+", message["content"].lower())
        for call in message.get("tool_calls") or ():
            if changes_a_booking(call["function"]["name"]) and not agreed:
                return True
    return False


def test_a_rejection_is_shown_with_its_line_and_reason(observe, tmp_path, rules):
    talks = [openai_refund("Yes!"), openai_refund("no")]
    for talk in talks:
        talk[2]["tool_calls"][0]["function"]["name"] = "cancel_reservation"
    status, out, _ = observe(saved(tmp_path, *talks), "--flow", rules)
    assert status == 1
    assert re.search(r"rejected .*line 2\n  changes_follow_a_yes: cancel_reservation", out)
    assert "2 runs: 1 non_certifiable, 1 rejected." in out


def test_a_file_that_cannot_be_read_leaves_no_store(observe, store, tmp_path):
    for file, said in (
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Is a directory"),
        (saved(tmp_path, openai_refund("yes"), 5), "line 2"),
    ):
        status, _, err = observe(file)
        assert (status, said in err, af.store_exists(store)) == (2, True, False)


def test_a_rule_with_no_verdict_exits_3_unless_a_run_is_rejected(observe, tmp_path, rules):
    cut, refused = openai_refund("yes"), openai_refund("no")
    cut[2]["tool_calls"][0]["function"]["arguments"] = '{"cents": 90'
    refused[2]["tool_calls"][0]["function"]["name"] = "cancel_reservation"
    status, out, _ = observe(saved(tmp_path, openai_refund("yes"), cut), "--flow", rules)
    assert status == 3
    assert re.search(
        r"line 2\n  changes_follow_a_yes gave no verdict: The arguments of refund", out
    )
    assert "1 run got no verdict." in out
    assert observe(saved(tmp_path, cut, refused), "--flow", rules)[0] == 1
    assert observe(saved(tmp_path, cut))[0] == 0
