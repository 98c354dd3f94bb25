"""A file of traces or transcripts as observations. Its content, not its name, tells which."""

import os
from collections.abc import Iterator
from typing import Any

from affidavit.contracts.limits import Limits, checked_limits
from affidavit.contracts.refusals import Refusal
from affidavit.flows.documents import json_lines, read_file
from affidavit.importers.fields import located
from affidavit.importers.observations import Observation, invalid
from affidavit.importers.spans import Span, spans_in
from affidavit.importers.traces import read_trace
from affidavit.importers.transcripts import MESSAGE_KEYS, read_conversation


def read_observations(
    file: str | os.PathLike[str], *, limits: Limits | None = None
) -> list[Observation]:
    """One for each conversation, in order, then one for each trace. Any fault refuses them all."""
    name = os.fspath(file)
    observations: list[Observation] = []
    traces: dict[str, list[Span]] = {}
    for place, record in _records(name, checked_limits(limits)):
        with located(place):
            if _is_conversation(record):
                observations.append(read_conversation(record, place))
            elif (spans := spans_in(record)) is not None:
                # A collector spreads one trace over many lines.
                for span in spans:
                    traces.setdefault(span.trace, []).append(span)
            else:
                raise _unrecognised(record)
    for trace, spans in traces.items():
        with located(place := f"{name}, trace {trace}"):
            observations.append(read_trace(spans, place))
    if not observations:
        raise invalid(f"{name} holds no spans and no messages, so there is nothing to observe.")
    return observations


def _records(name: str, limits: Limits) -> Iterator[tuple[str, Any]]:
    code = "observation.invalid"
    documents = list(json_lines(name, read_file(name, limits, code), code))
    if documents and _is_message(documents[0][1]):
        yield name, [document for _, document in documents]
        return
    for place, document in documents:
        if isinstance(document, list) and not _is_conversation(document):
            yield from ((f"{place}, item {n}", item) for n, item in enumerate(document, start=1))
        else:
            yield place, document


def _is_message(record: object) -> bool:
    return isinstance(record, dict) and "role" in record and not _is_conversation(record)


def _is_conversation(record: object) -> bool:
    if isinstance(record, list):
        return any(map(_is_message, record))
    return isinstance(record, dict) and any(key in record for key in MESSAGE_KEYS)


def _unrecognised(record: object) -> Refusal:
    keys = f" Its keys are {list(record)!r:.120}." if isinstance(record, dict) else ""
    return invalid(
        f"This is neither a trace nor a conversation.{keys} Expected 'resourceSpans' (OTLP), "
        "'batches' (Tempo), 'data' with 'spans' (Jaeger), 'messages', 'traj' or a list of messages."
    )
