"""Erasure while other hosts go on committing.

The folder's code plans it on a mirror. One statement carries the plan out, unless a commit since
the mirror needs something that would go. Then the mirror catches up and it is planned again. After
a few tries the other hosts are kept waiting meanwhile, so that it ends however busy they are.
"""

import itertools
import logging
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psycopg
from psycopg.pq import TransactionStatus

from affidavit.contracts.payloads import Ref
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import LINKED_MODES
from affidavit.storage.failures import side_work
from affidavit.storage.local import erasure as erasing
from affidavit.storage.maintenance import Archived, Erasure, ErasureReport
from affidavit.storage.notices import Backlog, NoticeProgress
from affidavit.storage.payload_stores import kind_of, refusing_outage
from affidavit.storage.postgres import failures
from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.erasure_plan import Plan, plan_of
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.lease import Lease
from affidavit.storage.postgres.link import Link, call_of
from affidavit.storage.postgres.mirror import (
    Mirror,
    caught_up,
    is_erased_since,
    mirrored,
    scratch_events,
)
from affidavit.storage.postgres.sweeps import Sweeper
from affidavit.storage.sql import append_rows

log = logging.getLogger("affidavit")

TRIES_BESIDE_OTHERS = 4
_LEAST_HOLD_SECONDS = 10
_NEEDS_PAYLOAD_STORE = "AF010"
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_RUNNING = """
    SELECT run_id FROM affidavit.open_runs JOIN affidavit.hosts ON id = host
    WHERE tenant = $1 AND NOT lapsed
"""
_SEALED_SINCE = """
    SELECT run_id FROM affidavit.runs WHERE tenant = $1 AND sealed > $2 AND mode <> ALL($3::text[])
"""
_BACKLOG = """
    SELECT (
        SELECT jsonb_object_agg(tenant, position) FROM affidavit.notice_positions
        WHERE tenant IN ($1, '')
    ), ARRAY(SELECT position FROM affidavit.failed_notices WHERE tenant = $1)
"""
# All that `needed_by_open_runs` looks at: open runs, their ancestors, and the appends they read.
_LINKING_EVENTS = r"""
    WITH RECURSIVE readers(run_id) AS (
        SELECT run_id FROM affidavit.open_runs WHERE tenant = $1
        UNION
        SELECT substring(body FROM '"parent":"([^"]*)') FROM readers, LATERAL (
            SELECT body FROM affidavit.events
            WHERE tenant = $1 AND run_id = readers.run_id AND seq = 1
        ) AS start
    ), own AS (
        SELECT found.* FROM readers, LATERAL (
            SELECT * FROM affidavit.events
            WHERE tenant = $1 AND run_id = readers.run_id AND kind IN (
                'run.started', 'run.sealed', 'run.replays', 'run.samples', 'artifact.cited',
                'session.read'
            )
        ) AS found
    )
    SELECT * FROM own UNION ALL SELECT * FROM affidavit.events WHERE position = ANY(ARRAY(
        SELECT append.position FROM own,
            json_array_elements(CASE kind WHEN 'session.read' THEN body::json -> 'spans' END) span,
            affidavit.session_appends AS append
        WHERE append.tenant = $1
            AND session = CASE kind WHEN 'session.read' THEN body::json ->> 'session' END
            AND number >= (span ->> 0)::bigint AND number < (span ->> 1)::bigint
    ))
"""


