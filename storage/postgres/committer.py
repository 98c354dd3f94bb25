"""Takes each commit to the database, in one statement, and finds out whether it was made."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate

import psycopg
from attrs import define

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Ref
from affidavit.contracts.quotas.rules import period_around
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.events import RunTaken
from affidavit.contracts.record.indexes import OpenRequest, OpenRun
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.summaries.charges import KINDS
from affidavit.storage.blobs import Blob, Deduplicator, Form
from affidavit.storage.entry_lines import members
from affidavit.storage.fleet import Ceilings, Draft
from affidavit.storage.local.tables.quotas import charge_from
from affidavit.storage.postgres import derived, failures, quotas
from affidavit.storage.postgres.derived import RunRows
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.lease import Lease
from affidavit.storage.postgres.link import Link, call_of
from affidavit.storage.postgres.owned import OwnedRuns
from affidavit.storage.postgres.queries import run_starts
from affidavit.storage.protocols import PayloadStore

_PARAMETERS = 17
_ADD = call_of("add_commit", _PARAMETERS)
_FORMATS = [0] * (_PARAMETERS - 2) + [1, 0]
"""Only the blobs' contents are binary."""
_BRIEF_SECONDS = 0.002
_BRIEF_BYTES = 64 << 10
_WEIGHT = 1 / 8
_MOST_BYTES = 128 << 20
"""Of blobs in one statement. The server takes no more than a gigabyte."""
_UNIQUE_VIOLATION = "23505"
_IS_MADE = "SELECT 1 FROM affidavit.events WHERE (tenant, run_id, seq, hash) = ($1, $2, $3, $4)"
_OF_RUNS = """
    SELECT {} FROM unnest($1::text[], $2::text[]) AS wanted(tenant, run_id)
    JOIN affidavit.{} USING (tenant, run_id)
"""
_OPEN_RUNS = _OF_RUNS.format(
    f"""{", ".join(OpenRun._fields)}, host, charged, unsettled, (
        SELECT json_agg(json_build_array(seq, at_us, kind, body, hash) ORDER BY seq)
        FROM affidavit.events
        WHERE NOT paused AND (tenant, run_id) = (open_runs.tenant, open_runs.run_id)
            AND seq > charged AND kind = ANY($3::text[])
    )""",
    "open_runs",
)


@define
class _Commit:
    entries: Sequence[Entry]
    values: list[bytes | None]
    rows: dict[RunKey, RunRows]
    started: Collection[RunKey]
    told: Collection[RunKey]
    released: Collection[RunKey]
    sent_at: float | None = None
    error: psycopg.Error | None = None
    """One that came while the event loop was waiting for the answer."""
    is_in_doubt: bool = False


