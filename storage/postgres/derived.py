"""The rows that follow from some events, in the form that the function `add_rows` takes.

The rules are those of `contracts`. Only a run's owner adds to it, so that host can work them out
from what it remembers, before it knows where the commit will stand. Until then, the position of the
commit's nth event is -n.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias

from affidavit.contracts.names import MAX_NAME_LENGTH, RunKey
from affidavit.contracts.quotas.rules import Standing, period_around
from affidavit.contracts.quotas.tally import KINDS as TALLIED_KINDS
from affidavit.contracts.quotas.tally import Charge, Meter, Tally
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import (
    OPEN_REQUESTS,
    OPEN_RUNS,
    SESSION_APPENDS,
    OpenRequest,
    OpenRun,
    read_field,
    run_start,
)
from affidavit.contracts.summaries.charges import (
    AMOUNTS,
    charged,
)
from affidavit.contracts.summaries.charges import KINDS as CHARGED_KINDS
from affidavit.contracts.summaries.charges import Charge as Spent
from affidavit.contracts.values.converter import unstructure
from affidavit.contracts.values.jsontext import dumps_text, loads
from affidavit.contracts.vocabulary import Period
from affidavit.storage.maintenance import ERASED_KIND

Made: TypeAlias = defaultdict[str, list[Any]]
_STARTED, _SEALED, _INTENT = e.RunStarted.kind, e.RunSealed.kind, e.CallIntent.kind
_OF_OPEN_RUNS = OPEN_RUNS.kinds | OPEN_REQUESTS.kinds | CHARGED_KINDS | {_SEALED}
MOST_UNCHARGED = 32
"""A run's spending is written at a pause, at its seal, and after so many events that change it."""
_UNSETTLED_BYTES = 100
"""About what one call takes. Those are written each time, so a run with many waits for longer."""
_QUOTA_CHANGES = (e.QuotaSet.kind, e.QuotaRemoved.kind)
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


class RunRows(NamedTuple):
    """What the derived tables hold of one open run."""

    run: OpenRun | None = None
    host: int | None = None
    charged: int = 0
    unsettled: str | None = None
    uncharged: tuple[Entry, ...] = ()
    """Its entries past the seq `charged` that change its spending. A paused run has none."""
    requests: tuple[OpenRequest, ...] = ()
    charges: tuple[Charge, ...] = ()
    start: Entry | None = None
    """Kept only while its tenant has quotas."""

    def placed(self, base: int) -> "RunRows":
        def at(position: Any) -> Any:
            return base - position if position is not None and position < 0 else position

        run = self.run and self.run._replace(
            position=at(self.run.position), queued=at(self.run.queued), started=at(self.run.started)
        )
        requests = tuple(each._replace(position=at(each.position)) for each in self.requests)
        return self._replace(run=run, requests=requests)


_NO_ROWS = RunRows()


def is_run(entry: Entry) -> bool:
    """Whether it is a run's, and not of a chain of the store's own."""
    return entry.run_id[0] != "~"


def unknown_runs(
    entries: Iterable[Entry], known: Mapping[RunKey, RunRows], with_quotas: set[str]
) -> set[RunKey]:
    """The runs that `known` must have, or have more of, before `derive` is given these."""
    missing, new = set(), set()
    for entry in entries:
        if entry.seq == 1:
            new.add(entry[:2])
        elif (rows := known.get(entry[:2])) is None or (
            rows.start is None and entry.kind == _INTENT and entry.tenant in with_quotas
        ):
            missing.add(entry[:2])
    return {key for key in missing - new if key[1][0] != "~"}


def derive(
    entries: Sequence[Entry],
    known: Mapping[RunKey, RunRows],
    host: int | None,
    quotas: Sequence[tuple[str, Standing]] | None,
) -> tuple[Made, dict[RunKey, RunRows]]:
    """Also gives the new rows of each run that changes. With no `quotas`, it leaves those out."""
    made: Made = defaultdict(list)
    after: dict[RunKey, RunRows] = {}
    changes_quotas = False
    for number, entry in enumerate(entries, 1):
        if (kind := entry.kind) in _OF_OPEN_RUNS:
            rows = after.get(key := entry[:2]) or known.get(key, _NO_ROWS)
            after[key] = _open_run_after(made, rows, -number, entry, host)
        elif rule := _RULES.get(kind):
            rule(made, -number, entry)
        elif kind in _QUOTA_CHANGES:
            changes_quotas = True
    for key, rows in after.items():
        _note_changes(made, key, known.get(key, _NO_ROWS), rows)
    if quotas is not None and (quotas or changes_quotas):
        _tally(made, entries, known, after, quotas)
    return made, after


def as_json(made: Mapping[str, Sequence[Any]]) -> str | None:
    filled = {table: rows for table, rows in made.items() if rows}
    return json_text(filled) if filled else None


def json_text(value: object) -> str:
    text = dumps_text(value)
    return _NUL.sub(r"\1\\ufffd", text) if "\\u0000" in text else text  # jsonb can't hold one.


