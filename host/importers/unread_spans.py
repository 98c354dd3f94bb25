"""Finding what may be a call in a file's traces, and is not among the calls that were read."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from affidavit.flows.documents import unquoted
from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.mentions import Mention, mentions_in, spelling
from affidavit.importers.observations import NOT_REPORTED, Gaps
from affidavit.importers.requests import as_reported
from affidavit.importers.span_calls import SpanCall
from affidavit.importers.spans import Span

Key = tuple[str, str | None, str]
"""A call's name, its id and the spelling of its arguments."""

_A_TOOL = r"(mcp[._ ])?(tool([-_. ]?(call|use|execution))?|tools/call|(call|run)[_.]?tool)"
_TOOL_KIND = re.compile(rf'"?({_A_TOOL}|function[-_]?call)"?', re.IGNORECASE)
_KIND_KEY = re.compile(r"(type|kind|op|operation|method)([._]?name)?$", re.IGNORECASE)
_TOOL_KEY = re.compile(r"tool[._]?(call[._]?)?(name|args|arguments|input)$", re.IGNORECASE)
_TOOL_SPAN = re.compile(rf"(^|\.){_A_TOOL}($|[.: ])", re.IGNORECASE)
_OPENS_JSON = re.compile(r'[\[\s]*\{\s*"')
_PRINTED_CALL = re.compile(r"""tool_calls['"]?[=:] ?\[\s*[^\]\s]|ToolUseBlock\(|ToolCall\(""")


class CallsRead:
    """Every call that a span's messages tell of must be one that some span reports."""

    def __init__(self) -> None:
        self._in_file: set[Key] = set()
        self._elsewhere: list[tuple[Key, str, Gaps]] = []

    def add_trace(
        self, spans: Sequence[Span], kinds: Mapping[str, Kind], calls: list[SpanCall], gaps: Gaps
    ) -> None:
        """`spans` has parents before their children, and tool calls have their requests."""
        for span, fault in _faults(spans, kinds):
            gaps.add_unread(f"span {span.id}", fault)
        told: dict[Key, str] = {}
        for span in spans:
            if kinds[span.id] is not Kind.TOOL and not conventions.is_summary(span):
                found, has_more = mentions_in(span.attributes)
                for mention in found:
                    told.setdefault(_key(mention), f"span {span.id}")
                if has_more:
                    gaps.add_unread(f"span {span.id}")
        tools = [call for call in calls if call.kind is Kind.TOOL]
        _fill_empty_arguments(tools, told)
        read = {_key(call.request or as_reported(call)) for call in tools}
        lone = {key[::2] for key in read if not key[1]}
        for call in tools:
            if call.request:
                read.add((call.request.name, call.request.id, spelling(call.arguments())))
                read.add(_key(as_reported(call)))
        self._in_file |= read
        # A copy of a call may lack its arguments.
        self._in_file |= {(name, key, no) for name, key, _ in read if key for no in ("{}", "null")}
        ids, arguments = {key[:2] for key in read}, {key[::2] for key in read}
        answers = {name for call in calls for name in conventions.answer_tools(call.attributes)}
        for key, place in told.items():
            is_read = (key[:2] in ids or key[::2] in lone) if key[1] else key[::2] in arguments
            if not is_read and key[0] not in answers:
                self._elsewhere.append((key, place, gaps))

    def report_the_rest(self) -> None:
        """Call it after the last trace. A conversation's earlier turns are traces of their own."""
        for key, place, gaps in self._elsewhere:
            if key not in self._in_file:
                gaps.add_unread(place, "Messages tell of a call that no span in the file reports")


def _key(mention: Mention) -> Key:
    return mention.name, mention.id, spelling(mention.arguments)


def _fill_empty_arguments(tools: list[SpanCall], told: Mapping[Key, str]) -> None:
    """Some writers leave out arguments that are empty. The messages say whether they were."""
    given: dict[tuple[str, str | None], set[str]] = {}
    for name, key, arguments in told:
        given.setdefault((name, key), set()).add(arguments)
    for call in tools:
        asked = given.get((call.request.name, call.request.id)) if call.request else None
        is_empty = asked in ({"{}"}, {"{}", "null"})
        if is_empty and conventions.tool_arguments(call.attributes) is NOT_REPORTED:
            call.attributes = {**call.attributes, "gen_ai.tool.call.arguments": {}}


def _faults(spans: Sequence[Span], kinds: Mapping[str, Kind]) -> Iterator[tuple[Span, str]]:
    below: Counter[str | None] = Counter()
    tool_below: dict[str | None, str] = {}
    for span in reversed(spans):
        below[span.parent] += 1 + below[span.id]
        if kinds[span.id] is Kind.TOOL:
            tool_below[span.parent] = conventions.tool_name(span)
        elif span.id in tool_below:
            tool_below[span.parent] = tool_below[span.id]
    tool_above: dict[str | None, str | None] = {}
    for span in spans:
        kind, outer = kinds[span.id], tool_above.get(span.parent)
        tool_above[span.id] = conventions.tool_name(span) if kind is Kind.TOOL else outer
        if span.has_dropped:
            yield span, "A span's writer dropped some of its attributes or events"
        if span.descendants > below[span.id]:
            yield span, "Spans below a span were left out of the export"
        if kind is Kind.MODEL and _has_unreadable_answer(span):
            yield span, "A model's answer is cut short, or is not JSON"
        if kind is not Kind.TOOL and _looks_like_a_tool(span, outer, tool_below.get(span.id)):
            yield span, "A span looks like a tool's, in a convention that is not known"


def _has_unreadable_answer(span: Span) -> bool:
    match conventions.model_result(span.attributes).get("messages"):
        case str(text):
            return bool(_OPENS_JSON.match(text) or _PRINTED_CALL.search(text))
        case [{"tool_calls": str(text)}]:
            return isinstance(unquoted(text), str)
    return False


def _looks_like_a_tool(span: Span, *near: str | None) -> bool:
    """`near` are the tools above and below it. A span that names one only reports it again."""
    is_declared = conventions.declares_kind(span)
    if conventions.is_summary(span) or (
        is_declared and conventions.kind_of(span) is not Kind.OTHER
    ):
        return False
    texts = {key: value for key, value in span.attributes.items() if isinstance(value, str)}
    named = {*texts.values(), *re.split(r"[.: ]+", span.name)}
    if not named.isdisjoint(near):
        return False
    if any(_TOOL_KEY.search(key) for key in span.attributes):
        return True
    if any(_KIND_KEY.search(key) and _TOOL_KIND.fullmatch(text) for key, text in texts.items()):
        return True
    return not is_declared and not any(near) and bool(_TOOL_SPAN.search(span.name))
