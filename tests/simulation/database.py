"""One in-memory DuckDB that every seed reuses, and a model of which of its rows are durable."""

import re
from collections import Counter
from contextlib import nullcontext
from functools import cache
from operator import attrgetter, itemgetter
from types import SimpleNamespace

import duckdb

from affidavit.storage.disk import Disk
from affidavit.storage.local.tables.indexes import INDEXES
from affidavit.storage.local.tables.summaries import STORED
from affidavit.storage.migrations import runner
from affidavit.storage.sql import DUCKDB_SETTINGS, append_rows
from tests.simulation.lookups import looked_up

STORE_ID = "5" * 32
_NUMBERED_BY = {
    "events": "position",
    "commits": "number",
    "payloads": "position",
    "run_places": "last_event",
}
_DERIVED = ("quotas", "quota_charges", "quota_use", "once_keys", "unsettled_calls", *STORED)
_INDEXED = (*(index.table for index in INDEXES), *_DERIVED)
_DELETE = re.compile(r"DELETE FROM (\w+) WHERE (position|started) (.*)")
# No seed changes the schema, and checking it would cost more than all the rest of an open.
_CONSTANT = ("DESCRIBE ", "SELECT version::", "SELECT id FROM store")
# The store's temporary tables hold what was erased, and no seed erases.
_CONSTANT += ("CREATE TEMP TABLE ",)


@cache
def shared_database():
    return Database()


class Database:
    """Stands in for a connection. A state is each table's length, and each index's rows.

    DuckDB is given the committed rows only when a query needs it.
    """

    def __init__(self):
        self.checks_lookups = False
        self._real = duckdb.connect(":memory:", config={**DUCKDB_SETTINGS, "threads": "1"})
        # Once rows have been deleted, it can drop the answer to ORDER BY ... DESC LIMIT 1.
        self._real.execute("SET disabled_optimizers = 'row_group_pruner'")
        no_file = SimpleNamespace(commit=Disk().commit, checkpoint=lambda connection: None)
        runner.migrate(no_file, self._real, runner.shipped(), 0)
        self._real.execute("INSERT INTO store VALUES (?)", [STORE_ID])
        self._constants = {}
        self._deleted_events = 0
        self._rows = {table: [] for table in (*_NUMBERED_BY, *_INDEXED)}
        self._loaded = self._state()
        self._states = [self._state()]
        """The last checkpoint, then each commit since."""

    def execute(self, query, parameters=()):
        if query == "BEGIN":
            return None
        if query.lstrip().startswith(_CONSTANT):
            if query not in self._constants:
                self._constants[query] = self._real.execute(query).fetchall()
            return SimpleNamespace(fetchall=self._constants[query].copy)
        if asked := _DELETE.fullmatch(query):
            gone, rows = set(map(int, re.findall(r"\d+", asked[3]))), self._rows[asked[1]]
            column = attrgetter("position") if asked[2] == "position" else itemgetter(0)
            rows[:] = [row for row in rows if column(row) not in gone]
            return None
        if query.removeprefix("DELETE FROM ") in _DERIVED:
            self._rows[query.split()[-1]].clear()
            return None
        found = looked_up(self._rows, query, parameters)
        if found is None:
            return self._loaded_database(query).execute(query, parameters)
        if self.checks_lookups:
            real = self._loaded_database(query).execute(query, parameters).fetchall()
            # Without ORDER BY, DuckDB may give the same rows in any order.
            as_promised = list if "ORDER BY" in query else Counter
            same = as_promised(found) == as_promised(real)
            assert same, f"DuckDB answers {real}, not {found}, to {query}"
        return SimpleNamespace(fetchall=found.copy)

    def cursor(self):
        return self._loaded_database().cursor()

    def appender(self, table):
        if table not in self._rows:  # An audit's own.
            return self._real.appender(table)
        return nullcontext(SimpleNamespace(append_rows=self._rows[table].extend))

    def commit(self):
        self._states.append(self._state())

    def checkpoint(self):
        del self._states[:-1]

    def roll_back(self):
        for table in _INDEXED:
            self._rows[table] = list(self._states[-1][table])
        for table in _NUMBERED_BY:
            length = self._states[-1][table]
            del self._rows[table][length:]
            if length < self._loaded[table]:
                last = self._states[-1]["events"] if table == "run_places" else length
                self._real.execute(f"DELETE FROM {table} WHERE {_NUMBERED_BY[table]} > {last}")
                self._loaded[table] = length

    def lose_power(self, random):
        """The store trusts no write-ahead log, so any commits since the checkpoint may go."""
        self._states = [random.choice(self._states)]
        self.roll_back()

    def empty(self):
        self._deleted_events += self._loaded["events"]
        self._states = [dict.fromkeys(_NUMBERED_BY, 0) | dict.fromkeys(_INDEXED, ())]
        self.roll_back()
        if self._deleted_events > 500:
            self._deleted_events = 0
            self._real.execute("CHECKPOINT")  # Or scans would slow down over the deleted rows.

    def rows(self, table, *, durable):
        return self._rows[table][: self._states[0 if durable else -1][table]]

    def _loaded_database(self, query=""):
        for table in (table for table in _INDEXED if table in query):
            # A flush reads back what it has just added to a derived table.
            rows = tuple(self._rows[table]) if table in _DERIVED else self._states[-1][table]
            if rows != self._loaded[table]:
                self._real.execute(f"DELETE FROM {table}")
                append_rows(self._real, table, rows)
                self._loaded[table] = rows
        for table in _NUMBERED_BY:
            length = self._states[-1][table]
            if rows := self._rows[table][self._loaded[table] : length]:
                with self._real.appender(table) as appender:
                    appender.append_rows(rows)
                self._loaded[table] = length
        return self._real

    def _state(self):
        return {
            table: tuple(rows) if table in _INDEXED else len(rows)
            for table, rows in self._rows.items()
        }
