import pytest

import affidavit as af
from tests.host.importers.samples import (
    claude_hears,
    claude_refund,
    claude_result,
    claude_says,
    codex_event,
    codex_item,
    codex_refund,
    codex_tokens,
    function_call,
    otlp,
    saved,
    tokens_in,
    tool,
    tool_use,
    tools_in,
)

REFUND = ["system", "customer", "model", "refund", "model"]


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        [observation] = af.read_observations(saved(tmp_path, *lines))
        return observation

    return read


def at(second):
    return {"timestamp": f"2026-01-01T00:00:{second:02}.000Z"}


def heard(observation):
    calls = observation.steps[0].calls
    return [call.result["content"] for call in calls if call.tool == "customer"]


@pytest.mark.parametrize("lines", [claude_refund("yes"), codex_refund("yes")])
def test_a_log_is_one_conversation_whose_usage_counts_once(read, lines):
    observation = read(*lines)
    [step] = observation.steps
    assert (tools_in(observation), tokens_in(observation)) == (REFUND, [109, 203])
    assert (step.calls[3].arguments, step.calls[3].result) == ({"cents": 5}, "done")
    assert (step.output, observation.gaps, observation.unread) == ("Refunded.", (), ())
    assert read(lines).steps == observation.steps


def test_a_reply_is_one_turn_though_results_and_copies_come_between_its_lines(read):
    first = claude_says("m1", tool_use("t1", "a"), uuid="1")
    second = claude_says("m1", tool_use("t2", "b"), uuid="2")
    sent = {"type": "api-request-blob", "message": first["message"]}
    observation = read(first, claude_result("t1", "ok"), second, sent, claude_hears("Hi"), first)
    assert (tools_in(observation), observation.unread) == (["model", "a", "b", "customer"], ())
    assert tokens_in(observation) == [109]


def test_a_reused_reply_id_does_not_move_a_call_before_what_the_customer_said(read):
    lines = claude_says("m", "Refund?"), claude_hears("no"), claude_says("m", tool_use("t", "a"))
    assert tools_in(read(*lines)) == ["model", "customer", "model", "a"]


def test_only_what_a_person_typed_into_claude_code_is_the_customers(read):
    note = "<system-reminder>yes</system-reminder>"
    queued = {"type": "queued_command", "prompt": "no, stop", "commandMode": "prompt"}
    observation = read(
        claude_hears("yes", isCompactSummary=True),
        claude_hears("yes", origin={"kind": "task-notification"}),
        claude_hears("<local-command-stdout>yes</local-command-stdout>"),
        claude_hears(note),
        claude_hears("yes", isSidechain=True),
        {"type": "attachment", "attachment": {**queued, "commandMode": "task-notification"}},
        {"type": "attachment", "attachment": queued},
        claude_hears([{"type": "text", "text": note}, {"type": "text", "text": "no"}]),
    )
    assert heard(observation) == ["no, stop", f"{note}\nno"]


def delegation(**side):
    main = [
        claude_says("m1", tool_use("t1", "Task", prompt="Pay."), **at(1)),
        claude_result("t1", "Paid.", **at(5)),
        claude_hears("yes", **at(6)),
        claude_says("m2", "Done.", **at(7)),
    ]
    sub_agent = [
        claude_hears("Pay.", **side, **at(2)),
        claude_says("s1", tool_use("t2", "refund"), **side, **at(3)),
        claude_says("s2", "Paid.", **side, **at(8)),
    ]
    return main, sub_agent


@pytest.mark.parametrize(
    "side",
    [{"isSidechain": True}, {"isSidechain": True, "agentId": "a"}, {"parent_tool_use_id": "t1"}],
)
def test_a_sub_agents_calls_go_where_they_happened_and_its_answer_is_not_the_output(read, side):
    main, sub_agent = delegation(**side)
    observation = read(*main, *sub_agent)
    called = [tool for tool in tools_in(observation) if tool != "model"]
    assert called == ["Task", "system", "refund", "customer"]
    assert (observation.steps[0].output, observation.unread) == ("Done.", ())
    assert read(*sub_agent).steps[0].output == "Paid."


def test_a_sub_agent_whose_log_is_missing_is_unread(read):
    main, sub_agent = delegation(isSidechain=True, agentId="a")
    missing = ("A sub-agent's calls are not in this file: entry 1.",)
    assert read(*main).unread == missing
    main[1]["toolUseResult"] = {"agentId": "another"}
    assert read(*main, *sub_agent).unread == missing


