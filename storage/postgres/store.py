"""The PostgreSQL store, as one of its hosts has it open."""

import itertools
import secrets
import time
from collections.abc import Callable, Collection, Sequence

from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address
from affidavit.storage.fleet import Draft, Letter, News
from affidavit.storage.index_queries import IndexQueries
from affidavit.storage.payload_stores import own_part
from affidavit.storage.postgres import quotas, schema
from affidavit.storage.postgres.archive_export import Archiving
from affidavit.storage.postgres.committer import Committer
from affidavit.storage.postgres.erasure import Erasing
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.keys import KeyQueries
from affidavit.storage.postgres.lease import POLL_SECONDS, Lease
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.maintenance import PostgresMaintenance
from affidavit.storage.postgres.notices import NoticeTables
from affidavit.storage.postgres.owned import OwnedRuns
from affidavit.storage.postgres.payloads import PayloadQueries
from affidavit.storage.postgres.queries import RunQueries
from affidavit.storage.postgres.quotas import QuotaQueries
from affidavit.storage.postgres.sessions import SessionQueries
from affidavit.storage.postgres.summaries import SummaryQueries
from affidavit.storage.protocols import PayloadStore

_READABLE = ("store.readonly", "store.denied", "store.full")
"""A host that can't join for one of these reasons can still read."""
_PRUNE_SECONDS = 3600
_FOLLOW_SECONDS = 2
_POST = """
    INSERT INTO affidavit.letters
    SELECT recipient, $1, number, text
    FROM unnest($2::bigint[], $3::bigint[], $4::text[], $5::bigint[])
        AS given(recipient, number, text, its_life)
    JOIN affidavit.hosts ON id = recipient AND NOT lapsed AND life = coalesce(its_life, life)
    ON CONFLICT DO NOTHING RETURNING affidavit.be_durable()
"""


class PostgresStore(
    RunQueries,
    SummaryQueries,
    SessionQueries,
    KeyQueries,
    QuotaQueries,
    IndexQueries,
    Erasing,
    PayloadQueries,
    NoticeTables,
    PostgresMaintenance,
    Archiving,
):
    """A `Fleet`. Each base implements a part of `Store`, and this adds the log and leases."""

    is_busy = False

    def __init__(
        self, address: Address, lease_seconds: float, payload_store: PayloadStore | None = None
    ) -> None:
        self.host = 1 + secrets.randbits(52)
        self.locks = OwnedRuns(self.host)
        self.unwritable: Refusal | None = None
        self._payload_store = payload_store
        self._link = Link(address)
        self._follower = Follower(self._link, self.host, self.locks)
        self._lease = Lease(Link(address), lease_seconds, self._follower, self.locks)
        self._committer = Committer(self._link, self._follower, self._lease, self.locks)
        self._letter_numbers = itertools.count(1)
        self._prune_at = time.monotonic() + _PRUNE_SECONDS

    def subscribe(self, kinds: Collection[str], nudge: Callable[[], None]) -> None:
        self._follower.kinds, self._lease.nudge = frozenset(kinds), nudge

    def open(self) -> None:
        """Makes the store if there is none. `close` must follow, even if this raises."""
        follower = self._follower
        schema.prepare(self._link)
        follower.follow()
        self.unwritable = follower.problem
        try:
            if not self.unwritable:
                self.renew()
                follower.follow()
        except Refusal as refusal:
            if refusal.code not in _READABLE:
                raise
            self.unwritable = refusal
        if (given := self._payload_store) is not None:
            head = follower.head
            self._committer.external = own_part(given, head["store"], head["backup_id"])
        self._link.is_patient = True
        self._lease.start()
        if not self.unwritable:
            self._finish_erasures()

    def commit(self, draft: Draft) -> bool:
        self._check_writable()
        if not (is_made := self._committer.commit(draft)):
            self._check_writable()
        return is_made

    def commit_briefly(self, draft: Draft) -> bool:
        return not self.unwritable and self._committer.commit_briefly(draft)

    def write(self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]) -> None:
        while not self.commit(Draft(entries, payloads, {})):
            if lost := next((entry for entry in entries if self.is_lost(entry[:2])), None):
                raise Refusal("run.busy", f"Another host has taken run {lost.run_id}.")
        self.follow()

    def write_nowait(
        self, entries: Sequence[Entry], payloads: Sequence[tuple[str, Payload]]
    ) -> bool:
        return False

    def sync(self) -> None:
        """Every commit is durable when it is made."""

    @property
    def has_idle_work(self) -> bool:
        return time.monotonic() > self._prune_at and bool(self._committer.last_us)

    def do_idle_work(self) -> None:
        if self.has_idle_work and not quotas.prune(self._link, self._committer.last_us):
            self._prune_at = time.monotonic() + _PRUNE_SECONDS

    def watch(self, runs: Collection[RunKey]) -> None:
        self._follower.watched = runs

    def follow(self) -> None:
        self._follower.follow()
        if not self.unwritable:
            self._check_writable()

    def take_news(self) -> News | None:
        return self._follower.take_news()

    def claim(self, key: RunKey) -> bool | None:
        if key in self.locks:
            return None if self.is_lost(key) else self.locks.is_untold(key)
        if self.unwritable:  # Nothing can be added to the run, so it needs no owner.
            return False
        if (from_lapsed := self._take(key, self.host)) is not None:
            self.locks.claimed(key, from_lapsed=from_lapsed)
        return from_lapsed

    def evict(self, key: RunKey) -> None:
        self._take(key, 0)

    def _take(self, key: RunKey, taker: int) -> bool | None:
        while not (answer := self._lease.call(self._link, "take", *key, taker)):
            self.follow()
        from_lapsed: bool | None = answer[0][0]
        return from_lapsed

    def is_lost(self, key: RunKey) -> bool:
        return key in self.locks.lost

    @property
    def has_lost_runs(self) -> bool:
        return bool(self.locks.lost)

    @property
    def leased_until(self) -> float:
        return self._lease.until

    def renew(self) -> None:
        self._link.retrying(lambda: self._lease.report(self._link))

    @property
    def has_releases(self) -> bool:
        return bool(self.locks.releasing)

    def let_go(self) -> None:
        self._committer.forget(self.locks.let_go(self._link))

    def post(self, letters: Sequence[Letter]) -> None:
        hosts, texts, lives = map(list, zip(*letters, strict=True))
        numbers = [next(self._letter_numbers) for _ in letters]
        self._link.rows(_POST, self.host, hosts, numbers, texts, lives)

    def await_followers(self) -> None:
        """Each is sent an empty letter, which it deletes as it follows."""
        others = "SELECT id FROM affidavit.hosts WHERE id <> $1 AND NOT lapsed"
        if letters := [Letter(host, "") for host in self._link.column(others, self.host)]:
            self.post(letters)
            unread = "SELECT 1 FROM affidavit.letters WHERE sender = $1 AND text = ''"
            deadline = time.monotonic() + _FOLLOW_SECONDS
            while self._link.rows(unread, self.host) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
                self.follow()  # Another host may be waiting for this one.

    def lose_patience(self) -> None:
        self._link.lose_patience()

    def close(self) -> None:
        self._link.close()
        self._lease.end(is_server_away=self._link.has_given_up)

    def _check_writable(self) -> None:
        """A host that finds the database behind tells it, so that no other host goes on."""
        if problem := self.unwritable or self._follower.problem:
            if problem.code == "store.behind" and not self.unwritable:
                self.renew()
            raise Refusal(problem.code, problem.message)
