"""A file of traces or transcripts as observations. Its content, not its name, tells which."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from affidavit.contracts.refusals import Refusal
from affidavit.observing.formats.shapes import located, unique_keys
from affidavit.observing.formats.spans import Span, spans_in
from affidavit.observing.formats.traces import read_trace
from affidavit.observing.formats.transcripts import MESSAGE_KEYS, read_conversation
from affidavit.observing.reported import Observation, invalid

MAX_FILE_BYTES = 128 * 2**20

_NOT_SPACE = re.compile(r"\S")


def read_observations(file: str | os.PathLike[str]) -> list[Observation]:
    """One for each conversation, in order, then one for each trace. Any fault refuses them all."""
    name = os.fspath(file)
    observations: list[Observation] = []
    traces: dict[str, list[Span]] = {}
    for place, record in _records(name, _text(name)):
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


def _text(name: str) -> str:
    try:
        with open(name, "rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise invalid(f"Can't read {name}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 2**20} MiB"
        raise Refusal("observation.limit", f"{name} is larger than the limit of {limit}. Split it.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise invalid(
            f"{name}, line {line}: This is not UTF-8 text. Save it as UTF-8, uncompressed."
        ) from None


def _documents(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place. A JSON file is JSON Lines with one long line."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start, place = found.start(), f"{name}, line {line}"
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            cut = "" if text[error.pos :].strip() else " The file seems to be cut short."
            raise invalid(f"{place}: This is not valid JSON: {cause}.{cut}") from None
        except ValueError as error:
            raise invalid(f"{place}: This JSON can't be read: {error}.") from None
        except RecursionError:
            raise invalid(f"{place}: This JSON is nested too deeply to read.") from None
        yield place, document


def _records(name: str, text: str) -> Iterator[tuple[str, Any]]:
    documents = list(_documents(name, text))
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
