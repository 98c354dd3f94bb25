"""A file of traces or transcripts as observations. Its content, not its name, tells which."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from affidavit.contracts.limits import Limits, checked_limits
from affidavit.contracts.refusals import Refusal
from affidavit.flows.documents import json_lines, read_file
from affidavit.importers.fields import as_text, located
from affidavit.importers.langfuse import langfuse_spans
from affidavit.importers.langsmith import is_run, langsmith_spans
from affidavit.importers.observations import Observation, invalid
from affidavit.importers.responses import is_response
from affidavit.importers.spans import Span, spans_in
from affidavit.importers.traces import read_traces
from affidavit.importers.transcripts import (
    is_conversation,
    is_entry,
    read_conversation,
    read_responses,
)


def read_observations(
    file: str | os.PathLike[str], *, limits: Limits | None = None
) -> list[Observation]:
    """One for each conversation, in order, then one for each trace. Any fault refuses them all."""
    name = os.fspath(file)
    conversations: list[tuple[str, Callable[[str], Observation]]] = []
    chains: dict[str, list[Any]] = {}
    """Responses that go on from one another, by the id of the last."""
    traces: dict[str, list[Span]] = {}
    for place, record in _records(name, checked_limits(limits)):
        with located(place):
            # A LangSmith run has `messages` too.
            if is_conversation(record) and not is_run(record):
                conversations.append((place, partial(read_conversation, record)))
            elif (spans := _spans_in(record)) is not None:
                # A collector spreads one trace over many lines.
                for span in spans:
                    traces.setdefault(span.trace, []).append(span)
            elif is_response(record):
                if not (chain := chains.pop(as_text(record.get("previous_response_id")), [])):
                    conversations.append((place, partial(read_responses, chain)))
                chain.append(record)
                if record.get("id"):
                    chains[as_text(record["id"])] = chain
            else:
                raise _unrecognised(record)
    observations = []
    for place, read in conversations:
        with located(place):
            observations.append(read(place))
    observations += read_traces(name, traces)
    if not observations:
        raise invalid(f"{name} holds no spans and no messages, so there is nothing to observe.")
    return observations


def _records(name: str, limits: Limits) -> Iterator[tuple[str, Any]]:
    code = "observation.invalid"
    documents = list(json_lines(name, read_file(name, limits, code), code))
    lines = [document for _, document in documents]
    with located(name):
        is_one = any(map(is_entry, lines)) and not any(map(_stands_alone, lines))
    if is_one:
        yield name, lines
        return
    for place, document in documents:
        if isinstance(document, list) and not is_conversation(document):
            yield from ((f"{place}, item {n}", item) for n, item in enumerate(document, start=1))
        else:
            yield place, document


def _stands_alone(line: object) -> bool:
    return is_conversation(line) or (not is_entry(line) and _spans_in(line) is not None)


def _spans_in(record: object) -> list[Span] | None:
    return langsmith_spans(record) or langfuse_spans(record) or spans_in(record)


def _unrecognised(record: object) -> Refusal:
    keys = f" Its keys are {list(record)!r:.120}." if isinstance(record, dict) else ""
    return invalid(
        f"This is neither a trace nor a conversation.{keys} Expected 'resourceSpans' (OTLP), "
        "'batches' (Tempo), 'data' with 'spans' (Jaeger), 'messages', 'traj', a list of messages, "
        "an OpenAI response, a coding agent's log, or an export from Langfuse or LangSmith."
    )
