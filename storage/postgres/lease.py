"""Keeping up a host's lease, and watching for other hosts' work.

A thread does both on a connection of its own, so that neither a blocked event loop nor a long query
costs the host its runs. It polls, since LISTEN doesn't pass through a transaction pooler.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psycopg

from affidavit.contracts.refusals import Refusal
from affidavit.storage.postgres import failures
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link, Rows, call_of
from affidavit.storage.postgres.owned import OwnedRuns

POLL_SECONDS = 0.1
_RENEWALS = 4
"""In the time of one lease."""


class Lease:
    def __init__(self, link: Link, seconds: float, follower: Follower, owned: OwnedRuns) -> None:
        self.until = 0.0
        """By `time.time`, which goes on while the machine is suspended."""
        self.nudge: Callable[[], None] = lambda: None
        self._link, self._seconds, self._follower, self._owned = link, seconds, follower, owned
        self._has_joined = False
        self._is_ending = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="affidavit-lease", daemon=True)

    def report(self, link: Link, *, anew: bool = False) -> bool:
        """See the function `report`. It raises psycopg's errors."""
        sent, follower = time.time(), self._follower
        values = follower.host, self._seconds, *follower.seen, anew
        [(is_trusted,)] = link.once("SELECT affidavit.report($1, $2, $3, $4, $5)", *values)
        self.until, self._has_joined = sent + self._seconds, True
        return bool(is_trusted)

    def report_until_trusted(self, link: Link, *, anew: bool = False) -> None:
        while not self.report(link, anew=anew):
            time.sleep(POLL_SECONDS)

    def call(self, link: Link, function: str, *values: object) -> Rows:
        """Call one that begins with `lock_head`. With no row, this host must follow first."""

        def call_once() -> Rows:
            given = self._follower.host, *self._follower.seen, *values
            try:
                return link.once(call_of(function, len(given)), *given)
            except psycopg.Error as error:
                if not failures.is_out_of_date(error):
                    raise
            self.report_until_trusted(link)
            return []

        return link.retrying(call_once)

    def start(self) -> None:
        self._link.is_patient = True
        self._thread.start()

    def end(self, *, is_server_away: bool) -> None:
        """The lease is kept for as long as a write of one of its runs is still executing."""
        self._owned.on_closed = self._link.lose_patience
        self._is_ending = True
        self._woken.set()
        if self._owned.is_closed and self._thread.is_alive():
            self._link.give_up() if is_server_away else self._link.lose_patience()
            self._thread.join()

    def _keep_up(self) -> None:
        link = self._link
        while not (self._is_ending and self._owned.is_closed):
            self._woken.wait(POLL_SECONDS)
            self._woken.clear()
            with suppress(Refusal):  # The store actor meets it too, at its next call.
                if self._is_ending:
                    self._owned.let_go(link)
                if not self._owned.is_closed:
                    link.retrying(self._poll)
        with suppress(Refusal):  # The lease then lapses by itself.
            if self._has_joined:
                self._owned.let_go(link)
                link.rows("SELECT affidavit.leave($1)", self._follower.host)
        link.close()

    def _poll(self) -> None:
        follower = self._follower
        query = "SELECT * FROM affidavit.glance($1, $2, $3)"
        [(*view, has_letters, must_report)] = self._link.once(query, follower.host, *follower.seen)
        left = (self.until - time.time()) / self._seconds
        if self._has_joined and (must_report or not 1 - 1 / _RENEWALS < left <= 1):
            self.report(self._link)
        if (has_letters or tuple(view) != follower.view) and not follower.was_nudged:
            follower.was_nudged = True
            self.nudge()
