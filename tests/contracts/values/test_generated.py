import base64
import json

import pytest

from affidavit.contracts.values.generated_fields import steady, steady_items


def chat(first, second, answered=None):
    calls = [
        {"id": call, "type": "function", "function": {"name": "f"}} for call in (first, second)
    ]
    result = {"role": "tool", "tool_call_id": answered or first, "content": "ok"}
    return {"model": "m", "messages": [{"role": "assistant", "tool_calls": calls}, result]}


def part(at, **fields):
    return {"part_kind": "tool-return", "tool_name": "f", "timestamp": at, **fields}


def as_bytes(tree):
    return {"$bytes": base64.b64encode(json.dumps(tree).encode()).decode()}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (chat("a", "b"), chat("x", "y")),
        (chat("a", "b") | {"prompt_cache_key": "1"}, chat("a", "b") | {"prompt_cache_key": "2"}),
        ([part(1)], [part(2)]),
        tuple({"type": "function_call", "provider_data": {"response_id": at}} for at in "12"),
        (json.dumps([part(1)]), json.dumps([part(2)])),
        (as_bytes([part(1)]), as_bytes([part(2)])),
    ],
)
def test_generated_ids_and_times_are_no_difference(one, other):
    assert steady(one) == steady(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (chat("a", "b"), chat("a", "b", answered="b")),
        ({"id": "order-1", "timestamp": 1}, {"id": "order-2", "timestamp": 1}),
        ({"model": "m", "messages": [], "id": "1"}, {"model": "m", "messages": [], "id": "2"}),
        (part(1, content=part(1)), part(1, content=part(2))),
        ({"type": "tool_use", "input": {"id": "1"}}, {"type": "tool_use", "input": {"id": "2"}}),
        ('{"id": "1"}', '{"id": "2"}'),
        ('{"a": 1}', '{"a":1}'),
    ],
)
def test_the_users_own_data_still_differs(one, other):
    assert steady(one) != steady(other)


@pytest.mark.parametrize(
    "tree", [{"object": []}, {"type": {}}, {"kind": {}}, {"$bytes": "eyJ!"}, '{"']
)
def test_data_that_only_resembles_a_message_is_left_alone(tree):
    assert steady(tree) == tree


def test_only_in_a_session_are_a_requests_instructions_no_difference():
    one, other = ([{"kind": "request", "parts": [], "instructions": text}] for text in "ab")
    assert steady(one) != steady(other)
    assert steady_items(one) == steady_items(other)
    assert steady_items([json.dumps(one)]) == steady_items([json.dumps(other)])
    assert steady_items([{"instructions": "a"}]) != steady_items([{"instructions": "b"}])
