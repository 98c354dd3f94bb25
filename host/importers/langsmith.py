"""LangSmith's runs as spans: from its API, its SDKs and its command line."""

from collections.abc import Iterator
from typing import Any

from affidavit.flows.documents import unquoted
from affidavit.importers.fields import Fields, as_text, iso_time, located, member, objects
from affidavit.importers.spans import Span, checked_id, parent_id

_USAGE = (
    (),
    ("token_usage",),
    ("outputs", "usage_metadata"),
    ("outputs", "llm_output", "token_usage"),
    ("extra", "metadata", "usage_metadata"),
)
"""Where a run may have its `total_tokens`. The server's own count is 0 where it has none."""


def is_run(record: Any) -> bool:
    match record:
        case {"run_type": str(), "start_time": _} if "id" in record or "run_id" in record:
            return "inputs" in record or not record.get("messages")
    return False


def langsmith_spans(document: object) -> list[Span] | None:
    """`None` if it isn't LangSmith's."""
    match document:
        case dict() if is_run(document):
            return list(_tree(document, None))
        case {"runs": [{"run_type": _}, *_] as runs}:
            return list(_trees("runs", runs, None))
    return None


def _trees(key: str, runs: object, above: Span | None) -> Iterator[Span]:
    for index, run in enumerate(objects(key, runs)):
        with located(f"{key}[{index}]"):
            spans = list(_tree(run, above))
        yield from spans


def _tree(run: Fields, above: Span | None) -> Iterator[Span]:
    yield (span := _span(run, above))
    yield from _trees("child_runs", run.get("child_runs"), span)


def _span(given: Fields, above: Span | None) -> Span:
    # A table of runs, saved as JSON, has its objects as text.
    run = {key: unquoted(value) for key, value in given.items()}
    key = checked_id("'id'", run.get("id") or run.get("run_id"))
    parent = parent_id(run.get("parent_run_id")) or (above.id if above else None)
    trace = run.get("trace_id") or (above.trace if above else None if parent else key)
    kind = run.get("run_type")
    metadata = member(run, "extra", "metadata") or run.get("custom_metadata")
    tokens = next(filter(None, (member(run, *path, "total_tokens") for path in _USAGE)), None)
    attributes = {
        "langsmith.span.kind": kind,
        # Inputs that were hidden are empty too.
        "input.value": run.get("inputs") or None,
        "output.value": _output(run.get("outputs")),
        "langsmith.metadata": [metadata, run.get("messages")],
    }
    if kind == "tool":
        attributes["gen_ai.tool.call.id"] = member(run, "extra", "tool_call_id")
    elif kind in ("llm", "embedding"):
        attributes["gen_ai.usage.total_tokens"] = tokens
        attributes["gen_ai.request.model"] = member(metadata, "ls_model_name")
    listed = (run.get("child_run_ids"), run.get("direct_child_run_ids"))
    # A chain's tokens are those below it. And a root alone is what a listing of traces gives.
    below = int(kind == "chain" and (bool(tokens) or not parent))
    error = given.get("error") or ("Its status is error." if run.get("status") == "error" else None)
    return Span(
        trace=checked_id("'trace_id'", trace),
        id=key,
        parent=parent,
        name=as_text(given.get("name", "")),
        attributes=attributes,
        error=as_text(error) if error else None,
        started_at=iso_time(run.get("start_time")),
        ended_at=iso_time(run.get("end_time")),
        descendants=max([below, *(len(ids) for ids in listed if isinstance(ids, list))]),
        needs_parent=True,
    )


def _output(outputs: Any) -> Any:
    """LangSmith puts anything that isn't an object under `output`."""
    match outputs:
        case {"output": inner} if len(outputs) == 1:
            return inner
    return outputs or None
