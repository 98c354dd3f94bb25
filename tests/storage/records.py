"""Chained entries as the recorder would make them, and ways to mistreat a store."""

import json
from contextlib import closing, contextmanager, suppress
from functools import partial

import duckdb
import pytest

from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry, entry_hash
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import unstructure
from affidavit.storage.disk import Disk
from affidavit.storage.local.store import FolderStore


def payload(value):
    return Payload.of(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


class Run:
    def __init__(self, run_id, tenant="acme", entries=()):
        self.id = run_id
        self.tenant = tenant
        self.entries = list(entries)

    def event(self, kind, /, **fields):
        seq = len(self.entries) + 1
        previous = self.entries[-1].hash if self.entries else ""
        body = json.dumps({**fields, "causes": [seq - 1][: seq - 1]}, separators=(",", ":"))
        columns = self.tenant, self.id, seq, 1_700_000_000_000_000 + seq * 1_000_000, kind, body
        self.entries.append(Entry(*columns, entry_hash(previous, *columns)))
        return self.entries[-1]

    def record(self, event):
        return self.event(event.kind, **unstructure(event))

    def started(self, flow="refund", mode="live", inputs=(), **fields):
        admission = {"name": flow, "fingerprint": "f" * 64, "inputs": list(inputs)}
        return self.event("run.started", flow=admission, mode=mode, seed="1", **fields)

    def step(self, store, value, *, sync=True):
        """Commits one event with one payload."""
        output = payload(value)
        entry = self.event("step.finished", step=f"s{len(self.entries)}", output=output.ref)
        store.write([entry], [(self.tenant, output)])
        if sync:
            store.sync()
        return output


def sql(path, statements):
    """Runs SQL on a closed store as a plain DuckDB client."""
    with duckdb.connect(path / "store.duckdb") as connection:
        return connection.execute(statements).fetchall()


def files(path):
    return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def opened(path, **options):
    return closing(FolderStore.open(path, **options))


@contextmanager
def refused(code, *words):
    with pytest.raises(Refusal) as caught:
        yield
    assert caught.value.code == code, caught.value
    for word in words:
        assert word in caught.value.message


class Crash(BaseException):
    pass


class FaultyDisk(Disk):
    """Raises `error` in place of the `at`-th change of those `named`, and notes every change."""

    CHANGES = "create pwrite fdatasync rename remove sync_folder commit checkpoint"

    def __init__(self):
        self.log = []
        self.fail(None)
        for name in self.CHANGES.split():
            setattr(self, name, partial(self._change, name, getattr(self, name)))

    def fail(self, error, *, named=CHANGES, at=1):
        self._error, self._named, self._left = error, named.split(), at

    def _change(self, name, real, *arguments):
        self._left -= name in self._named
        if self._error and self._left <= 0 and (name in self._named or self._error is Crash):
            raise self._error
        self.log.append(name)
        return real(*arguments)


def abandon(store, disk):
    """Leaves the files as a kill would."""
    disk.fail(Crash)
    with suppress(Crash):
        store.close()
