import json

import pytest

import affidavit as af
from tests.host.importers.exports import ARGUMENTS, ASKED, PAID, outline, read_one, serialised
from tests.host.importers.samples import asks, chat, otlp, saved, tool

KNOWN = [
    {"args": [], "kwargs": ARGUMENTS},
    {"args": [], "sanitize_inputs_outputs": True, "kwargs": ARGUMENTS},
    {"kwargs": ARGUMENTS},
    {"input_str": "", "tags": [], "inputs": ARGUMENTS, "kwargs": {"tool_call_id": "c1"}},
    {"input_str": str(ARGUMENTS), "inputs": None, "kwargs": {}},
    {"method": "tools/call", "params": {"name": "refund", "arguments": ARGUMENTS}},
    {"tool_name": "refund", "arguments": ARGUMENTS},
    ASKED,
]
UNNAMED = [
    {"args": ["7", 90_000], "kwargs": {}},
    {"args": ["7"], "kwargs": {"cents": 90_000}},
    {"args": [], "kwargs": {"order": "7"}, "cents": 90_000},
    {"args": ["7", 90_000]},
    {"input_str": "{'order': Order(7)}", "inputs": None, "kwargs": {}},
    {"input_str": "{'cents': {1: 2}}", "inputs": None, "kwargs": {}},
    {"context": {}, "tool_input": ARGUMENTS},
]


@pytest.fixture
def arguments(tmp_path):
    def arguments(given, asked=None):
        spans = [tool(2, arguments=json.dumps(given))]
        if asked is not None:
            answer = json.dumps([asks(("c1", "refund", json.dumps(asked)))])
            spans.append(chat(1, gen_ai__output__messages=answer))
        return outline(read_one(tmp_path, otlp(*spans)))[-1][1]

    return arguments


@pytest.mark.parametrize("asked", [None, ARGUMENTS])
def test_known_wrappers_come_off_and_arguments_without_names_are_unknown(arguments, asked):
    assert [arguments(given, asked) for given in KNOWN] == [ARGUMENTS] * len(KNOWN)
    assert [arguments(given, asked) for given in UNNAMED] == [None] * len(UNNAMED)


@pytest.mark.parametrize("given", [*KNOWN[:3], {"input": ARGUMENTS}, {"args": ["-l"]}])
def test_a_parameter_that_is_named_like_a_wrapper_is_kept_if_the_model_gave_it(arguments, given):
    assert arguments(given, given) == given


def test_the_models_request_shows_up_an_unknown_wrapper(arguments):
    assert arguments({"input": ARGUMENTS}) is None
    assert arguments({"payload": ARGUMENTS}, ARGUMENTS) == ARGUMENTS
    assert arguments({"payload": ARGUMENTS, "retries": 0}, ARGUMENTS) is None
    assert arguments({}, ARGUMENTS) is None


def test_a_result_loses_langchains_wrappers(tmp_path):
    result = json.dumps({"output": serialised("ToolMessage", **PAID), "kwargs": {}})
    assert outline(read_one(tmp_path, otlp(tool(1, result=result))))[0][2] == "paid"


def test_no_wrapper_gets_a_large_refund_past_a_rule(tmp_path, store):
    flow = af.Flow("rules")
    flow.step(lambda: None, id="agent")

    @flow.check
    def small(agent: af.Calls) -> bool:
        return all(call.arguments.get("cents", 0) <= 20_000 for call in agent)

    shapes = (KNOWN[0], KNOWN[3], UNNAMED[0], {"args": [], "kwargs": {"cents": 5}})
    spans = (tool(1, arguments=json.dumps(s), trace=f"{n:032x}") for n, s in enumerate(shapes, 1))
    with af.open_sync_runtime(store) as runtime:
        runs = runtime.observe_file(saved(tmp_path, otlp(*spans)), flow)
    assert [(run.status == "rejected", run.failure is None) for run in runs] == [
        (True, False),
        (True, False),
        (False, False),
        (False, True),
    ]
