import json
import re
from datetime import UTC, datetime

import pytest

import affidavit as af
from tests.host.importers.exports import (
    ARGUMENTS,
    REFUND,
    calls_of,
    langfuse_download,
    langfuse_rows,
    outline,
    read_one,
)
from tests.host.importers.samples import otlp, saved, span


def in_blob_storage(row):
    row = {re.sub("[A-Z]", lambda m: "_" + m[0].lower(), k): v or "" for k, v in row.items()}
    row["provided_model_name"] = row.pop("model")
    row |= {k: row[k].replace("T", " ").replace("Z", "000") for k in ("start_time", "end_time")}
    return row | {key: json.dumps(row[key]) for key in ("input", "output")}


LAYOUTS = {
    "download": lambda rows: [langfuse_download(rows)],
    "a trace from the API": lambda rows: [
        {**langfuse_download(rows)["trace"], "observations": rows}
    ],
    "pages of the API": lambda rows: [{"data": rows[2:], "meta": {}}, {"data": rows[:2]}],
    "batch export as JSON": lambda rows: [rows[::-1]],
    "batch export as JSON Lines": lambda rows: rows,
    "blob storage": lambda rows: map(in_blob_storage, rows),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_export_gives_the_same_calls(tmp_path, layout):
    found = read_one(tmp_path, *LAYOUTS[layout](langfuse_rows()))
    assert (outline(found), found.gaps, found.unread) == (REFUND, (), ())
    [step] = found.steps
    assert (step.id, step.output, found.inputs["trace_id"]) == ("support", "Refunded.", "t1")
    assert step.calls[0].started_at == datetime(2025, 3, 1, 10, 0, 2, tzinfo=UTC)
    assert step.calls[0].arguments == {"model": "small", "messages": langfuse_rows()[1]["input"]}


def test_the_sdks_own_spans_are_read_too(tmp_path):
    def sent(number, row):
        fields = {key: json.dumps(row[key]) for key in ("input", "output")}
        fields |= {"type": row["type"].lower(), "usage_details": json.dumps(row["usageDetails"])}
        attributes = {f"langfuse.observation.{key}": value for key, value in fields.items()}
        return span(number, int(number > 1), name=row["name"], **attributes)

    found = read_one(tmp_path, otlp(*(sent(*pair) for pair in enumerate(langfuse_rows(), 1))))
    assert (outline(found), found.unread) == (REFUND, ())


def test_a_plain_span_is_a_tool_call_only_with_the_name_and_arguments_asked_for(tmp_path):
    rows = langfuse_rows()
    rows[2] |= {"type": "SPAN", "input": str(ARGUMENTS)}
    found = read_one(tmp_path, rows)
    assert (outline(found), found.unread) == (REFUND, ())
    rows[2]["input"] = {"state": "paying"}
    found = read_one(tmp_path, rows)
    assert outline(found) == [REFUND[0], REFUND[2]]
    assert "no span reports the call: span o2" in found.unread[0]


@pytest.mark.parametrize("flat", [False, True])
def test_the_attributes_that_a_span_came_with_name_its_tool(tmp_path, flat):
    sent = {"gen_ai.tool.name": "refund", "gcp.vertex.agent.tool_call_args": json.dumps(ARGUMENTS)}
    metadata = {f"attributes.{k}": v for k, v in sent.items()} if flat else {"attributes": sent}
    rows = langfuse_rows()
    rows[2] |= {"type": "SPAN", "name": "running a tool", "input": {}, "metadata": metadata}
    assert outline(read_one(tmp_path, rows)) == REFUND


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"usageDetails": {"input": 4, "input_cached_tokens": 6, "output": 5}}, 15),
        ({"usage": {"total": 15, "unit": "TOKENS"}}, 15),
        ({"usage": {"total": 15, "unit": "CHARACTERS"}, "totalTokens": 15}, None),
        ({"totalUsage": 0}, None),
    ],
)
def test_only_tokens_are_counted_and_zero_is_unknown(tmp_path, usage, tokens):
    rows = langfuse_rows()
    rows[1] |= {"usageDetails": {}, **usage}
    assert outline(read_one(tmp_path, rows))[0] == ("model", tokens)


def test_the_level_error_is_a_failure(tmp_path):
    rows = langfuse_rows()
    rows[2] |= {"level": "ERROR", "statusMessage": "declined"}
    assert calls_of(read_one(tmp_path, rows))[1].error == "declined"


def test_a_traces_own_output_is_the_steps_however_often_it_is_quoted(tmp_path):
    download = langfuse_download([{**r, "parentObservationId": None} for r in langfuse_rows()[1:]])
    download["trace"]["output"] = json.dumps(json.dumps({"done": True}))
    assert read_one(tmp_path, download).steps[0].output == {"done": True}


@pytest.mark.parametrize(
    ("kept", "said"),
    [((0,), "Spans below a span were left out"), ((1, 2, 3), "parent was left out")],
)
def test_part_of_a_trace_is_unread(tmp_path, kept, said):
    assert said in read_one(tmp_path, [langfuse_rows()[n] for n in kept]).unread[0]


def test_a_parent_outside_langfuse_hides_nothing(tmp_path):
    rows = langfuse_rows()
    rows[0]["parentObservationId"] = "elsewhere"
    assert read_one(tmp_path, langfuse_download(rows)).unread == ()
    rows[0]["isRootObservation"] = True
    assert read_one(tmp_path, rows).unread == ()


def test_an_export_without_outputs_still_tells_that_tools_were_asked_for(tmp_path):
    root, asks = langfuse_rows()[:2]
    asks |= {"output": None, "toolCallNames": ["refund"]}
    assert "no span reports the call" in read_one(tmp_path, root, asks).unread[0]


def test_traces_without_their_observations_are_refused(tmp_path):
    trace = langfuse_download([])["trace"]
    listed = {"data": [{**trace, "observations": ["o1"]}]}
    for document in (listed, {**trace, "bookmarked": False}, langfuse_download([])):
        with pytest.raises(af.Refusal, match=r"line 1: .*without its observations"):
            af.read_observations(saved(tmp_path, document))
