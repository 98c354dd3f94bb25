"""One connection to the server, which is made again whenever it breaks. It has no session state."""

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address
from affidavit.storage.postgres import failures

T = TypeVar("T")
Rows: TypeAlias = list[tuple[Any, ...]]
log = logging.getLogger("affidavit")

PATIENCE_SECONDS = 5.0
"""How long a runtime that is closing waits for the server, and any waits for a read-only one."""
_DEFAULTS = {
    "connect_timeout": "10",
    # A server that has vanished is then noticed in about ten seconds, and not in hours.
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "keepalives_count": "5",
    "tcp_user_timeout": "10000",
    "fallback_application_name": "affidavit",
}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25


def call_of(function: str, parameters: int) -> str:
    """The statement that calls one of the store's functions."""
    return f"SELECT affidavit.{function}({', '.join(f'${n + 1}' for n in range(parameters))})"


class Link:
    """One thread uses it at a time, but any may call `lose_patience`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.is_patient = False
        """Whether to wait for a server that is away. It isn't until the store has been opened."""
        self._connection: psycopg.Connection[Any] | None = None
        self._results: list[pq.abc.PGresult] = []
        self._waiting_since: float | None = None
        self.has_given_up = False
        self._closed = threading.Event()
        self._watchdog: threading.Thread | None = None

    def sql(self, text: str) -> str:
        return text.replace("affidavit.", f'"{self.address.schema}".')

    @property
    def connection(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            self._connection = self._reconnect() if self.is_patient else _connect(self.address)
        return self._connection

    def _reconnect(self) -> psycopg.Connection[Any]:
        """Nothing can interrupt a try to connect, so `give_up` leaves it to end in a thread."""
        made: Future[psycopg.Connection[Any]] = Future()

        def connect() -> None:
            try:
                made.set_result(_connect(self.address))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=connect, name="affidavit-store", daemon=True).start()
        while not wait([made], _LONGEST_PAUSE_SECONDS).done:
            if self.has_given_up:
                made.add_done_callback(_close_if_made)
                raise psycopg.OperationalError("it didn't answer")
        return made.result()

    def once(self, query: str, *values: object) -> Rows:
        """It raises psycopg's errors, so it belongs inside `retrying`."""
        cursor = self.connection.execute(self.sql(query).encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    def rows(self, query: str, *values: object) -> Rows:
        """For a statement that does no harm if it is executed twice."""
        return self.retrying(lambda: self.once(query, *values))

    def value(self, query: str, *values: object) -> Any:
        return self.rows(query, *values)[0][0]

    def column(self, query: str, *values: object) -> tuple[Any, ...]:
        return tuple([row[0] for row in self.rows(query, *values)])

    def retrying(self, work: Callable[[], T]) -> T:
        """Do `work` until the server has answered all of it. Its errors become refusals."""
        if self._closed.is_set():
            raise Refusal("runtime.closed", f"The store {self.address} is closed. Open it again.")
        outer, began = self._waiting_since, time.monotonic()
        self._waiting_since, pause, was_away = outer or began, _FIRST_PAUSE_SECONDS, False
        try:
            while not self.has_given_up:
                try:
                    result = work()
                except psycopg.Error as error:
                    if not failures.is_conflict(error):
                        self._prepare_to_retry(error, began, is_first=not was_away)
                        was_away = True
                else:
                    if was_away:
                        log.info("The store %s is back.", self.address)
                    return result
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            raise failures.unreachable(self.address, "it didn't answer while this runtime closed")
        finally:
            self._waiting_since = outer

    def _prepare_to_retry(self, error: psycopg.Error, began: float, *, is_first: bool) -> None:
        is_early = time.monotonic() < began + PATIENCE_SECONDS
        may_pass = failures.is_away(error) or (is_early and failures.may_be_failover(error))
        if may_pass:
            self._disconnect()
        refusal = failures.refusal_for(self.address, error)
        if not (may_pass and self.is_patient):
            raise refusal from None
        if is_first:
            log.warning("Waiting for the store %s: %s", self.address, failures.cause(error))

    def send(self, query: bytes, values: Sequence[bytes | None], formats: Sequence[int]) -> None:
        """Begin a statement that gives one value, without blocking. `answer` must follow."""
        self._results = []
        self.connection.pgconn.send_query_params(query, values, None, formats)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def answer(self, seconds: float | None) -> bytes | None:
        """`None` if it hasn't come in so long. It raises psycopg's errors."""
        wire = self.connection.pgconn
        deadline = None if seconds is None else time.perf_counter() + seconds
        # The statement is committed only once the server is ready for the next.
        while True:
            if not ((is_sending := wire.flush()) or wire.is_busy()):
                if (result := wire.get_result()) is None:
                    break
                self._results.append(result)
                continue
            left = None if deadline is None else deadline - time.perf_counter()
            if left is not None and left <= 0:
                return None
            poll = select.poll()
            poll.register(wire.socket, select.POLLIN | select.POLLOUT * is_sending)
            if poll.poll(None if left is None else left * 1000):
                wire.consume_input()
        results, self._results = self._results, []
        for result in results:
            if result.status != pq.ExecStatus.TUPLES_OK:
                raise psycopg.errors.error_from_result(result)
        return results[0].get_value(0, 0)

    def lose_patience(self) -> None:
        """From now on, a call that has waited for `PATIENCE_SECONDS` fails, as do all after it."""
        if self._watchdog is None:
            watchdog = threading.Thread(target=self._watch, name="affidavit-store", daemon=True)
            watchdog.start()
            self._watchdog = watchdog

    def _watch(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(0.1):
            since = self._waiting_since
            if since is not None and time.monotonic() > max(since, began) + PATIENCE_SECONDS:
                self.give_up()
                return

    def give_up(self) -> None:
        self.has_given_up = True
        if connection := self._connection:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(connection.fileno())) as twin,
            ):
                twin.shutdown(socket.SHUT_RDWR)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def close(self) -> None:
        self._closed.set()
        if self._watchdog is not None:
            self._watchdog.join()
        self._disconnect()


def _given(address: Address) -> dict[str, Any]:
    try:
        return conninfo_to_dict(address.url)
    except (psycopg.Error, UnicodeError) as error:
        refusal = failures.unparsed(address, error)
    raise refusal  # Out here it has no context, which may quote the password.


def _close_if_made(made: "Future[psycopg.Connection[Any]]") -> None:
    if made.exception() is None:
        made.result().close()


def _connect(address: Address) -> psycopg.Connection[Any]:
    options: dict[str, Any] = {**_DEFAULTS, **_given(address), "client_encoding": "UTF8"}
    return psycopg.connect(
        autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **options
    )
