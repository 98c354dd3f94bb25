"""The passages that retrieval steps returned, with the quotes that claims took from them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from affidavit.contracts.artifacts.records import Origin


def origins_of(
    retrievals: Iterable[tuple[str, object]], reasonings: Iterable[object]
) -> tuple[Origin, ...]:
    """From those steps' outputs as plain data. A retrieval's comes with its artifact's id."""
    quotes: dict[str, dict[str, None]] = {}
    for output in reasonings:
        for part in _objects_with(output, {"passage", "quote"}):
            quotes.setdefault(str(part["passage"]), {})[str(part["quote"])] = None
    return tuple(
        Origin(
            dataset=str(part["dataset"]),
            location=str(part["location"]),
            hash=str(part["hash"]),
            artifact_id=artifact_id,
            cited=str(part["hash"]) in quotes,
            text=str(part.get("text", "")),
            start=start if type(start := part.get("start")) is int else None,
            quotes=tuple(quotes.get(str(part["hash"]), ())),
        )
        for artifact_id, output in retrievals
        for part in _objects_with(output, {"dataset", "location", "hash"})
    )


def _objects_with(value: object, keys: set[str]) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict) and keys <= value.keys():
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects_with(inner, keys)
