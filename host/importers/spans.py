"""Spans from the layouts of OTLP, Tempo and Jaeger, in one form."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from attrs import frozen

from affidavit.contracts.names import checked_name
from affidavit.importers.fields import Fields, an_object, as_text, located, member, objects, whole
from affidavit.importers.observations import EPOCH, invalid
from affidavit.importers.span_events import with_events

_LATEST_US = 2**64 // 1000


@frozen(kw_only=True)
class Span:
    trace: str
    id: str
    parent: str | None
    name: str
    attributes: Fields
    error: str | None
    started_at: datetime | None
    ended_at: datetime | None
    reporter: str = ""
    """The instrumentor that wrote it, where the file says."""
    has_dropped: bool = False
    """Whether its writer left out attributes or events, to keep within a limit."""
    descendants: int = 0
    """How many spans it says are below it, at least."""
    needs_parent: bool = False
    """Whether a whole export would have its parent. In OTLP that may be another service's."""


def spans_in(document: object) -> list[Span] | None:
    """`None` if it isn't a document of spans."""
    match document:
        case {"resourceSpans": batches}:
            return list(_otlp("resourceSpans", batches))
        case {"batches": batches}:
            return list(_otlp("batches", batches))
        case {"traceID": _, "spans": spans}:
            return list(_jaeger("spans", spans))
        case {"data": [{"spans": _}, *_] | [] as traces}:
            return [
                span
                for index, trace in enumerate(objects("data", traces))
                for span in _jaeger(f"data[{index}].spans", trace.get("spans"))
            ]
        case {"trace": {"resourceSpans": _} as inner} | {"result": {"resourceSpans": _} as inner}:
            return spans_in(inner)
    return None


def _otlp(key: str, batches: object) -> Iterator[Span]:
    for number, batch in enumerate(objects(key, batches)):
        # Tempo still writes the name that OTLP has dropped.
        name = "scopeSpans" if batch.get("scopeSpans") else "instrumentationLibrarySpans"
        scopes = f"{key}[{number}].{name}"
        for inner, scope in enumerate(objects(scopes, batch.get(name))):
            spans = f"{scopes}[{inner}].spans"
            reporter = member(scope.get("scope") or scope.get("instrumentationLibrary"), "name")
            for index, fields in enumerate(objects(spans, scope.get("spans"))):
                with located(f"{spans}[{index}]"):
                    span = _otlp_span(fields, as_text(reporter or ""))
                yield span


def _otlp_span(fields: Fields, reporter: str) -> Span:
    status = an_object("'status'", fields.get("status") or {})
    attributes = _attributes(fields.get("attributes"))
    given = objects("events", fields.get("events"))
    events = [{"event.name": e.get("name"), **_attributes(e.get("attributes"))} for e in given]
    dropped = [part.get("droppedAttributesCount") for part in (fields, *given)]
    error = None
    if status.get("code") in (2, "2", "STATUS_CODE_ERROR"):
        error = _error(status.get("message"), attributes, events)
    start, end = whole(fields.get("startTimeUnixNano")), whole(fields.get("endTimeUnixNano"))
    return Span(
        trace=checked_id("'traceId'", fields.get("traceId")),
        id=checked_id("'spanId'", fields.get("spanId")),
        parent=parent_id(fields.get("parentSpanId")),
        name=as_text(fields.get("name", "")),
        attributes=with_events(attributes, events),
        error=error,
        started_at=_moment(start and start // 1000),
        ended_at=_moment(end and end // 1000),
        reporter=reporter,
        has_dropped=any(map(whole, (*dropped, fields.get("droppedEventsCount")))),
    )


def _attributes(pairs: object) -> Fields:
    return {_key(pair): _value(pair.get("value")) for pair in objects("attributes", pairs)}


def _value(value: object) -> Any:
    match value:
        case {"arrayValue": dict(array)}:
            return [_value(item) for item in objects("values", array.get("values"))]
        case {"kvlistValue": dict(pairs)}:
            return _attributes(pairs.get("values"))
        case {"intValue": str(text)} if (number := whole(text.removeprefix("-"))) is not None:
            return -number if text.startswith("-") else number
        case dict() if len(value) <= 1:
            return next(iter(value.values()), None)
    return value


def _jaeger(key: str, spans: object) -> Iterator[Span]:
    for index, fields in enumerate(objects(key, spans)):
        with located(f"{key}[{index}]"):
            span = _jaeger_span(fields)
        yield span


def _jaeger_span(fields: Fields) -> Span:
    trace, tags = checked_id("'traceID'", fields.get("traceID")), _tags("tags", fields.get("tags"))
    logs = [_tags("fields", log.get("fields")) for log in objects("logs", fields.get("logs"))]
    events = [{"event.name": log.pop("event", None), **log} for log in logs]
    dropped = [part.get("otel.dropped_attributes_count") for part in (tags, *logs)]
    error = None
    if tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR":
        error = _error(tags.get("otel.status_description"), tags, events)
    parents = [
        reference.get("spanID")
        for reference in objects("references", fields.get("references"))
        if reference.get("refType", "CHILD_OF") == "CHILD_OF"
    ]
    start, length = whole(fields.get("startTime")), whole(fields.get("duration"))
    return Span(
        trace=trace,
        id=checked_id("'spanID'", fields.get("spanID")),
        parent=parent_id(parents[0] if parents else fields.get("parentSpanID")),
        name=as_text(fields.get("operationName", "")),
        attributes=with_events(tags, events),
        error=error,
        started_at=_moment(start),
        ended_at=_moment(start + length if start and length is not None else None),
        reporter=as_text(tags.get("otel.scope.name") or tags.get("otel.library.name") or ""),
        has_dropped=any(map(whole, (*dropped, tags.get("otel.dropped_events_count")))),
    )


def _tags(what: str, tags: object) -> Fields:
    return {_key(tag): tag.get("value") for tag in objects(what, tags)}


def _key(pair: Fields) -> str:
    if not isinstance(key := pair.get("key"), str):
        raise invalid("An attribute has no 'key'. Export the trace again.")
    return key


def checked_id(what: str, given: object) -> str:
    """Hex is the same in either case. Tempo's API gives base64, which isn't."""
    if given is None:
        raise invalid(f"The span has no {what}. Export the trace again.")
    text = checked_name(what, given)
    return text.lower() if set(text.lower()) <= set("0123456789abcdef") else text


def parent_id(given: object) -> str | None:
    if given is None or (isinstance(given, str) and not given.strip("0")):
        return None
    return checked_id("a parent's id", given)


def _moment(microseconds: int | None) -> datetime | None:
    if not microseconds or microseconds > _LATEST_US:
        return None
    return EPOCH + timedelta(microseconds=microseconds)


def _error(message: object, attributes: Fields, events: list[Fields]) -> str:
    raised = (event.get("exception.message") for event in reversed(events))
    causes = (message, *raised, attributes.get("error.type"))
    return next((as_text(cause) for cause in causes if cause), "The span reports an error.")