def test_a_call_on_a_line_that_is_no_turn_is_unread_unless_it_is_a_copy(read):
    def progress(key):
        return {"type": "progress", "data": {"message": claude_says("m", tool_use(key, "refund"))}}

    observation = read(*claude_refund("yes"), progress("t1"), progress("t9"))
    assert observation.unread == ("What looks like a call was not read: entry 9.",)


def test_a_message_on_a_line_of_an_unknown_type_is_not_dropped_in_silence(read):
    [gap] = read(*claude_refund("yes"), {**claude_hears("no"), "type": "steering"}).unread
    assert gap.endswith(": entry 8.")


def test_a_trace_among_a_logs_lines_is_refused(read):
    with pytest.raises(af.Refusal, match="line 1: This is neither"):
        read(*claude_refund("yes"), otlp(tool(1)))


def test_cursors_calls_are_read_and_unwrapped(read):
    asked = "<attached_files>yes</attached_files>\n<user_query>\nTidy up.\n</user_query>"
    handed_on = {"server": "shop", "toolName": "refund", "arguments": {"cents": 5}}
    uses = [("Delete", {"path": "a"}), ("ApplyPatch", "*** Begin"), ("CallMcpTool", handed_on)]
    blocks = [{"type": "tool_use", "name": name, "input": given} for name, given in uses]
    observation = read(
        {"role": "user", "message": {"content": [{"type": "text", "text": asked}]}},
        {"role": "assistant", "message": {"content": blocks}},
        {"type": "turn_ended", "status": "success"},
    )
    assert (heard(observation), observation.unread) == (["Tidy up."], ())
    assert observation.steps[0].calls[2:] == (
        af.ObservedCall("Delete", {"path": "a"}),
        af.ObservedCall("ApplyPatch", {"input": "*** Begin"}),
        af.ObservedCall("refund", {"cents": 5}),
    )


def test_pis_calls_results_and_usage_are_read(read):
    call = {"type": "toolCall", "id": "t", "name": "bash", "arguments": {"command": "ls"}}
    messages = [
        {"role": "assistant", "content": [call], "usage": {"input": 5, "totalTokens": 7}},
        {"role": "toolResult", "toolCallId": "t", "content": "no", "isError": True},
        {"role": "bashExecution", "command": "rm a"},
    ]
    observation = read({"type": "session"}, *({"type": "message", "message": m} for m in messages))
    assert observation.steps[0].calls[1] == af.ObservedCall("bash", {"command": "ls"}, error="no")
    assert (tokens_in(observation), len(observation.unread)) == ([7], 1)


def test_codex_may_give_a_replys_usage_before_its_items(read):
    items = [line for line in codex_refund("yes") if line["type"] == "response_item"]
    lines = [*items[:2], codex_tokens(5, 5), *items[2:5], codex_tokens(7, 12), items[5]]
    assert tokens_in(read(*lines)) == [5, 7]
    assert tokens_in(read(*lines, codex_tokens(1, 13))) == [5, 8]


def test_only_what_a_person_typed_into_codex_is_the_customers(read):
    def user(text, *kinds):
        about = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": kinds}}
        return codex_item({"type": "message", "role": "user", "content": text, **about})

    lines = (
        user("# AGENTS.md instructions for a: yes"),
        user("yes", "hook"),
        user("no", "user.text"),
    )
    assert heard(read(*lines, user("No."))) == ["no", "No."]
    spawned = {"type": "session_meta", "payload": {"source": {"subagent": "review"}}}
    assert heard(read(spawned, *lines)) == []


@pytest.mark.parametrize(
    "line",
    [
        codex_item(function_call("c2", "spawn_agent", "{}")),
        codex_item({"type": "custom_tool_call", "call_id": "c2", "name": "exec", "input": "a()"}),
        codex_event("item_completed", item={"type": "CommandExecution", "id": "c2"}),
        codex_event("exec_command_end", call_id="c2"),
        {"type": "compacted", "payload": {"replacement_history": [function_call("c2", "a", "")]}},
    ],
)
def test_codexs_signs_of_calls_that_are_not_among_its_items_are_unread(read, line):
    [gap] = read(*codex_refund("yes"), line).unread
    assert gap.endswith(": entry 14.")
