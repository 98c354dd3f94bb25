"""Pairing what the models in a trace asked for with the tool calls that carried it out."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence

from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.fields import Fields
from affidavit.importers.mentions import Mention, mentions_in, spelling
from affidavit.importers.observations import Gaps
from affidavit.importers.span_calls import SpanCall
from affidavit.importers.spans import Span
from affidavit.importers.unread import spells_call
from affidavit.importers.wrappers import unwrapped

_STOPPED_FOR_TOOLS = re.compile(r"(tool|function)[-_]?(call|use)", re.IGNORECASE)
_REASON_KEY = re.compile(r"(finish|stop)_?reasons?", re.IGNORECASE)
_NO_SPAN = "A model asked for a tool, and no span reports the call"
_MOST_COMPARED = 32

Asked = tuple[Mention, str]
"""A request, and where it was made."""


def requests_of(attributes: Fields) -> list[Mention]:
    """What a model's answer asks for. LangChain lists each call twice, and not always by its id."""
    found, _ = mentions_in(conventions.model_result(attributes).get("messages"))
    shapes = conventions.answer_tools(attributes)
    # A streamed block keeps the empty arguments that it began with.
    filled = {(m.name, m.id) for m in found if m.id and m.arguments}
    found = [m for m in found if m.arguments or (m.name, m.id) not in filled]
    with_id = {(m.name, m.id, spelling(m.arguments or {})): m for m in found if m.id}
    listed = {(name, arguments) for name, _, arguments in with_id}
    others = [m for m in found if not m.id and (m.name, spelling(m.arguments or {})) not in listed]
    return [m for m in (*with_id.values(), *others) if m.name not in shapes]


def kinds_of(spans: Sequence[Span]) -> dict[str, Kind]:
    """A plain span is a tool's too if it has the name and the arguments that a model asked for."""
    kinds = {span.id: conventions.kind_of(span) for span in spans}
    tools = {conventions.tool_name(span) for span in spans if kinds[span.id] is Kind.TOOL}
    asked: dict[str, set[str]] = {}
    for span in spans:
        for request in requests_of(span.attributes) if kinds[span.id] is Kind.MODEL else ():
            if request.name not in tools and request.arguments is not None:
                asked.setdefault(request.name, set()).add(spelling(request.arguments))
    for span in spans:
        if kinds[span.id] is Kind.OTHER and (name := conventions.tool_name(span)) in asked:
            given = unwrapped(conventions.tool_arguments(span.attributes), name, None)
            if spelling(given) in asked[name]:
                kinds[span.id] = Kind.TOOL
    return kinds


def match_requests(calls: Sequence[SpanCall], gaps: Gaps) -> None:
    """Give each tool call its `request`. A request that is left over is unread."""
    tools = [call for call in calls if call.kind is Kind.TOOL]
    asked: list[Asked] = []
    unnamed: list[str] = []
    for call in calls:
        if call.kind is Kind.MODEL:
            requests, place = requests_of(call.attributes), f"span {call.span.id}"
            asked += ((request, place) for request in requests)
            if not requests and _seems_to_ask(call.attributes):
                unnamed.append(place)
    # By the surest sign first. Models reuse ids, and frameworks add defaults to arguments.
    asked = _match(asked, tools, lambda m: m.id and (m.id, spelling(m.arguments)))
    asked = _match(asked, tools, lambda m: m.id)
    asked = _match(asked, tools, lambda m: spelling(m.arguments))
    asked = _match(asked, tools, lambda m: True, _could_carry_out)
    spare = sum(call.request is None for call in tools)
    for place in (*(place for _, place in asked), *unnamed[spare:]):
        gaps.add_unread(place, _NO_SPAN)


def as_reported(call: SpanCall) -> Mention:
    name, key = conventions.tool_name(call.span), conventions.tool_call_id(call.attributes)
    return Mention(name, key, call.arguments())


def _match(
    asked: list[Asked],
    tools: list[SpanCall],
    sign: Callable[[Mention], Hashable],
    fits: Callable[[SpanCall, Mention], bool] = lambda call, request: True,
) -> list[Asked]:
    """Pair those with the same name and sign, in order, and return the other requests."""
    free: dict[Hashable, deque[SpanCall]] = {}
    for call in tools if asked else ():
        if call.request is None and (mark := sign(reported := as_reported(call))):
            free.setdefault((reported.name, mark), deque()).append(call)
    left = []
    for request, place in asked:
        queue = free.get((request.name, sign(request)), deque())
        nearest = range(min(len(queue), _MOST_COMPARED))
        if (index := next((i for i in nearest if fits(queue[i], request)), None)) is None:
            left.append((request, place))
        else:
            queue[index].request = request
            del queue[index]
    return left


def _could_carry_out(call: SpanCall, request: Mention) -> bool:
    given = call.arguments(request)
    return given is None or (request.arguments or {}).items() <= given.items()


def _seems_to_ask(attributes: Fields) -> bool:
    """Whether a model spells a call in its text, or gives tools as its reason for stopping."""
    if conventions.answer_tools(attributes):
        return False
    pending = list(conventions.model_result(attributes).items())
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, item) for item in value)
        elif isinstance(value, str):
            is_reason = _REASON_KEY.fullmatch(key) and _STOPPED_FOR_TOOLS.search(value)
            if is_reason or spells_call(value):
                return True
    return False
