"""Which spans are calls. Nested spans report one call, and its tokens, several times over."""

from collections.abc import Mapping, Sequence

from attrs import define

from affidavit.observing.formats import conventions
from affidavit.observing.formats.conventions import Kind
from affidavit.observing.formats.spans import Fields, Span
from affidavit.observing.formats.usage import IN_SPANS, has_usage, tokens_in
from affidavit.observing.gaps import Gaps
from affidavit.observing.reported import NOT_REPORTED


@define(eq=False)
class Counted:
    """A call, with what the other spans that report it add."""

    span: Span
    kind: Kind
    attributes: Fields
    error: str | None
    tokens: int | None = None


@define
class _Below:
    """What a span's descendants hold."""

    has_tokens: bool = False
    models: int = 0
    latest: Counted | None = None
    """The model call that started last."""
    direct_models: int = 0
    direct: Counted | None = None
    """Model calls that aren't inside a tool, and so may be the span's own call over again."""

    def take(self, other: "_Below") -> None:
        self.has_tokens |= other.has_tokens
        self.models += other.models
        self.direct_models += other.direct_models
        self.direct = self.direct or other.direct
        if other.latest and (not self.latest or order(other.latest.span) > order(self.latest.span)):
            self.latest = other.latest


def order(span: Span) -> tuple[float, str]:
    """Exporters list spans in any order."""
    return span.started_at.timestamp() if span.started_at else float("inf"), span.id


def counted_calls(spans: Sequence[Span], kinds: Mapping[str, Kind], gaps: Gaps) -> list[Counted]:
    """`spans` has parents before their children."""
    calls = _tool_calls(spans, kinds)
    subtrees: dict[str | None, _Below] = {}
    for span in reversed(spans):
        below, kind, place = subtrees.pop(span.id, _Below()), kinds[span.id], f"span {span.id}"
        answers = not conventions.is_embedding(span)
        tokens = tokens_in(span.attributes, IN_SPANS, gaps, place, answers=answers)
        stands_in = kind in (Kind.AGENT, Kind.OTHER) and not below.models and not below.has_tokens
        stands_in = stands_in and has_usage(span.attributes, IN_SPANS)
        if stands_in and kind is Kind.AGENT:
            gaps.add("Usage with no model span below it counts as one model call", place)
        if stands_in or (kind is Kind.MODEL and not below.direct):
            call = calls[span.id] = Counted(span, Kind.MODEL, span.attributes, span.error, tokens)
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
    return sorted(set(calls.values()), key=lambda call: order(call.span))


def _tool_calls(spans: Sequence[Span], kinds: Mapping[str, Kind]) -> dict[str, Counted]:
    """By span id. A client's span and the server's span inside it give the same call."""
    calls: dict[str, Counted] = {}
    enclosing: dict[str | None, Counted | None] = {}
    repeated: set[str] = set()
    for span in spans:
        outer = enclosing.get(span.parent)
        if kinds[span.id] is Kind.TOOL:
            # A second such span beside the first is a retry, which is a call of its own.
            if outer and outer.span.id not in repeated and _is_same_call(outer, span):
                repeated.add(outer.span.id)
                outer.attributes = {**span.attributes, **outer.attributes}
                outer.error = outer.error or span.error
            else:
                outer = Counted(span, Kind.TOOL, span.attributes, span.error)
            calls[span.id] = outer
        enclosing[span.id] = outer if kinds[span.id] in (Kind.TOOL, Kind.OTHER) else None
    return calls


def _is_same_call(outer: Counted, inner: Span) -> bool:
    pairs = (
        (read(outer.attributes), read(inner.attributes))
        for read in (conventions.tool_call_id, conventions.tool_arguments)
    )
    return conventions.tool_name(outer.span) == conventions.tool_name(inner) and all(
        NOT_REPORTED in pair or pair[0] == pair[1] for pair in pairs
    )
