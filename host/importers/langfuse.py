"""Langfuse's observations as spans, with the attributes that its SDKs send.

Its API and its downloads spell keys in camel case, and its exports to blob storage in snake case.
"""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields, as_text, decoded, iso_time, located, member, objects
from affidavit.importers.observations import invalid
from affidavit.importers.span_events import with_events
from affidavit.importers.spans import Span, checked_id, parent_id

_OWN_METADATA = ("attributes", "resourceAttributes", "scope")


def langfuse_spans(document: Any) -> list[Span] | None:
    """`None` if it isn't Langfuse's."""
    match document:
        case {"observations": [str(), *_]}:
            raise _only_a_trace()
        case {"trace": dict(trace), "observations": list(rows)}:
            return list(_trace(trace, rows or trace.get("observations")))
        case {"trace": {"observations": list()} as trace}:
            return langfuse_spans(trace)
        case {"id": _, "timestamp": _, "observations": list(rows)}:
            return list(_trace(document, rows))
        case {"data": [first, *_] as rows} | {"observations": [first, *_] as rows} if _is_row(
            first
        ):
            return list(_rows("observations" if "observations" in document else "data", rows))
        case {"data": [{"timestamp": _, "observations": _}, *_] as traces}:
            return [span for t in objects("data", traces) for span in _listed_trace(t)]
        case dict() if _is_row(document):
            return [_span(document)]
        case {"id": _, "timestamp": _, "bookmarked": _}:
            raise _only_a_trace()
    return None


def _only_a_trace() -> Exception:
    return invalid(
        "This Langfuse trace comes without its observations, which hold its calls. Export the "
        "observations, or download the trace from its own page."
    )


def _listed_trace(trace: Fields) -> list[Span]:
    if (spans := langfuse_spans(trace)) is None:
        raise _only_a_trace()
    return spans


def _is_row(row: object) -> bool:
    if not isinstance(row, dict):
        return False
    kind = row.get("type")
    is_typed = isinstance(kind, str) and kind.isupper()
    return is_typed and not row.keys().isdisjoint(("traceId", "trace_id")) and "id" in row


def _trace(trace: Fields, rows: object) -> Iterator[Span]:
    """Older SDKs make no observation for the trace itself, and put its output on the trace."""
    key = checked_id("'id'", trace.get("id"))
    said = {"input": trace.get("input"), "output": trace.get("output")}
    said["metadata"] = {"trace": trace.get("metadata")}  # Its attributes are its root's.
    root = _span({**said, "id": "trace", "traceId": key, "startTime": trace.get("timestamp")})
    spans = list(_rows("observations", rows))
    if not spans:
        raise _only_a_trace()
    yield evolve(root, descendants=0)
    parent = None if said["output"] in (None, "") else root.id
    for span in spans:
        yield evolve(span, parent=span.parent or parent, descendants=0, needs_parent=False)


def _rows(key: str, rows: object) -> Iterator[Span]:
    for index, row in enumerate(objects(key, rows)):
        with located(f"{key}[{index}]"):
            span = _span(row)
        yield span


def _span(given: Fields) -> Span:
    # Exports to blob storage have an empty text for what is missing.
    row = {key.replace("_", "").lower(): value for key, value in given.items() if value != ""}
    metadata = unquoted(row.get("metadata"))
    metadata = metadata if isinstance(metadata, dict) else {}
    sent = _section(metadata, "attributes")
    kept = {
        "type": as_text(row.get("type", "span")).lower(),
        "input": decoded(row.get("input")),
        "output": decoded(row.get("output")) if row.get("output") is not None else _asked(row),
        "model.name": row.get("model") or row.get("providedmodelname"),
        "usage_details": _usage(row),
        "metadata": {k: v for k, v in metadata.items() if k.split(".")[0] not in _OWN_METADATA},
    }
    attributes = sent | {f"langfuse.observation.{key}": value for key, value in kept.items()}
    parent = parent_id(row.get("parentobservationid"))
    marks = (row.get("isrootobservation"), sent.get("langfuse.internal.is_app_root"))
    is_root = not parent or True in marks or "true" in marks
    has_failed = row.get("level") == "ERROR"
    return Span(
        trace=checked_id("'traceId'", row.get("traceid")),
        id=checked_id("'id'", row.get("id")),
        parent=parent,
        name=as_text(row.get("name") or kept["type"]),
        attributes=with_events(attributes, []),
        error=as_text(row.get("statusmessage") or "Its level is ERROR.") if has_failed else None,
        started_at=iso_time(row.get("starttime")),
        ended_at=iso_time(row.get("endtime")),
        reporter=as_text(_section(metadata, "scope").get("name", "")),
        # A root alone is what a listing of traces gives.
        descendants=int(is_root and kept["type"] in ("span", "chain", "agent")),
        needs_parent=not is_root,
    )


def _section(metadata: Fields, name: str) -> Fields:
    """What an OpenTelemetry span came with is one object, its text, or keys with a prefix."""
    whole, prefix = unquoted(metadata.get(name)), f"{name}."
    spread = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    return spread | (whole if isinstance(whole, dict) else {})


def _asked(row: Fields) -> list[Fields] | None:
    """An export may leave out a generation's output, and still name the tools that it asks for."""
    names = row.get("toolcallnames")
    if not names or not isinstance(names, list):
        return None
    return [{"type": "tool_call", "name": name} for name in names]


def _usage(row: Fields) -> Any:
    if member(row, "usage", "unit") not in (None, "TOKENS"):
        return None
    total = member(row, "usage", "total") or row.get("totaltokens") or row.get("totalusage")
    return unquoted(row.get("usagedetails")) or {"total": total}