def _open_run_after(
    made: Made, rows: RunRows, position: int, entry: Entry, host: int | None
) -> RunRows:
    kind = entry.kind
    if kind == _SEALED:
        if rows.run is not None:
            status = read_field(entry, str, "status")
            _charge(made, rows, {"sealed": position, "sealed_us": entry.at_us, "status": status})
        return RunRows(charges=rows.charges, start=rows.start)
    if kind in OPEN_REQUESTS.kinds:
        rows = rows._replace(requests=OPEN_REQUESTS.after(rows.requests, position, entry))
    if kind in OPEN_RUNS.kinds:
        rows = _run_after(made, rows, position, entry, host)
    if rows.run is None:
        return rows
    if kind in CHARGED_KINDS:
        rows = rows._replace(uncharged=(*rows.uncharged, entry))
    most = 1 if rows.run and rows.run.paused else _most_uncharged(rows.unsettled)
    if len(rows.uncharged) < most:
        return rows
    return rows._replace(charged=entry.seq, unsettled=_charge(made, rows, {}), uncharged=())


def _most_uncharged(unsettled: str | None) -> int:
    return MOST_UNCHARGED + len(unsettled or "") // _UNSETTLED_BYTES


def _run_after(made: Made, rows: RunRows, position: int, entry: Entry, host: int | None) -> RunRows:
    if not (found := OPEN_RUNS.after((rows.run,) if rows.run else (), position, entry)):
        return rows
    if entry.kind == _STARTED:
        start, tenant = run_start(entry), entry.tenant
        place = {"tenant": tenant, "run_id": entry.run_id, "position": position}
        made["runs"].append({**place, **start._asdict(), "at_us": entry.at_us})
        names = [(True, start.flow or ""), *((False, key) for key in start.labels)]
        made["names"] += [(tenant, *name) for name in names if 0 < len(name[1]) <= MAX_NAME_LENGTH]
    runner = host if entry.kind in (_STARTED, e.RunResumed.kind) else rows.host
    return rows._replace(run=found[0], host=None if entry.kind == e.RunPaused.kind else runner)


def _charge(made: Made, rows: RunRows, changes: dict[str, Any]) -> str | None:
    """Add what is uncharged, with other `changes` to the row in `runs`. Gives the `unsettled`."""
    run = rows.run
    assert run is not None
    charges, unsettled = charged(rows.unsettled, rows.uncharged)
    if charges:
        made["run_charges"] += charge_rows(
            run.tenant, run.started, run.flow, run.mode or "", charges
        )
        changes |= _totals(charges)
    if changes:
        made["run_changes"].append({"tenant": run.tenant, "position": run.started, **changes})
    return unsettled


def charge_rows(
    tenant: str, started: int | None, flow: str | None, mode: str | None, charges: Iterable[Spent]
) -> list[dict[str, Any]]:
    """For `run_charges`."""
    groups: dict[tuple[str, str | None, int | None], list[Spent]] = {}
    for charge in charges:
        groups.setdefault((charge.tool, charge.model, charge.unread), []).append(charge)
    rows = []
    for (tool, model, unread), group in groups.items():
        row = {"tenant": tenant, "started": started, "flow": flow, "mode": mode, **_totals(group)}
        row |= {"tool": tool, "model": model} | ({} if unread is None else {"unread": unread})
        if row["first_us"] != row["last_us"]:
            tries = (",".join(map(str, (each.sent_us, *each[3:8]))) for each in group)
            row["tries"] = f"[[{'],['.join(tries)}]]"
        rows.append(row)
    return rows


def _totals(charges: Sequence[Spent]) -> dict[str, Any]:
    """Amounts go as text, since they may pass 64 bits. Estimates are left out if there are none."""
    times, _, _, *amounts, _ = zip(*charges, strict=True)
    sums = dict(zip(AMOUNTS, map(sum, amounts), strict=True))
    stated = {name: str(n) for name, n in sums.items() if n or not name.startswith("estimated")}
    return {"first_us": min(times), "last_us": max(times), **stated}


def _note_changes(made: Made, key: RunKey, before: RunRows, after: RunRows) -> None:
    if before[:4] != after[:4]:
        if before.run:
            made["old_open_runs"].append(key)
        if after.run:
            row = {"host": after.host, "charged": after.charged, "unsettled": after.unsettled}
            made["open_runs"].append(after.run._asdict() | row)
    if before.requests != after.requests:
        old, new = set(before.requests), set(after.requests)
        made["old_open_requests"] += [request.position for request in old - new]
        made["open_requests"] += [request._asdict() for request in new - old]


def link_target(kind: str, source: str) -> str:
    """A hash, since an artifact's id may be too long for an index."""
    return sha256(f"{kind}\n{source}".encode()).hexdigest()[:32]


def _linked(made: Made, position: int, entry: Entry) -> None:
    target = link_target(entry.kind, read_field(entry, str, "source") or "")
    row = {"tenant": entry.tenant, "run_id": entry.run_id, "position": position, "target": target}
    made["links"].append(row)