class Committer:
    def __init__(self, link: Link, follower: Follower, lease: Lease, owned: OwnedRuns) -> None:
        self.external: PayloadStore | None = None
        self.undelivered: set[str] = set()
        """The tenants whose blobs this host has left waiting for the payload store."""
        self.last_us = 0
        """The time of the last entry that this host has committed."""
        self._link, self._follower, self._lease, self._owned = link, follower, lease, owned
        self._add = link.sql(_ADD).encode()
        self._known: dict[RunKey, RunRows] = {}
        self._deduplicator, self._erasures = Deduplicator(), 0
        self._begun: _Commit | None = None
        self._average_seconds = 2 * _BRIEF_SECONDS

    def commit_briefly(self, draft: Draft) -> bool:
        """Waking a thread, and being woken by it, takes as long as a nearby server does."""
        size = sum([len(entry.body) for entry in draft.entries])
        size += sum([len(payload.data) for _, payload in draft.payloads])
        is_quick = self._average_seconds < _BRIEF_SECONDS and size < _BRIEF_BYTES
        if not is_quick or not self._link.is_connected or self._follower.problem:
            return False
        if (self.external and draft.payloads) or self._unknown_runs(draft.entries):
            return False
        commit = self._begun = self._prepared(draft, self._blobs(draft), ())
        try:
            self._send(commit)
            answer = self._link.answer(_BRIEF_SECONDS)
        except psycopg.Error as error:
            commit.error, answer = error, None
        if answer is not None:
            self._begun = None
            self._made(commit, answer)
        return answer is not None

    def commit(self, draft: Draft) -> bool:
        is_made = False
        try:
            is_made = self._commit(draft)
        finally:
            if not is_made:  # It takes the draft's blobs for stored.
                self._deduplicator = Deduplicator()
        return is_made

    def _commit(self, draft: Draft) -> bool:
        commit, self._begun = self._begun, None
        if commit is None:
            self._load(self._unknown_runs(draft.entries))
            blobs, waiting = self._put_away(self._blobs(draft))
            while (count := _fitting(blobs)) < len(blobs):
                if not self._finish(self._prepared(Draft((), (), {}), blobs[:count], waiting)):
                    return False
                blobs = blobs[count:]
            commit = self._prepared(draft, blobs, waiting)
        return self._finish(commit)

    def forget(self, keys: Collection[RunKey]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def _finish(self, commit: _Commit) -> bool:
        is_made = self._link.retrying(lambda: self._try(commit))
        if not is_made or commit.is_in_doubt:
            self._follower.news.quotas_changed = True
            self._follower.follow()
        return is_made

    def _try(self, commit: _Commit) -> bool:
        if commit.is_in_doubt:
            return self._find_out(commit)
        try:
            if error := commit.error:
                raise error
            if commit.sent_at is None:
                self._send(commit)
            answer = self._link.answer(None)
        except psycopg.Error as error:
            commit.sent_at = commit.error = None
            commit.is_in_doubt = failures.is_away(error)
            if error.sqlstate == failures.MUST_REPORT:
                self._lease.report_until_trusted(self._link)
            elif error.sqlstate == _UNIQUE_VIOLATION:
                self._check_only_ours(commit.entries)
            elif error.sqlstate != failures.OUT_OF_DATE:
                raise
            return False
        assert answer is not None
        self._made(commit, answer)
        return True

    def _check_only_ours(self, entries: Sequence[Entry]) -> None:
        """Hosts may race to add the same entry of the store's own, but a run has one owner."""
        if any(map(derived.is_run, entries)):
            raise Refusal(
                "store.damaged",
                f"The store {self._link.address} has events or a lease that another writer added "
                "to a run of this host's. Audit it.",
            )

    def _send(self, commit: _Commit) -> None:
        commit.sent_at = time.perf_counter()
        self._link.send(self._add, commit.values, _FORMATS)

    def _find_out(self, commit: _Commit) -> bool:
        """Its answer was lost. Once this host has a new fence, it is made or never will be."""
        self._lease.report_until_trusted(self._link, anew=True)
        first = commit.entries[0] if commit.entries else None
        if first is None or not self._link.once(_IS_MADE, *first[:3], first.hash):
            return False
        self.forget(commit.rows)
        self._note_leases(commit)
        return True

    def _made(self, commit: _Commit, answer: bytes) -> None:
        assert commit.sent_at is not None
        seconds = time.perf_counter() - commit.sent_at
        self._average_seconds += (seconds - self._average_seconds) * _WEIGHT
        self.last_us = commit.entries[-1].at_us if commit.entries else self.last_us
        base = self._follower.note_own(commit.entries, answer)
        for key, rows in commit.rows.items():
            if key not in commit.released:
                self._known[key] = rows.placed(base)
        self._note_leases(commit)

    def _note_leases(self, commit: _Commit) -> None:
        self._owned.committed(commit.started, commit.told)
        if commit.released:
            self._owned.released(commit.released)
            self.forget(commit.released)

    def _prepared(
        self, draft: Draft, blobs: Sequence[Blob], waiting: Collection[tuple[str, Ref]]
    ) -> _Commit:
        follower, owned, entries = self._follower, self._owned, draft.entries
        made, rows = derived.derive(entries, self._known, follower.host, follower.quotas)
        # A lost run stays lost until its acknowledgements have been refused.
        released = owned.releasing - owned.lost if entries else set()
        started = [
            e[:2] for e in entries if e.seq == 1 and derived.is_run(e) and e[:2] not in owned
        ]
        told = [entry[:2] for entry in entries if entry.kind == RunTaken.kind]
        made["leases"] = started
        made["released"] = owned.as_released(released, told)
        made["released"] += [(*key, False) for key in started if key in released]
        made["ceilings"] = self._ceiling_rows(draft.ceilings) if draft.ceilings else []
        columns = ["\n".join(map(str, column)) for column in zip(*entries, strict=True)] or [""] * 7
        if sum([text.count("\n") for text in columns]) > 7 * max(len(entries) - 1, 0):
            raise ValueError("A field of an entry holds a line break, so it can't be stored.")
        starts = accumulate([len(blob.content) for blob in blobs], initial=1)
        numbers = [
            f"{{{blob.size},{blob.form:d},{blob[:2] in waiting:d},{start},{len(blob.content)}}}"
            for blob, start in zip(blobs, starts, strict=False)
        ]
        texts = [
            *map(str, (follower.host, follower.view.fence or "0" * 32, *follower.seen)),
            *columns,
            members(entries),
            "\n".join([blob.tenant for blob in blobs]),
            "\n".join([blob.ref for blob in blobs]),
            f"{{{','.join(numbers)}}}",
        ]
        contents, rest = b"".join([blob.content for blob in blobs]), derived.as_json(made)
        values = [*map(str.encode, texts), contents, rest.encode() if rest else None]
        return _Commit(entries, values, rows, started, told, released)

    def _ceiling_rows(self, ceilings: Ceilings) -> list[dict[str, object]]:
        periods = {quota.id: quota.terms.period for _, quota in self._follower.quotas}
        return [
            derived.use_row(
                (*meter[:2], *period_around(periods.get(meter[0]), meter[2])),
                [ceilings.get((meter, dimension)) for dimension in range(3)],
            )
            for meter in {meter for meter, _ in ceilings}
        ]

    def _blobs(self, draft: Draft) -> list[Blob]:
        if self._erasures != (erasures := self._follower.head["erasures"]):
            self._deduplicator, self._erasures = Deduplicator(), erasures
        blobs = (self._deduplicator.new_blobs(*each) for each in draft.payloads)
        return list({blob[:2]: blob for of_one in blobs for blob in of_one}.values())

    def _put_away(self, blobs: list[Blob]) -> tuple[list[Blob], set[tuple[str, Ref]]]:
        """A receipt must not wait for the payload store, so in an outage its blobs stay here."""
        if self.external is None:
            return blobs, set()
        leaving: dict[str, dict[Ref, bytes]] = {}
        for blob in blobs:
            if blob.form is Form.INLINE:
                leaving.setdefault(blob.tenant, {})[blob.ref] = blob.content
        waiting = {(tenant, ref) for tenant, contents in leaving.items() for ref in contents}
        for tenant, contents in leaving.items():
            # Once some are waiting, another try would only make each commit as slow as a timeout.
            if tenant not in self.undelivered.union(self._follower.head["sweeping"] or ()):
                with suppress(OSError):
                    self.external.put(tenant, contents)
                    waiting -= {(tenant, ref) for ref in contents}
        self.undelivered |= {tenant for tenant, _ in waiting}
        return [
            blob._replace(form=Form.EXTERNAL, content=b"")
            if blob.form is Form.INLINE and blob[:2] not in waiting
            else blob
            for blob in blobs
        ], waiting

    def _unknown_runs(self, entries: Sequence[Entry]) -> set[RunKey]:
        with_quotas = {tenant for tenant, _ in self._follower.quotas}
        return derived.unknown_runs(entries, self._known, with_quotas)

    def _load(self, keys: Collection[RunKey]) -> None:
        if not keys:
            return
        link, wanted = self._link, [list(column) for column in zip(*keys, strict=True)]
        found = dict.fromkeys(keys, RunRows())
        for *run, host, charged, unsettled, later in link.rows(_OPEN_RUNS, *wanted, [*KINDS]):
            uncharged = tuple(Entry(run[0], run[1], *entry) for entry in later or ())
            found[run[0], run[1]] = RunRows(OpenRun(*run), host, charged, unsettled, uncharged)
        query = _OF_RUNS.format(", ".join(OpenRequest._fields), "open_requests")
        for request in map(OpenRequest._make, link.rows(query, *wanted)):
            rows = found[request[:2]]
            found[request[:2]] = rows._replace(requests=(*rows.requests, request))
        if self._follower.quotas:
            query = _OF_RUNS.format(quotas.CHARGE_COLUMNS, "quota_charges")
            for charge in map(charge_from, link.rows(query, *wanted)):
                rows = found[charge[:2]]
                found[charge[:2]] = rows._replace(charges=(*rows.charges, charge))
            for start in run_starts(link, keys):
                found[start[:2]] = found[start[:2]]._replace(start=start)
        self._known |= found


def _fitting(blobs: Sequence[Blob]) -> int:
    """How many go in the next statement."""
    sizes = accumulate(len(blob.content) for blob in blobs)
    return max(1, sum(size <= _MOST_BYTES for size in sizes))
