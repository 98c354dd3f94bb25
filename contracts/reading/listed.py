"""What a listing shows of the texts in its runs, which format 1 stored at any length."""

from collections.abc import Iterable

from affidavit.contracts.payloads import Ref
from affidavit.contracts.reading.cutting import MOST_CHARACTERS, cut
from affidavit.contracts.reading.details import read_object
from affidavit.contracts.record.state import Record
from affidavit.contracts.values.jsontext import dumps

LARGEST_LISTED_BYTES = 2**20
"""Above any message and traceback that were cut, however their characters are escaped."""


def text_refs(records: Iterable[Record]) -> set[Ref]:
    """Their errors, reasons and warnings, but for any whose bytes are also a value."""
    texts, values = set[Ref | None](), set[Ref | None]()
    for record in records:
        stops = [record.divergence, *(flow.stop for flow in record.flows.values())]
        texts |= {stop.detail for stop in stops if stop}
        texts |= {found.reason for findings in record.findings.values() for found in findings}
        texts |= {warning.detail for warning in record.warnings}
        values |= {step.output for step in record.steps.values()}
        for call in (request.call for request in record.pending if request.call):
            texts.add(asked.error if (asked := record.calls.get(call.id)) else None)
            values |= {call.arguments, call.bound}
    return {ref for ref in texts - values if ref}


def listed_text(data: bytes) -> bytes:
    if len(data) <= MOST_CHARACTERS:
        return data
    fields = read_object(data)
    return dumps({key: cut(fields[key]) for key in ("message", "traceback") if fields.get(key)})


def unread_text(size_bytes: int) -> bytes:
    message = f"[{size_bytes:,} bytes cut from this listing: read the run by its id to see them]"
    return dumps({"message": message})
