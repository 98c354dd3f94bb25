import json

import pytest

from tests.host.importers.exports import outline, read_one
from tests.host.importers.samples import asks, chat, span, tool

ANSWER = {"gen_ai__output__messages": json.dumps([asks(("c1", "refund", '{"cents": 5}'))])}


@pytest.fixture
def read(tmp_path):
    def read(**by_reporter):
        by_reporter["app"] = [span(1)]
        scopes = [{"scope": {"name": name}, "spans": spans} for name, spans in by_reporter.items()]
        return read_one(tmp_path, {"resourceSpans": [{"scopeSpans": scopes}]})

    return read


def model(number, tokens=(10, 5), at=2, name="small", **more):
    return chat(number, 1, tokens, at=at, gen_ai__request__model=name, **more)


def warns(found):
    return any("counts twice" in gap for gap in found.gaps)


def test_one_request_counts_once_however_many_report_it(read):
    found = read(a=[model(2)], b=[model(3, name="small-2025")], c=[model(4, name="acme/small")])
    assert (outline(found), warns(found)) == ([("model", 15)], False)


@pytest.mark.parametrize("shared", [{"gen_ai__response__id": "r1"}, ANSWER])
def test_a_report_without_tokens_is_known_by_its_ids(read, shared):
    found = read(a=[model(2, None, **shared), tool(9, 1)], b=[model(3, **shared)])
    assert (outline(found)[:-1], found.unread) == ([("model", 15)], ())


def test_equal_requests_at_once_each_count(read):
    first, second = ([model(n) for n in numbers] for numbers in ((2, 3, 4), (5, 6, 7)))
    assert len(outline(read(a=first, b=second))) == 3
    assert len(outline(read(a=[*first, *second]))) == 6


@pytest.mark.parametrize(
    "other", [{"at": 3}, {"tokens": (10, 6)}, {"name": "large"}, {"gen_ai__response__id": "r2"}]
)
def test_requests_that_differ_each_count(read, other):
    found = read(a=[model(2, gen_ai__response__id="r1")], b=[model(3, **other)])
    assert (len(outline(found)), warns(found)) == (2, False)


def test_a_request_that_may_be_another_counts_with_a_warning(read):
    found = read(a=[model(2)], b=[model(3, None)])
    assert (len(outline(found)), warns(found)) == (2, True)


def test_tool_calls_are_one_only_if_they_share_an_id_and_their_arguments(read):
    def refunds(cents, **shared):
        wrapped = json.dumps({"args": [], "kwargs": {"cents": cents}})
        first, second = tool(2, 1, **shared), tool(3, 1, at=2, arguments=wrapped, **shared)
        found = read(a=[first], b=[second])
        return len(outline(found)), warns(found)

    assert refunds(5, gen_ai__tool__call__id="c1") == (1, False)
    assert refunds(6, gen_ai__tool__call__id="c1") == (2, False)
    assert refunds(5) == (2, True)