def _appended(made: Made, position: int, entry: Entry) -> None:
    made["session_appends"] += [row._asdict() for row in SESSION_APPENDS.after((), position, entry)]


def _signalled(made: Made, position: int, entry: Entry) -> None:
    row = {key: read_field(entry, str, key) or "" for key in ("id", "session", "name")}
    made["session_signals"].append({**row, "tenant": entry.tenant, "position": position})


def _received(made: Made, _: int, entry: Entry) -> None:
    made["past_signals"].append((entry.tenant, read_field(entry, str, "id") or ""))


def _secret_used(made: Made, _: int, entry: Entry) -> None:
    made["secrets"] += filter(None, [read_field(entry, str, "name")])


def _key_event(made: Made, position: int, entry: Entry) -> None:
    if key := read_field(entry, str, "key"):
        row = {"tenant": entry.tenant, "key": key, "position": position, "run_id": entry.run_id}
        made["key_events"].append({**row, "kind": entry.kind, "body": entry.body})


def _erased(made: Made, _: int, entry: Entry) -> None:
    body, tenant = loads(entry.body), entry.tenant
    dropped_us = entry.at_us if "archive" in body else None
    made["erased_runs"] += [
        {"tenant": tenant, "run_id": run_id, "dropped_us": dropped_us} for run_id in body["runs"]
    ]
    made["secrets"] += body.get("secrets", ())
    made["past_signals"] += [(tenant, signal) for signal in body.get("signals", ())]
    made["session_removals"] += [{**each, "tenant": tenant} for each in body.get("appends", ())]


_RULES: dict[str, Callable[[Made, int, Entry], None]] = {
    e.Cited.kind: _linked,
    e.Replays.kind: _linked,
    e.SessionAppended.kind: _appended,
    e.SessionSignalled.kind: _signalled,
    e.SessionReceived.kind: _received,
    e.SecretUsed.kind: _secret_used,
    e.KeyClaimed.kind: _key_event,
    e.KeyChanged.kind: _key_event,
    ERASED_KIND: _erased,
}


def _tally(
    made: Made,
    entries: Sequence[Entry],
    known: Mapping[RunKey, RunRows],
    after: dict[RunKey, RunRows],
    quotas: Sequence[tuple[str, Standing]],
) -> None:
    changed = {entry.tenant for entry in entries if entry.kind in _QUOTA_CHANGES}
    tenants = changed | {tenant for tenant, _ in quotas}
    entries = [entry for entry in entries if entry.kind in TALLIED_KINDS and entry[0] in tenants]
    before = {entry[:2]: known.get(entry[:2], _NO_ROWS) for entry in entries if is_run(entry)}
    starts = {key: rows.start for key, rows in before.items() if rows.start}
    tally = Tally(quotas, [charge for rows in before.values() for charge in rows.charges])
    for entry in (*starts.values(), *entries):
        tally.note(entry)
    starts |= {entry[:2]: entry for entry in entries if entry.kind == _STARTED}
    for key, rows in before.items():
        charges = tuple(filter(tally.meters_of, tally.charges.get(key, {}).values()))
        after[key] = after.get(key, rows)._replace(charges=charges, start=starts.get(key))
        made["old_quota_charges"] += [each[:3] for each in rows.charges if each not in charges]
        made["quota_charges"] += [charge_row(each) for each in charges if each not in rows.charges]
    made["quota_use"] += use_rows(tally.use.items())
    for tenant in changed:
        made["old_quotas"].append(tenant)
        made["quotas"] += [quota_row(tenant, q) for q in tally.quotas.get(tenant, {}).values()]


def quota_row(tenant: str, quota: Standing) -> dict[str, object]:
    terms = dumps_text(unstructure(quota.terms))
    return {"tenant": tenant, **dict(zip(quota._fields, quota[:3], strict=False)), "terms": terms}


def charge_row(charge: Charge) -> dict[str, object]:
    amounts = {"tokens": str(charge.tokens), "usd": str(charge.usd)}
    return {**charge._asdict(), **amounts, "drawn_on": dumps_text(charge.drawn_on)}


def use_rows(use: Iterable[tuple[Meter, Sequence[int]]]) -> Iterator[dict[str, object]]:
    """Each meter comes with what to add to its counts, and the time of its latest intent."""
    sums: dict[tuple[str, str, int, int], list[int]] = defaultdict(lambda: [0, 0, 0])
    for (quota, value, _), (*counts, at_us) in use:
        for period in (*Period, None) if any(counts) else ():
            total = sums[quota, value, *period_around(period, at_us)]
            total[:] = map(sum, zip(total, counts, strict=True))
    return (use_row(place, total) for place, total in sums.items())


def use_row(place: tuple[str, str, int, int], counts: Sequence[int | None]) -> dict[str, object]:
    amounts = [None if count is None else str(count) for count in counts]
    columns = "quota", "value", "start_us", "end_us", "calls", "tokens", "usd"
    return dict(zip(columns, (*place, *amounts), strict=True))
