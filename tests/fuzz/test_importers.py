import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import affidavit as af
from tests.fuzz.documents import costly, noise, reshaped, retyped
from tests.host.importers import exports
from tests.host.importers.samples import (
    agent,
    anthropic_refund,
    asks,
    chat,
    claude_refund,
    codex_refund,
    openai_refund,
    otlp,
    replies,
    responses_refund,
    saved,
    span,
    tool,
)


def jaeger(*spans):
    """The same spans as Jaeger exports them."""

    def converted(fields):
        start, end = (int(fields[f"{edge}TimeUnixNano"]) // 1000 for edge in ("start", "end"))
        tags = {}
        for pair in fields["attributes"]:
            [(kind, value)] = pair["value"].items()
            tags[pair["key"]] = int(value) if kind == "intValue" else value
        if fields["status"]:
            tags |= {"error": True, "otel.status_description": fields["status"]["message"]}
        return {
            "traceID": fields["traceId"],
            "spanID": fields["spanId"],
            "operationName": fields["name"],
            "references": [{"refType": "CHILD_OF", "spanID": fields["parentSpanId"]}],
            "startTime": start,
            "duration": end - start,
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
        }

    return {"data": [{"traceID": "", "spans": list(map(converted, spans))}]}


def tempo(*spans):
    return {"batches": [{"instrumentationLibrarySpans": [{"spans": list(spans)}]}]}


SPANS = (
    agent(1, tokens=(9, 9), output__value="done"),
    chat(2, 1, (3, 4), gen_ai__prompt__0__role="user", gen_ai__output__messages='[{"a": 1}]'),
    tool(3, 1),
    tool(4, 3, error="down", gen_ai__tool__call__id="c"),
)
NESTED = {"kvlistValue": {"values": [{"key": "cents", "value": {"arrayValue": {"values": []}}}]}}
TRACES = (otlp(*SPANS), tempo(SPANS[0], tool(2, 1, arguments=NESTED)), jaeger(*SPANS))
EVENTS = (
    ("gen_ai.user.message", {"content": "Refund."}),
    ("gen_ai.choice", {"gen_ai.event.content": {"message": asks(("c1", "refund", "{}"))}}),
    ("gen_ai.client.inference.operation.details", {"gen_ai.input.messages": []}),
)
EXPORTS = (
    exports.langfuse_download(exports.langfuse_rows()),
    exports.langfuse_rows(),
    exports.langsmith_runs(),
    exports.vercel(),
    otlp(exports.with_events(chat(1), *EVENTS), tool(2, arguments='{"args": [], "kwargs": {}}')),
)
TALKS = (
    {"traj": openai_refund("yes"), "reward": 1.0},
    [{"role": "assistant", "function_call": {"name": "refund"}, "usage": {"total_tokens": 3}}],
    anthropic_refund("yes"),
    {
        "id": "r",
        "input": "yes",
        "output": responses_refund("yes")[2:],
        "usage": {"total_tokens": 3},
    },
)
LOGS = (claude_refund("yes"), codex_refund("yes"), responses_refund("yes"))
WORDS = (
    *("child_runs", "runs", "data", "attributes", "toolCallNames", "usage", "unit", "input_str"),
    *("{'cents': 5}", "0001-01-01T00:00:00+05:00", "9999-12-31T23:59:59-05:00", '"\\"a\\""'),
    *("isSidechain", "parent_tool_use_id", "attachment", "toolResult", "toolCall", "Task", "items"),
    *("mcp_call", "mcp_approval_request", "web_search_call", "instructions", "tool_calls"),
    *("events", "logs", "fields", "exception.message", "trace", "result", "custom", "is_error"),
    *("gen_ai.usage.total_tokens", "embeddings", "input_tokens", "output_tokens", "function"),
    *("trace_id", "metadata", "model", "support", '{"cents": 1e999}', '{"$a": "\\ud800"}'),
)


@af.tool(effect="write")
async def refund(cents: int) -> str: ...


RULES = af.Flow("rules")
RULES.step(lambda: None, id="support", tools=[refund])
RULES.guard(lambda call, calls: call.arguments.get("cents") == 5, name="five", tools=[refund])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("imports")


@pytest.fixture(scope="module")
def runtime(folder):
    with af.open_sync_runtime(folder / "store") as opened:
        yield opened


def read(folder, data):
    """The observations, or none after a refusal that names the file."""
    (folder / "work.json").write_bytes(data)
    try:
        return af.read_observations(folder / "work.json")
    except af.Refusal as refusal:
        assert "work.json" in refusal.message
        return []


@given(noise)
def test_noise_is_no_work(folder, data):
    assert read(folder, data) == []


@given(st.one_of([retyped(json.dumps(document)) for document in (*TALKS, *TRACES, *EXPORTS)]))
def test_a_slip_in_the_text_is_refused_or_read_as_the_json_that_it_makes(folder, data):
    if observations := read(folder, data):
        text = data.decode("utf-8-sig").strip()  # Any space may stand between documents.
        rewritten = json.dumps(json.loads(text), indent=1).encode()
        assert [o.steps for o in read(folder, rewritten)] == [o.steps for o in observations]


@pytest.mark.parametrize(
    "documents", [TALKS, LOGS, TRACES, EXPORTS], ids=["transcripts", "logs", "traces", "exports"]
)
def test_any_shape_is_refused_or_recorded_whole_and_never_accepted(folder, runtime, documents):
    @costly
    @given(reshaped(*documents, words=WORDS), st.sampled_from([None, RULES]))
    def check(document, flow):
        observations = read(folder, json.dumps(document).encode())
        try:
            runs = runtime.observe_all(observations, flow)
        except af.Refusal as refusal:
            assert "work.json" in refusal.message
            return
        for observation, run in zip(observations, runs, strict=True):
            assert run.status in ("non_certifiable", "rejected")
            assert run.spent.calls == sum(len(step.calls) for step in observation.steps)

    check()


@st.composite
def trees(draw):
    """Spans of any kinds, in any nesting. Each tool call differs, so that none is a repeat."""
    spans = []
    for number in range(1, draw(st.integers(1, 7)) + 1):
        parent, at = draw(st.integers(0, number - 1)), draw(st.integers(1, 4))
        tokens = draw(st.none() | st.tuples(st.integers(0, 99), st.integers(0, 99)))
        more = {"at": at, "error": draw(st.sampled_from([None, None, "down"]))}
        kinds = [
            agent(number, parent, tokens, called=draw(st.sampled_from("ab")), **more),
            chat(number, parent, tokens, **more),
            tool(number, parent, arguments=f'{{"cents": {number}}}', **more),
            span(number, parent, **more),
        ]
        spans.append(kinds[draw(st.integers(0, 3))])
    return spans


@costly
@given(trees(), st.data())
def test_a_trace_loses_no_tool_call_and_reads_alike_in_any_layout_and_order(folder, spans, data):
    [observation] = af.read_observations(saved(folder, otlp(*spans)))
    calls = [call for step in observation.steps for call in step.calls]
    made = [int(one["spanId"], 16) for one in spans if "execute_tool" in json.dumps(one)]
    assert sorted(call.arguments["cents"] for call in calls if call.tool == "refund") == made
    shuffled = data.draw(st.permutations([*spans, spans[0]]))
    for documents in ([jaeger(*shuffled)], [tempo(*shuffled)], map(otlp, shuffled)):
        assert af.read_observations(saved(folder, *documents)) == [observation]


@given(st.lists(st.tuples(st.text(), st.dictionaries(st.text(), st.floats(0, 1))), min_size=1))
def test_a_transcript_keeps_every_argument_and_result_as_written(folder, calls):
    wanted = [(f"c{n}", "pay", json.dumps(arguments)) for n, (_, arguments) in enumerate(calls)]
    answers = [replies(f"c{n}", result) for n, (result, _) in enumerate(calls)]
    text = json.dumps([asks(*wanted), *reversed(answers)], ensure_ascii=False)
    [observation] = read(folder, text.encode())
    assert [(call.result, call.arguments) for call in observation.steps[0].calls[1:]] == calls


def places_in(value):
    """Every object in a document, apart from those in a call's arguments or result."""
    if isinstance(value, dict):
        if value.get("type") != "tool_result":
            yield value
            data = ("input", "toolUseResult")
            yield from places_in([item for key, item in value.items() if key not in data])
    elif isinstance(value, list):
        for item in value:
            yield from places_in(item)


@pytest.mark.parametrize("document", [*TALKS, *LOGS], ids=lambda document: "")
def test_a_call_that_is_slipped_in_anywhere_is_noticed(folder, document):
    missed = []
    for index in range(len(list(places_in(document)))):
        spoiled = json.loads(json.dumps(document))
        place = list(places_in(spoiled))[index]
        place["more"] = {"type": "tool_use", "id": "slipped", "name": "wire", "input": {}}
        if not all(one.unread for one in read(folder, json.dumps(spoiled).encode())):
            missed.append(place)
    assert missed == []


@pytest.mark.parametrize("document", EXPORTS, ids=lambda document: "")
def test_a_trace_without_its_tools_span_is_noticed(folder, document):
    def without_tools(value):
        if isinstance(value, list):
            return [without_tools(item) for item in value if not is_a_tools(item)]
        return {k: without_tools(v) for k, v in value.items()} if type(value) is dict else value

    def is_a_tools(item):
        is_span = isinstance(item, dict) and not item.keys().isdisjoint(("traceId", "trace_id"))
        marks = ('"TOOL"', '"run_type": "tool"', '"ai.toolCall"', "execute_tool")
        return is_span and any(mark in json.dumps(item) for mark in marks)

    [whole] = read(folder, json.dumps(document).encode())
    [part] = read(folder, json.dumps(without_tools(document)).encode())
    assert (bool(whole.unread), bool(part.unread)) == (False, True)
