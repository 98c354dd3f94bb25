"""Questions about the record, each answered from an index."""

from collections.abc import Callable, Collection
from typing import Any

from affidavit.contracts.labels import Labels
from affidavit.contracts.names import RunKey
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import Index
from affidavit.contracts.summaries.charges import AMOUNTS
from affidavit.contracts.summaries.listings import (
    MOST_NAMES,
    Names,
    Selection,
    unknown_start,
)
from affidavit.contracts.vocabulary import LINKED_MODES, Status
from affidavit.storage.conditions import Conditions
from affidavit.storage.maintenance import ERASURE_CHAIN
from affidavit.storage.postgres.derived import link_target
from affidavit.storage.postgres.follower import Follower, folder_head
from affidavit.storage.postgres.link import Link, Rows
from affidavit.storage.sql import EVENT_COLUMNS


def run_starts(link: Link, runs: Collection[RunKey]) -> list[Entry]:
    query = f"""
        SELECT {EVENT_COLUMNS} FROM unnest($1::text[], $2::text[]) AS wanted(tenant, run_id)
        JOIN affidavit.events USING (tenant, run_id) WHERE seq = 1
    """
    tenants, run_ids = [run[0] for run in runs], [run[1] for run in runs]
    return list(map(Entry._make, link.rows(query, tenants, run_ids))) if runs else []


class RunQueries:
    """The part of `Queries` that is about runs."""

    _link: Link
    _follower: Follower

    def entries(self, tenant: str, run_id: str, *, after_seq: int = 0) -> list[Entry]:
        query = f"""
            SELECT {EVENT_COLUMNS} FROM affidavit.events
            WHERE tenant = $1 AND run_id = $2 AND seq > $3 AND position <= $4 ORDER BY seq
        """
        rows = self._link.rows(query, tenant, run_id, after_seq, self._last_position())
        return [] if run_id == ERASURE_CHAIN else list(map(Entry._make, rows))

    def entries_of(self, tenant: str, run_ids: Collection[str]) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {run_id: [] for run_id in run_ids}
        query = f"""
            SELECT {EVENT_COLUMNS} FROM unnest($2::text[]) AS wanted(id), LATERAL (
                SELECT * FROM affidavit.events WHERE tenant = $1 AND run_id = id ORDER BY seq
            ) AS found WHERE position <= $3
        """
        wanted = list(found.keys() - {ERASURE_CHAIN})
        for row in self._link.rows(query, tenant, wanted, self._last_position()) if wanted else ():
            found[row[1]].append(Entry._make(row))
        return found

    def _rows(self, query: str, where: Conditions) -> Rows:
        return self._link.rows(query, *where.values)

    def _indexed(self, index: Index[Any], wanted: Callable[[Any], bool] | None = None) -> str:
        return f"affidavit.{index.table}"

    def _amount(self, text: str) -> str:
        return f"{text}::numeric"

    def _last_position(self) -> int:
        assert self._follower.position is not None
        return self._follower.position

    def has_dropped(self, tenant: str, run_id: str) -> bool:
        query = "SELECT 1 FROM affidavit.dropped WHERE tenant = $1 AND run_id = $2 LIMIT 1"
        return bool(self._link.rows(query, tenant, run_id))

    def has_gap(self) -> bool:
        """A trigger counts the statements that could have made one, so it seldom has to look."""
        head = self._follower.head
        if head["edits"] == head["checked_edits"]:
            return False
        query = """
            SELECT edits, position <> (SELECT count(*) FROM affidavit.events)
                    + (SELECT count(*) FROM affidavit.dropped)
                OR EXISTS (
                    SELECT FROM affidavit.events GROUP BY tenant, run_id HAVING count(*) <> max(seq)
                )
            FROM affidavit.head
        """
        [(edits, has_gap)] = self._link.rows(query)
        if not has_gap:
            self._link.rows("UPDATE affidavit.head SET checked_edits = $1", edits)
        return bool(has_gap)

    def is_restored(self, tenant: str) -> bool:
        return folder_head(self._follower.head).is_in_doubt(tenant)

    def backed_up(self, tenant: str, run_ids: Collection[str]) -> dict[str, int]:
        if not self.is_restored(tenant):
            return {}
        query = """
            SELECT run_id, max(seq) FROM affidavit.events
            WHERE tenant = $1 AND run_id = ANY($2::text[]) AND position <= $3 GROUP BY run_id
        """
        return dict(self._link.rows(query, tenant, [*run_ids], self._follower.head["backup"]))

    def run_ids(
        self,
        tenant: str,
        selection: Selection,
        *,
        running: Collection[str],
        before: str | None,
        limit: int | None,
    ) -> tuple[str, ...]:
        where = Conditions()
        where.add("position <= {}", self._last_position())
        where.add("position < {}", None if before is None else self._start_of(tenant, before))
        runs = selected_runs(where, tenant, selection, running, with_status=False)
        query = f"""
            SELECT run_id FROM {runs} WHERE {where}
            ORDER BY position DESC LIMIT {where.bound(limit)}
        """
        return self._link.column(query, *where.values)

    def _start_of(self, tenant: str, run_id: str) -> int:
        query = """
            SELECT position FROM affidavit.events
            WHERE tenant = $1 AND run_id = $2 AND seq = 1 AND kind = 'run.started'
        """
        for position in self._link.column(query, tenant, run_id):
            return int(position)
        raise unknown_start(run_id)

    def names(self, tenant: str) -> Names:
        query = f"""
            SELECT name FROM affidavit.names WHERE tenant = $1 AND is_flow = $2
            ORDER BY name LIMIT {MOST_NAMES}
        """
        flows, keys = (self._link.column(query, tenant, is_flow) for is_flow in (True, False))
        return Names(flows=flows, label_keys=keys)

    def queued(self, keys: Collection[RunKey]) -> list[tuple[Any, ...]]:
        query = """
            SELECT tenant, run_id, session
            FROM unnest($1::text[], $2::text[]) AS wanted(tenant, run_id)
            JOIN affidavit.open_runs USING (tenant, run_id) WHERE queued IS NOT NULL ORDER BY queued
        """
        return self._link.rows(query, [key[0] for key in keys], [key[1] for key in keys])

    def replay_ids(self, tenant: str, run_id: str) -> tuple[str, ...]:
        query = """
            SELECT run_id FROM affidavit.links WHERE tenant = $1 AND target = $2
            ORDER BY position DESC
        """
        return self._link.column(query, tenant, link_target(e.Replays.kind, run_id))

    def citing_runs(self, tenant: str, artifact_ids: tuple[str, ...]) -> tuple[str, ...]:
        query = """
            SELECT links.run_id FROM affidavit.links
            JOIN affidavit.events AS start USING (tenant, run_id)
            JOIN affidavit.runs ON (runs.tenant, runs.position) = (start.tenant, start.position)
            WHERE links.tenant = $1 AND target = ANY($2::text[]) AND seq = 1
                AND mode <> ALL($3::text[])
            GROUP BY links.run_id ORDER BY min(links.position)
        """
        targets = [link_target(e.Cited.kind, artifact_id) for artifact_id in artifact_ids]
        return self._link.column(query, tenant, targets, [*map(str, LINKED_MODES)])

    def run_starts(self, runs: Collection[RunKey]) -> list[Entry]:
        return run_starts(self._link, runs)

    def tenants(self) -> tuple[str, ...]:
        query = """
            WITH RECURSIVE found(name) AS (
                SELECT min(tenant) FROM affidavit.events
                UNION ALL
                SELECT (SELECT min(tenant) FROM affidavit.events WHERE tenant > name)
                FROM found WHERE name IS NOT NULL
            )
            SELECT name FROM found WHERE name IS NOT NULL
        """
        return self._link.column(query)

    def secret_names(self) -> tuple[str, ...]:
        return self._link.column("SELECT name FROM affidavit.secrets ORDER BY name")


