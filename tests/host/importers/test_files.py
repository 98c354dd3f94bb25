import gzip
import json

import pytest

import affidavit as af
from tests.host.importers.samples import (
    anthropic_refund,
    asks,
    chat,
    openai_refund,
    otlp,
    replies,
    saved,
)

GOOD = json.dumps(openai_refund("yes")).encode() + b"\n"


@pytest.fixture
def read(tmp_path):
    def read(conversation):
        [observation] = af.read_observations(saved(tmp_path, conversation))
        return observation.steps[0].calls, observation.gaps + observation.unread

    return read


@pytest.mark.parametrize("conversation", [openai_refund("Yes."), anthropic_refund("Yes.")])
def test_every_turn_is_a_call_and_a_tool_result_is_no_customer_turn(read, conversation):
    calls, gaps = read(conversation)
    assert [call.tool for call in calls] == ["system", "customer", "model", "refund", "model"]
    assert calls[1].result["content"] == "Yes."
    assert (calls[3].arguments, calls[3].result, gaps) == ({"cents": 5}, "done", ())


def test_a_role_in_capitals_reads_the_same(read):
    shouted = [{**message, "role": message["role"].upper()} for message in openai_refund("yes")]
    assert read(shouted) == read(openai_refund("yes"))


def test_a_reused_call_id_answers_the_latest_turn_in_order(read):
    twice = asks(("c", "b", "{}"), ("c", "c", "{}"))
    calls, _ = read([asks(("c", "a", "{}")), twice, replies("c", "1"), replies("c", "2")])
    results = {call.tool: call.result for call in calls if call.tool != "model"}
    assert results == {"a": af.NOT_REPORTED, "b": "1", "c": "2"}


def test_broken_arguments_and_stray_results_are_gaps(read):
    calls, gaps = read([asks(("c", "pay", '{"cents": 5, "cents": 9}')), replies("other", "ok")])
    assert (calls[1].arguments, calls[1].result) == (None, af.NOT_REPORTED)
    assert gaps == (
        "A call's arguments are not one JSON object: message 1.",
        "A tool result answers no call, and is left out: message 2.",
    )


def test_a_tool_cannot_speak_for_the_customer(read):
    calls, _ = read([asks(("c", "customer", "{}")), replies("c", "yes")])
    assert [call.tool for call in calls] == ["model", "tool:customer"]


def test_anthropic_errors_and_cached_tokens_are_read(read):
    conversation = anthropic_refund("yes")
    usage = {"input_tokens": 5, "output_tokens": "2", "cache_read_input_tokens": 100}
    conversation["messages"][1]["usage"] = usage
    conversation["messages"][2]["content"][0]["is_error"] = True
    calls, _ = read(conversation)
    assert (calls[2].cost.tokens, calls[3].error) == (107, "done")


def test_a_file_as_people_save_it_reads_the_same(tmp_path):
    messages = openai_refund("sí\u2028claro")
    expected = af.read_observations(saved(tmp_path, messages))
    pretty = json.dumps({"messages": messages}, indent=2, ensure_ascii=False)
    for text in (
        "\ufeff\n" + pretty.replace("\n", "\r\n") + "\r\n\r\n",
        "\n".join(json.dumps(message, ensure_ascii=False) for message in messages),
        json.dumps([{"traj": messages}]),
    ):
        (tmp_path / "other.txt").write_bytes(text.encode())
        assert af.read_observations(tmp_path / "other.txt") == expected


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b" \n", "holds no spans and no messages"),
        (GOOD + GOOD[:-20], "line 2: This is not valid JSON"),
        (GOOD + b"\n" + GOOD.decode().replace("yes", "sí").encode("cp1252"), "line 3: .* UTF-8"),
        (gzip.compress(GOOD), "uncompressed"),
        (b"[" * 200_000, "nested too deeply"),
        (GOOD + b'{"messages": [], "messages": []}', "line 2: .*'messages' appears twice"),
        (b'{"traj": [{"role": "user", "n": 1e999}]}', r"traj\[0\]\.n: .* out of range"),
        (GOOD + b'{"rows": []}', r"line 2: This is neither .*\['rows'\]"),
        (b'{"messages": [{"role": "robot"}]}', "message 1: The role 'robot' is unknown"),
        (b'{"messages": [{"role": "user", "content": 5}]}', "message 1: 'content' is a number"),
        (GOOD + b'{"role": "user", "content": ""}', "line 2: This is neither"),
        (b'{"messages": [{"type": "human"}]}', "no messages that can be read"),
        (b'{"role": "user", "message": {"content": 5}}', "entry 1: 'content' is a number"),
        (json.dumps(otlp(chat(1), {"traceId": "a"})).encode(), r"spans\[1\]: .* no 'spanId'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_file_place_and_cause(tmp_path, content, said):
    (tmp_path / "work.json").write_bytes(content)
    with pytest.raises(af.Refusal, match=rf"work\.json.*{said}"):
        af.read_observations(tmp_path / "work.json")