class Erasing:
    """A store's `erase`, and what goes with it."""

    _link: Link
    _follower: Follower
    _committer: Committer
    _lease: Lease

    @abstractmethod
    def _check_writable(self) -> None: ...

    def cited_by_open_runs(self, tenant: str) -> tuple[str, ...]:
        rows = self._link.rows(_LINKING_EVENTS, tenant)
        with side_work("erasure.io", "Open runs could not be looked at"), scratch_events() as copy:
            append_rows(copy, "events", rows)
            return tuple(erasing.needed_by_open_runs(copy, tenant))

    def erase(self, erasure: Erasure, *, running: Collection[str] = ()) -> ErasureReport:
        self._catch_up()
        with side_work("erasure.io", "Nothing was erased"):
            report = self._erase_rows(erasure, running)
        self._follower.follow()
        self._vacuum()
        if sweeper := self._sweeper():
            try:
                sweeper.sweep(erasure.tenant)
            except Refusal as refusal:
                message = "The erasure is recorded, but blobs may be left, so erase again."
                raise Refusal(refusal.code, f"{message} {refusal.message}") from refusal
            sweeper.finish_interrupted()
        return report

    def _finish_erasures(self) -> None:
        if sweeper := self._sweeper():
            sweeper.finish_interrupted()

    def _sweep_if_erased(self, tenant: str, refs: Collection[Ref]) -> None:
        """These were just put in the payload store, perhaps after their erasure had swept it."""
        if (sweeper := self._sweeper()) and sweeper.without_rows(tenant, refs):
            sweeper.sweep(tenant)

    def _sweeper(self) -> Sweeper | None:
        if (external := self._committer.external) is None:
            return None
        return Sweeper(self._link, self._lease, external, self._catch_up)

    def _catch_up(self) -> None:
        self._follower.follow()
        self._check_writable()

    def _erase_rows(self, erasure: Erasure, running: Collection[str]) -> ErasureReport:
        link, tenant, began = self._link, erasure.tenant, time.monotonic()
        mirror, first, tries = None, None, itertools.count()
        with ExitStack() as scratch:
            while True:
                with ExitStack() as hold:
                    if next(tries) >= TRIES_BESIDE_OTHERS:
                        hold.enter_context(self._holding_head(time.monotonic() - began))
                    if (mirror := mirror and caught_up(link, mirror, tenant)) is None:
                        scratch.close()
                        mirror = scratch.enter_context(self._checked_mirror(tenant))
                    first = mirror.tip.events if first is None else first
                    # Or each try could choose new runs, whose payloads the next runs share.
                    late = link.column(_SEALED_SINCE, tenant, first, [*map(str, LINKED_MODES)])
                    busy = [*running, *late, *link.column(_RUNNING, tenant)]
                    report = self._try(mirror, erasure, busy)
                if report is not None:
                    return report
                link.retrying(lambda: self._lease.report_until_trusted(link))
                self._catch_up()

    def _try(self, mirror: Mirror, erasure: Erasure, busy: Collection[str]) -> ErasureReport | None:
        connection, tenant, scope = mirror.connection, erasure.tenant, erasure.scope
        backlog = self._backlog(tenant) if isinstance(scope, Archived) else Backlog()
        with erasing.planned(connection, tenant, scope, busy, backlog) as report:
            if not erasing.changes_anything(connection, report):
                return report
            plan = plan_of(mirror, erasure, report)
        return report if self._link.retrying(partial(self._carry_out, plan)) else None

    def _backlog(self, tenant: str) -> Backlog:
        [(positions, failed)] = self._link.rows(_BACKLOG, tenant)
        return Backlog(NoticeProgress(positions or {}).backlog(tenant).after, tuple(failed))

    @contextmanager
    def _checked_mirror(self, tenant: str) -> Iterator[Mirror]:
        link, external = self._link, self._committer.external
        while True:
            with mirrored(link, tenant, with_contents=False) as mirror:
                with refusing_outage():
                    is_wrong = erasing.is_wrong_payload_store(mirror.connection, external, tenant)
                if not is_wrong:
                    yield mirror
                    return
                # Or another erasure may just have deleted all the blobs that the mirror knows of.
                if not is_erased_since(link, mirror.head):
                    raise erasing.wrong_payload_store(tenant)

    def _carry_out(self, plan: Plan) -> bool:
        """The commit is sent with the statement, so the head isn't locked for a round trip."""
        link, follower, external = self._link, self._follower, self._committer.external
        connection, kind = link.connection, None if external is None else kind_of(external)
        values = follower.host, *follower.seen, *plan, kind
        try:
            is_held = connection.info.transaction_status != TransactionStatus.IDLE
            with connection.pipeline():
                if not is_held:
                    connection.execute(_BEGIN)
                connection.execute(link.sql(call_of("erase", len(values))).encode(), values)
                connection.execute("COMMIT")
        except psycopg.Error as error:
            with suppress(psycopg.Error):
                connection.rollback()
            if error.sqlstate == _NEEDS_PAYLOAD_STORE:
                raise erasing.wrong_payload_store(plan.entry[0]) from None
            if not failures.is_out_of_date(error):
                raise
            return False
        return True

    @contextmanager
    def _holding_head(self, seconds: float) -> Iterator[None]:
        """The server lets go if this host is silent for longer than all its tries have taken."""
        link, limit = self._link, f"{min(_LEAST_HOLD_SECONDS + seconds, 86_400):.0f}s"

        def hold() -> None:
            link.connection.rollback()
            link.once(_BEGIN)
            link.once("SELECT set_config('idle_in_transaction_session_timeout', $1, true)", limit)
            link.once("SELECT affidavit.await_erasures()")
            link.once("SELECT FROM affidavit.head FOR NO KEY UPDATE")

        try:
            link.retrying(hold)
            yield
        finally:
            if link.is_connected:
                with suppress(psycopg.Error):
                    link.connection.rollback()

    def _vacuum(self) -> None:
        try:
            self._link.rows("VACUUM affidavit.payloads")
        except Refusal as refusal:
            log.warning("Erased payloads wait for autovacuum. %s", refusal.message)
