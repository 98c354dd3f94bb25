import json
from datetime import UTC, datetime

import pytest

import affidavit as af
from tests.host.importers.exports import (
    ARGUMENTS,
    ASKED,
    PAID,
    REFUND,
    calls_of,
    langsmith_runs,
    outline,
    read_one,
)
from tests.host.importers.samples import saved


def from_the_command(run):
    kept = ("trace_id", "parent_run_id", "run_type", "name", "inputs", "outputs", "error")
    return {
        **{key: run[key] for key in kept},
        **{key: run[key] + "123Z" for key in ("start_time", "end_time")},
        "run_id": run["id"],
        "custom_metadata": run["extra"]["metadata"],
        "token_usage": {"total_tokens": run["total_tokens"]} if run["total_tokens"] else None,
    }


def nested(runs):
    links = ("trace_id", "parent_run_id")
    root, *rest = ({k: v for k, v in run.items() if k not in links} for run in runs)
    return {**root, "child_runs": rest}


LAYOUTS = {
    "a run a line": lambda runs: runs[::-1],
    "a list": lambda runs: [runs],
    "the API's answer": lambda runs: [{"runs": runs, "cursors": {"next": None}}],
    "nested": lambda runs: [nested(runs)],
    "nested and flat": lambda runs: [{**runs[0], "child_runs": runs[1:]}, *runs[1:]],
    "the command's": lambda runs: map(from_the_command, runs),
    "a table's": lambda runs: [[{**run, "inputs": json.dumps(run["inputs"])} for run in runs]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_export_gives_the_same_calls(tmp_path, layout):
    found = read_one(tmp_path, *LAYOUTS[layout](langsmith_runs()))
    assert (outline(found), found.gaps, found.unread) == (REFUND, (), ())
    [step] = found.steps
    assert (step.output, found.inputs["trace_id"]) == ("Refunded.", "r1")
    assert step.calls[0].started_at == datetime(2025, 3, 1, 10, 0, 2, tzinfo=UTC)
    assert step.calls[0].arguments["model"] == "small"


def test_serialised_messages_become_plain_ones(tmp_path):
    first, _, last = calls_of(read_one(tmp_path, langsmith_runs()))
    assert first.result["messages"][0]["tool_calls"] == [ASKED]
    assert [m["role"] for m in last.arguments["messages"]] == ["user", "assistant", "tool"]
    assert last.result["messages"] == [{"role": "assistant", "content": "Refunded."}]


@pytest.mark.parametrize("text", [str(ARGUMENTS), json.dumps(ARGUMENTS)])
def test_arguments_that_were_kept_as_text_are_read(tmp_path, text):
    runs = langsmith_runs()
    runs[2]["inputs"] = {"input": text}
    assert outline(read_one(tmp_path, runs)) == REFUND


def test_hidden_inputs_are_unknown_and_not_empty(tmp_path):
    runs = [{**run, "inputs": {}, "outputs": {}} for run in langsmith_runs()]
    assert outline(read_one(tmp_path, runs))[1] == ("refund", None, af.NOT_REPORTED)


@pytest.mark.parametrize(
    "failure",
    [
        {"error": "declined"},
        {"outputs": {"output": {**PAID, "status": "error", "content": "declined"}}},
    ],
)
def test_a_tools_failure_is_read_whether_raised_or_returned(tmp_path, failure):
    runs = langsmith_runs()
    runs[2] |= failure
    assert calls_of(read_one(tmp_path, runs))[1].error == "declined"


def test_tokens_are_found_in_a_run_that_no_server_has_counted(tmp_path):
    runs = [{**run, "total_tokens": None} for run in langsmith_runs()]
    runs[1]["outputs"]["llm_output"] = {"token_usage": {"total_tokens": 15}}
    assert outline(read_one(tmp_path, runs))[::2] == [("model", 15), ("model", None)]


def test_part_of_a_trace_is_unread(tmp_path):
    root, *rest = langsmith_runs()
    assert "below a span were left out" in read_one(tmp_path, root).unread[0]
    assert "parent was left out" in read_one(tmp_path, rest).unread[0]
    root["child_run_ids"] = ["r2", "r3", "r4", "r5"]
    assert "below a span were left out" in read_one(tmp_path, root, *rest).unread[0]


def test_a_fault_in_a_nested_run_is_refused_with_its_place(tmp_path):
    run = nested(langsmith_runs())
    del run["child_runs"][1]["id"]
    with pytest.raises(af.Refusal, match=r"line 1: child_runs\[1\]: The span has no 'id'"):
        af.read_observations(saved(tmp_path, run))
