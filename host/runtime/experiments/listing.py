"""Listing a tenant's experiments."""

import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from affidavit.actors.mail.store_messages import Stored
from affidavit.contracts.experiments.report import ExperimentEntry
from affidavit.contracts.limits import checked_count, moment
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import read_event
from affidavit.contracts.summaries.listings import Selection
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Mode
from affidavit.runtime.experiments.definitions import Definition
from affidavit.runtime.reader import Reader
from affidavit.storage.protocols import ERASED

_IDS_A_PAGE = 5_000
_MOST_READ = 100
_SAMPLE_ID = re.compile(r"(.+)\.(?:[0-9]+\.b?[0-9]+|again\.[^.]+)")


async def experiments(reader: Reader, limit: int, before: str | None) -> list[ExperimentEntry]:
    checked_count("limit", limit, least=0)
    found: list[Stored] = []
    start = before and reader.checked_id(before)
    async with aclosing(_candidates(reader, start)) as batches:
        async for ids in batches:
            found += filter(_defined, await reader.still_stored(ids))
            if len(found) >= limit:
                break
    listed = [(stored, defined) for stored in found[:limit] if (defined := _defined(stored))]
    payloads = await reader.payloads(defined.definition for _, defined in listed)
    return [_entry(stored, payloads[defined.definition]) for stored, defined in listed]


async def _candidates(reader: Reader, before: str | None) -> AsyncGenerator[list[str], None]:
    """Samples share their experiment's mode. Their ids give them away, so none is read."""
    wanted, known = Selection(modes=(Mode.EXPERIMENT.value,)), dict[str, bool]()
    while ids := await reader.ids(wanted, before=before, limit=_IDS_A_PAGE):
        owners = {name: match[1] for name in ids if (match := _SAMPLE_ID.fullmatch(name))}
        known |= await _which_are_experiments(reader, set(owners.values()) - known.keys())
        others = [name for name in ids if not known.get(owners.get(name, ""))]
        for start in range(0, len(others), _MOST_READ):
            yield others[start : start + _MOST_READ]
        if len(ids) < _IDS_A_PAGE:
            return
        before = ids[-1]


async def _which_are_experiments(reader: Reader, names: Iterable[str]) -> dict[str, bool]:
    stored = await reader.stored_runs(names := list(names))
    return {name: bool(_defined(each)) for name, each in zip(names, stored, strict=True)}


def _defined(stored: Stored) -> e.ExperimentDefined | None:
    entries = (entry for entry in stored.entries if entry.kind == e.ExperimentDefined.kind)
    return next((v for v in map(read_event, entries) if isinstance(v, e.ExperimentDefined)), None)


def _entry(stored: Stored, data: bytes) -> ExperimentEntry:
    first = stored.entries[0]
    started = read_event(first)
    definition: Definition | None = None if data == ERASED else structure(loads(data), Definition)
    return ExperimentEntry(
        id=first.run_id,
        flow=started.flow.name if isinstance(started, e.RunStarted) else "",
        started_at=moment(first.at_us),
        runs=len(definition.run_ids) if definition else None,
        has_baseline=bool(definition and definition.baseline),
    )
