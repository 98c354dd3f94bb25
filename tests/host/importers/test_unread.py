import json

import pytest

import affidavit as af
from affidavit.importers.unread import holds_call
from tests.host.importers.samples import asks, openai_refund, replies, saved

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "tool_calls": {"a": 1}}}
CALL = {"type": "tool_use", "name": "refund", "input": {}}


@af.tool(effect="read")
async def second_opinion() -> bool:
    return True


@af.tool(effect="write")
async def refund(cents: int) -> str: ...


@af.tool(effect="write")
async def send() -> str: ...


def is_small(call):
    return call.arguments.get("cents", 0) <= 200


def rules():
    flow = af.Flow("rules")

    @flow.step(tools=[refund, send])
    async def agent() -> str: ...

    @flow.check
    def all_small(agent: af.Calls) -> bool:
        return all(map(is_small, agent))

    @flow.check(tools=[second_opinion])
    async def judged(agent: af.Calls) -> bool:
        return await second_opinion()

    @flow.check
    def polite(agent: str) -> bool:
        return True

    flow.guard(lambda call, calls: call.arguments["cents"] <= 200, name="pay", tools=["refund"])
    flow.guard(lambda call, calls: True, name="mail", tools=["send"])
    return flow


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with af.open_sync_runtime(tmp_path_factory.mktemp("unread") / "store") as opened:
        yield opened


def work(*calls, **more):
    made = [af.ObservedCall(tool, arguments, result="ok") for tool, arguments in calls]
    return af.Observation([af.ObservedStep("agent", made, output="Done.")], **more)


def undecided(run):
    return {finding.rule for finding in run.findings if finding.result == "error"}


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (work(("refund", {"cents": 5}), ("send", {})), set()),
        (work(("send", {}), ("refund", None)), {"all_small", "judged", "pay"}),
        (work(("refund", None), ("send", {})), {"all_small", "judged", "pay", "mail"}),
        (work(("refund", {"cents": 5}), ("search", None)), {"all_small", "judged"}),
        (work(unread=["Entry 4 was cut."]), {"all_small", "judged", "pay", "mail"}),
    ],
)
def test_only_the_rules_that_an_unread_call_concerns_lose_their_verdict(
    runtime, observation, expected
):
    run = runtime.observe(observation, rules())
    assert (run.status, undecided(run)) == ("non_certifiable", expected)
    assert (run.failure and run.failure.code) == ("check.error" if expected else None)


def test_a_failure_on_what_was_read_still_rejects(runtime):
    run = runtime.observe(work(("refund", None), ("refund", {"cents": 900})), rules())
    failed = {finding.rule for finding in run.findings if finding.result == "failed"}
    assert (run.status, failed) == ("rejected", {"all_small", "pay"})


def test_the_place_is_on_record_and_no_policy_gives_a_verdict(runtime, tmp_path):
    run = runtime.observe(work(unread=["Entry 7 was cut."]), rules())
    assert "gave no verdict: Entry 7 was cut." in run.reason
    assert "Entry 7 was cut." in run.warnings
    judgment = runtime.rejudge(run.id, af.Policy(advisory_checks=("all_small", "judged")))
    assert judgment.failure.code == "check.error"
    runtime.export(run.id, tmp_path / "packet.zip")
    assert af.verify_packet(tmp_path / "packet.zip").ok
    assert runtime.audit().ok


def test_with_no_rules_an_unread_call_is_only_a_warning(runtime):
    run = runtime.observe(work(("refund", None), unread=["Entry 4 was cut."]))
    assert (run.failure, run.warnings[0]) == (None, "Entry 4 was cut.")


@pytest.mark.parametrize(
    "value",
    [
        CALL,
        {"type": "tool-call"},
        {"type": "toolCall"},
        {"type": "teleport_call"},
        {"part_kind": "tool-call"},
        {"parts": [{"functionCall": {"name": "refund"}}]},
        {"toolUse": {"toolUseId": "1"}},
        {"additional_kwargs": {"tool_calls": [{"id": "1"}]}},
        {"toolName": "refund", "args": {}},
        {"tools": [{"name": "refund", "parameters": {"cents": 5}}]},
        {"gen_ai.completion.0.tool_calls.0.name": "refund"},
        {"body": json.dumps([{"said": json.dumps(CALL)}])},
    ],
    ids=str,
)
def test_a_call_is_noticed_in_any_spelling(value):
    assert holds_call({"deep": [value]})


@pytest.mark.parametrize(
    "value",
    [
        {"tools": [{"type": "function", "function": {"name": "a", "parameters": SCHEMA}}]},
        {"tools": [{"name": "a", "description": "", "parameters": {}}]},
        {"tools": [{"name": "a", "input_schema": SCHEMA}], "tool_choice": {"name": "a"}},
        {"type": "tool_result", "content": [CALL]},
        {"role": "tool", "content": json.dumps(CALL)},
        {"functionResponse": {"response": CALL}, "toolUseResult": CALL},
        {"tool_calls": [], "function_call": None, "parallel_tool_calls": True, "toolCalls": 3},
        {"usage": {"server_tool_use": {"web_search_requests": 0}}, "stop_reason": "tool_use"},
        {"type": "recall", "name": "Ada"},
    ],
    ids=str,
)
def test_definitions_results_and_counts_are_no_calls(value):
    assert not holds_call(value)