def selected_runs(
    where: Conditions,
    tenant: str,
    selection: Selection,
    running: Collection[str],
    *,
    with_status: bool,
) -> str:
    """Adds the selection's conditions, and gives the table that they are for."""
    where.add("tenant = {}", tenant)
    where.add("flow = {}", selection.flow)
    if selection.modes:
        where.one_of("mode", selection.modes)
    else:
        where.none_of("mode", LINKED_MODES)
    where.add("starts_with(run_id, {})", selection.prefix or None)
    where.add("session = {}", selection.session)
    with_labels(where, selection.labels)
    where.add("at_us >= {}", selection.since_us)
    where.add("at_us < {}", selection.until_us)
    due = "position IN (SELECT started FROM affidavit.open_runs WHERE due_us <= {})"
    where.add(due, selection.due_by_us)
    statuses = selection.statuses
    if not (statuses or with_status):
        return "affidavit.runs"
    where.one_of("status", statuses or None)
    are_sealed = {Status(status).sealed for status in statuses}
    if are_sealed == {True}:
        return "affidavit.runs"
    # Few runs are open, so those alone may be quicker.
    join = "JOIN" if are_sealed == {False} else "LEFT JOIN"
    return f"""(
        SELECT runs.tenant, runs.position, at_us, runs.run_id, runs.mode, runs.flow, runs.session,
            runs.labels, {", ".join(AMOUNTS)}, coalesce(runs.status, open.status, CASE
                WHEN runs.run_id = ANY({where.texts(running)}) THEN 'running'
                ELSE 'interrupted'
            END) AS status
        FROM affidavit.runs {join} affidavit.open_runs AS open ON started = runs.position
    ) AS runs"""


def with_labels(where: Conditions, labels: Labels) -> None:
    """For the table `runs`, which has them as an object."""
    for key, value in labels:
        where.add(f"labels ->> {where.bound(key)}::text = {{}}", value)
