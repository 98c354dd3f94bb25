"""The distinct calls of a trace, where nested spans report one call several times."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import define

from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.fields import IN_SPANS, Fields, has_usage, tokens_in
from affidavit.importers.mentions import Mention
from affidavit.importers.observations import NOT_REPORTED, Gaps
from affidavit.importers.spans import Span
from affidavit.importers.wrappers import unwrapped


@define(eq=False)
class SpanCall:
    """A call, with what the other spans that report it add."""

    span: Span
    kind: Kind
    attributes: Fields
    error: str | None
    tokens: int | None = None
    request: Mention | None = None
    """What a model asked for, if this is the tool call that carried it out."""

    def arguments(self, request: Mention | None = None) -> Fields | None:
        """A tool's, or `None` if they are unknown."""
        request = request or self.request
        given = conventions.tool_arguments(self.attributes)
        asked = request.arguments if request else None
        return unwrapped(given, conventions.tool_name(self.span), asked)

    def absorb(self, other: "SpanCall") -> None:
        """Take in another report of the same call."""
        self.attributes = {**other.attributes, **self.attributes}
        self.error = self.error or other.error
        self.tokens = other.tokens if self.tokens is None else self.tokens


@define
class _Below:
    """What a span's descendants hold."""

    has_tokens: bool = False
    models: int = 0
    latest: SpanCall | None = None
    """The model call that started last."""
    direct_models: int = 0
    direct: SpanCall | None = None
    """Model calls that aren't inside a tool, and so may be the span's own call over again."""

    def take(self, other: "_Below") -> None:
        self.has_tokens |= other.has_tokens
        self.models += other.models
        self.direct_models += other.direct_models
        self.direct = self.direct or other.direct
        if other.latest and (
            not self.latest or start_order(other.latest.span) > start_order(self.latest.span)
        ):
            self.latest = other.latest


def start_order(span: Span) -> tuple[float, float, str]:
    """Exporters list spans in any order, and some give times only to the millisecond."""
    start, end = (at.timestamp() if at else float("inf") for at in (span.started_at, span.ended_at))
    return start, end, span.id


def distinct_calls(spans: Sequence[Span], kinds: Mapping[str, Kind], gaps: Gaps) -> list[SpanCall]:
    """Each call once, though nested spans may report it and its tokens several times.

    `spans` has parents before their children.
    """
    calls = _tool_calls(spans, kinds)
    subtrees: dict[str | None, _Below] = {}
    for span in reversed(spans):
        below, kind, place = subtrees.pop(span.id, _Below()), kinds[span.id], f"span {span.id}"
        answers = not conventions.is_embedding(span)
        usage = conventions.usage(span.attributes)
        tokens = tokens_in(usage, IN_SPANS, gaps, place, answers=answers)
        is_model_call = (
            kind in (Kind.AGENT, Kind.OTHER) and not below.models and not below.has_tokens
        )
        is_model_call = is_model_call and has_usage(usage, IN_SPANS)
        if is_model_call and kind is Kind.AGENT:
            gaps.add("Usage with no model span below it counts as one model call", place)
        if is_model_call or (kind is Kind.MODEL and not below.direct):
            call = calls[span.id] = SpanCall(span, Kind.MODEL, span.attributes, span.error, tokens)
            below.take(_Below(tokens is not None, 1, call, 1, call))
        elif kind is Kind.MODEL and below.direct and below.direct_models == 1:
            call = below.direct
            call.attributes = {**span.attributes, **call.attributes}
            if call.tokens is None and tokens is not None:
                call.tokens, below.has_tokens = tokens, True
        elif tokens is not None and not below.has_tokens:
            if below.models > 1:
                gaps.add("Several calls have only a total of tokens, counted at the last", place)
            if payer := below.latest or calls.get(span.id):
                payer.tokens, below.has_tokens = tokens, True
        if kind is Kind.TOOL:
            below.direct, below.direct_models = None, 0
        subtrees.setdefault(span.parent, _Below()).take(below)
    return sorted(set(calls.values()), key=lambda call: start_order(call.span))


def _tool_calls(spans: Sequence[Span], kinds: Mapping[str, Kind]) -> dict[str, SpanCall]:
    """By span id. A client's span and the server's span inside it give the same call."""
    calls: dict[str, SpanCall] = {}
    enclosing: dict[str | None, SpanCall | None] = {}
    repeated: set[str] = set()
    for span in spans:
        outer = enclosing.get(span.parent)
        if kinds[span.id] is Kind.TOOL:
            inner = SpanCall(span, Kind.TOOL, span.attributes, span.error)
            # A second such span beside the first is a retry, which is a call of its own.
            if outer and outer.span.id not in repeated and is_same_tool_call(outer, inner):
                repeated.add(outer.span.id)
                outer.absorb(inner)
            else:
                outer = inner
            calls[span.id] = outer
        enclosing[span.id] = outer if kinds[span.id] in (Kind.TOOL, Kind.OTHER) else None
    return calls


def is_same_tool_call(one: SpanCall, other: SpanCall) -> bool:
    """Whether they agree in all that both report."""
    pairs = zip(_identity(one), _identity(other), strict=True)
    return all(NOT_REPORTED in pair or pair[0] == pair[1] for pair in pairs)


def _identity(call: SpanCall) -> tuple[Any, ...]:
    arguments = call.arguments()
    return (
        conventions.tool_name(call.span),
        conventions.tool_call_id(call.attributes) or NOT_REPORTED,
        conventions.tool_arguments(call.attributes) if arguments is None else arguments,
    )