@pytest.mark.parametrize(
    ("conversation", "place"),
    [
        ([{"role": "assistant", "parts": [{"functionCall": {"name": "a"}}]}], "message 1"),
        ([{"role": "user", "content": "Hi"}, replies("lost", "paid")], "message 2"),
        ({"messages": openai_refund("yes"), "next": asks(("c", "a", "{}"))}, "beside the messages"),
    ],
)
def test_a_transcript_says_where_a_call_was_not_read(tmp_path, conversation, place):
    [observation] = af.read_observations(saved(tmp_path, conversation))
    assert [gap.split(": ")[1] for gap in observation.unread] == [f"{place}."]


def test_calls_quoted_in_arguments_and_results_are_data(tmp_path):
    talk = [asks(("c", "log", json.dumps(CALL))), replies("c", [CALL])]
    assert af.read_observations(saved(tmp_path, talk))[0].unread == ()


@pytest.mark.parametrize(
    "name",
    [
        *("refund<|channel|>commentary", "functions.refund", "refund\n", " refund", "", None),
        *('refund({"cents": 900})', "refund\x1b[2J", "refund" * 50, "Refund", "shop.refund"),
    ],
    ids=lambda name: repr(name)[:20],
)
def test_a_garbled_name_costs_one_conversation_its_verdict(runtime, tmp_path, name):
    garbled = openai_refund("yes")
    garbled[2] = asks(("c1", name, '{"cents": 5}'))
    spoiled, clean = runtime.observe_file(saved(tmp_path, garbled, openai_refund("yes")), rules())
    assert (undecided(spoiled), undecided(clean)) == ({"all_small", "judged", "pay", "mail"}, set())
    assert "900" not in str(spoiled.warnings)


@pytest.mark.parametrize("name", ["Read a file's content", "mcp__shop__look-up", "खोज (web)"])
def test_an_unusual_name_is_not_garbled(runtime, tmp_path, name):
    talk = [asks(("c", name, "{}")), replies("c", "ok")]
    [run] = runtime.observe_file(saved(tmp_path, talk), rules())
    assert (undecided(run), runtime.trace(run.id).steps[0].calls[1].tool) == (set(), name)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": '<tool_call>{"name": "refund"}</tool_call>'},
        {"role": "assistant", "content": 'Action:\n{"name": "refund", "arguments": {}}'},
        {"role": "assistant", "content": '{"name": "refund", "parameters": {"cents": 5}}'},
        {"role": "user", "parts": [{"text": "no"}]},
        asks(("c", "call_tool", '{"tool_name": "refund", "arguments": {"cents": 5}}')),
        asks(("c", "parallel", '{"tool_uses": [{"recipient_name": "functions.refund"}]}')),
    ],
)
def test_a_call_in_a_replys_text_or_inside_another_call_is_unread(tmp_path, message):
    [observation] = af.read_observations(saved(tmp_path, [message]))
    assert [gap.split(": ")[1] for gap in observation.unread] == ["message 1."]


@pytest.mark.parametrize("arguments", [{"payload": {"cents": 900}}, {"raw": '{"cents": 900}'}])
def test_arguments_inside_one_that_the_tool_lacks_get_no_verdict(runtime, arguments):
    step = af.ObservedStep("agent", [af.ObservedCall("refund", arguments, result="ok")], output="")
    run = runtime.observe(af.Observation([step]), flow=rules())
    assert [found.result for found in run.findings if found.rule == "all_small"] == ["error"]


PART = {"type": "tool-refund", "toolCallId": "1", "input": {"cents": 900}, "output": "ok"}
AT = {"traceId": "t", "startTime": "2025-01-01T00:00:00Z", "endTime": "2025-01-01T00:00:01Z"}
GENERATION = {**AT, "id": "g", "type": "GENERATION", "name": "chat", "input": [], "output": "yes"}


@pytest.mark.parametrize(
    "content",
    [
        [{"role": "assistant", "content": "done", "parts": [PART]}],
        [{"role": "assistant", "content": str([{**CALL, "input": {"cents": 900}}])}],
        [GENERATION, {**AT, "id": "s", "type": "SPAN", "name": "refund", "input": {"cents": 900}}],
    ],
    ids=["a part beside content", "blocks as Python prints them", "a plain span of a tool's name"],
)
def test_a_call_that_only_shows_at_second_glance_gets_no_verdict(runtime, tmp_path, content):
    (tmp_path / "file.json").write_text(json.dumps(content))
    [run] = runtime.observe_file(tmp_path / "file.json", flow=rules())
    assert [found.result for found in run.findings if found.rule == "all_small"] == ["error"]
