import json

import pytest

import affidavit as af
from tests.host.importers.samples import agent, chat, otlp, saved, span, tool


@pytest.fixture
def read(tmp_path):
    def read(*spans):
        [observation] = af.read_observations(saved(tmp_path, otlp(*spans)))
        return observation

    return read


def calls_of(observation):
    return [call for step in observation.steps for call in step.calls]


def tokens_of(observation):
    return [call.cost and call.cost.tokens for call in calls_of(observation)]


def has_gap(observation, words):
    return any(words in gap for gap in observation.gaps)


def test_an_agents_sum_is_not_added_to_its_model_calls(read):
    assert tokens_of(read(agent(1, None, (30, 3)), chat(2, 1, (10, 1)), chat(3, 1, (20, 2)))) == [
        11,
        22,
    ]


def test_a_parents_total_is_used_only_when_nothing_below_reports_usage(read):
    silent = read(agent(1, None, (30, 3)), chat(2, 1), chat(3, 1))
    assert tokens_of(silent) == [None, 33]
    assert has_gap(silent, "only a total")
    assert tokens_of(read(agent(1, None, (30, 3)), chat(2, 1, (10, 1)), chat(3, 1))) == [11, None]
    alone = read(agent(1, None, (30, 3)))
    assert tokens_of(alone) == [33]
    assert has_gap(alone, "no model span")


def test_nested_spans_of_one_model_call_count_once(read):
    older = {"gen_ai__usage__prompt_tokens": 10, "gen_ai__usage__completion_tokens": 1}
    spans = chat(1, None, (10, 1)), span(2, 1), chat(3, 2, (10, 1)), chat(4, 3, **older)
    assert tokens_of(read(*spans)) == [11]
    assert tokens_of(read(chat(1, None, (10, 1)), chat(2, 1))) == [11]


def test_a_model_call_inside_a_tool_is_another_call(read):
    found = read(chat(1, None, (10, 1)), tool(2, 1), chat(3, 2, (20, 2)))
    assert tokens_of(found) == [11, None, 22]


def test_a_tool_call_reported_by_client_and_server_counts_once_but_a_retry_counts(read):
    [call] = calls_of(read(tool(1, result=None), tool(2, 1, arguments=None)))
    assert (call.arguments, call.result) == ({"cents": 5}, "done")
    assert len(calls_of(read(tool(1), tool(2, 1), tool(3, 1)))) == 2
    assert len(calls_of(read(tool(1), tool(2, 1, arguments='{"cents": 6}')))) == 2


@pytest.mark.parametrize(
    "count", [{"intValue": "10"}, {"intValue": 10}, {"stringValue": "10"}, {"doubleValue": 10.0}]
)
def test_a_count_may_be_quoted_or_bare(read, count):
    assert tokens_of(read(chat(1, None, (count, 1)))) == [11]


@pytest.mark.parametrize("count", ["many", -4, "1,200", {"doubleValue": 1.5}, {"boolValue": True}])
def test_an_unreadable_count_is_reported_and_never_zero(read, count):
    found = read(chat(1, None, (count, 1)))
    assert tokens_of(found) == [None]
    assert has_gap(found, "unreadable: span 0000000000000001")


def test_an_orphan_is_counted_and_reported(read):
    found = read(agent(1), tool(2, 99))
    assert [call.tool for call in calls_of(found)] == ["refund"]
    assert has_gap(found, "parent is not in the file: span 0000000000000002")


def test_each_agent_is_a_step_with_its_own_errors(read):
    spans = agent(1, called="a/lead"), chat(2, 1), agent(3, 1, error="gave up")
    lead, helper = read(*spans, tool(4, 3, error="declined")).steps
    assert (lead.id, lead.error, helper.id, helper.error) == ("a_lead", None, "helper", "gave up")
    assert helper.calls[0].error == "declined"


def test_layout_order_and_repeats_of_spans_make_no_difference(read, tmp_path):
    spans = agent(1), chat(2, 1, (10, 1)), tool(3, 1)
    expected = [read(*spans)]
    old = {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}
    for documents in ([old], [{"trace": otlp(*spans)}], map(otlp, (*spans[::-1], spans[1]))):
        assert af.read_observations(saved(tmp_path, *documents)) == expected


def test_each_trace_of_a_file_is_one_observation(tmp_path):
    file = saved(tmp_path, otlp(chat(1), chat(1, trace="cd" * 16)), otlp(tool(2, 1)))
    assert [len(calls_of(found)) for found in af.read_observations(file)] == [2, 1]


def test_jaeger_gives_parents_times_and_errors(tmp_path):
    def jaeger(name, references, **tags):
        tags = [{"key": key.replace("__", "."), "value": value} for key, value in tags.items()]
        fixed = {"traceID": "a1", "startTime": 10**15, "duration": 250_000}
        return {**fixed, "spanID": name, "references": references, "tags": tags}

    parent = jaeger("b1", None, gen_ai__operation__name="invoke_agent", gen_ai__agent__name="x")
    under = [{"refType": "CHILD_OF", "spanID": "B1"}]
    child = jaeger("b2", under, gen_ai__tool__name="pay", error=True, error__type="Timeout")
    [found] = af.read_observations(saved(tmp_path, {"data": [{"spans": [child, parent]}]}))
    [call] = found.steps[0].calls
    assert (found.steps[0].id, call.tool, call.error) == ("x", "pay", "Timeout")
    assert (call.ended_at - call.started_at).total_seconds() == 0.25


def test_messages_spread_over_attributes_are_joined_in_order(read):
    prompt = {f"gen_ai__prompt__{n}__content": str(n) for n in range(12)}
    [call] = calls_of(read(chat(1, gen_ai__output__messages=json.dumps([{"a": 1}]), **prompt)))
    assert call.arguments["messages"] == [{"content": str(n)} for n in range(12)]
    assert call.result["messages"] == [{"a": 1}]


def test_a_very_deep_trace_is_read(read):
    assert tokens_of(read(*(chat(n + 1, n, (1, 1)) for n in range(3000)))) == [2]


def test_spans_that_contradict_each_other_are_refused(read):
    with pytest.raises(af.Refusal, match="go in a circle"):
        read(chat(1, 2), chat(2, 1))
    with pytest.raises(af.Refusal, match="Two different spans"):
        read(chat(1), tool(1))


def test_an_agents_name_loses_what_cannot_be_printed(read):
    assert read(agent(1, called="Lead writer\n"), chat(2, 1)).steps[0].id == "Lead writer"


def test_calls_whose_order_is_unknown_are_unread(read):
    untimed = {**tool(2), "startTimeUnixNano": "01/03/2025"}
    assert "order is unknown: span 0000000000000002" in read(chat(1), untimed).unread[0]
    assert read(untimed).unread == ()
