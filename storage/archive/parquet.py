"""One batch's tables, as Parquet files in a scratch folder."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.chain import Entry
from affidavit.storage.blobs import LARGEST_INLINE_BYTES, Blob, Form
from affidavit.storage.locks import lock_folder
from affidavit.storage.maintenance import OneSession, WithLabels
from affidavit.storage.migrations.runner import add_views
from affidavit.storage.sql import (
    EVENT_COLUMNS,
    Connection,
    has_labels,
    literal,
    scratch_database,
    streamed,
)

VIEWS = ("runs", "steps", "calls", "artifacts", "evidence", "findings", "replays")
RECORD = ("events", "payloads")
"""The tables from which those of `VIEWS` are derived."""

_SCRATCH_PREFIX = "affidavit-batch-"
_PAYLOADS = """
    CREATE TABLE payloads (
        store VARCHAR, tenant VARCHAR, ref VARCHAR, size BIGINT,
        slice INTEGER, data BLOB, parts BLOB
    )
"""


def file_of(scratch: Path, table: str) -> Path:
    return scratch / f"{table}.parquet"


def write(
    connection: Connection, query: str, scratch: Path, table: str, group_rows: int = 16_384
) -> None:
    options = f"FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE {group_rows}"
    connection.execute(f"COPY ({query}) TO {literal(file_of(scratch, table))} ({options})")


def write_payloads(
    scratch: Path,
    store_id: str,
    tenant: str,
    blobs: Sequence[Blob],
    erased: Collection[Ref],
    external: Mapping[Ref, bytes],
) -> None:
    """Long blobs go in slices, so that a reader's memory is bounded. What is lost is left out.

    `external` has the bytes of those that are external.
    """

    def rows() -> Iterator[tuple[object, ...]]:
        for _, ref, size, form, content in blobs:
            if form is Form.RECIPE:
                yield ref, size, 0, None, content
            elif (data := content if form is Form.INLINE else external.get(ref)) is not None:
                for number, start in enumerate(range(0, len(data) or 1, LARGEST_INLINE_BYTES)):
                    yield ref, size, number, data[start : start + LARGEST_INLINE_BYTES], None
        yield from ((ref, None, 0, None, None) for ref in sorted(erased))

    with scratch_database(scratch) as connection:
        connection.execute(_PAYLOADS)
        with connection.appender("payloads") as appender:
            appender.append_rows([(store_id, tenant, *row) for row in rows()])
        write(connection, "FROM payloads", scratch, "payloads", group_rows=2048)


def write_views(scratch: Path, store_id: str) -> None:
    with scratch_database(scratch) as connection:
        connection.execute(
            f"CREATE TABLE events AS SELECT {EVENT_COLUMNS} FROM {_read(scratch, 'events')}"
        )
        add_views(connection)
        for view in VIEWS:
            write(connection, f"SELECT {literal(store_id)} AS store, * FROM {view}", scratch, view)


def read_runs(scratch: Path) -> dict[str, list[Entry]]:
    with scratch_database(scratch) as connection:
        rows = streamed(connection, f"SELECT {EVENT_COLUMNS} FROM {_read(scratch, 'events')}")
        runs: dict[str, list[Entry]] = {}
        for entry in map(Entry._make, rows):
            runs.setdefault(entry.run_id, []).append(entry)
        return runs


def read_payloads(scratch: Path) -> tuple[dict[Ref, Blob], set[Ref]]:
    """The blobs, unchecked, and the references that were erased."""
    blobs, erased = {}, set()
    query = f"SELECT tenant, ref, size, parts, data FROM {_read(scratch, 'payloads')}"
    with scratch_database(scratch) as connection:
        for key, slices in groupby(streamed(connection, query), itemgetter(0, 1, 2, 3)):
            tenant, ref, size, parts = key
            if size is None:
                erased.add(ref)
            elif parts is not None:
                blobs[ref] = Blob(tenant, ref, size, Form.RECIPE, parts)
            else:
                blobs[ref] = Blob(tenant, ref, size, Form.INLINE, b"".join(s[4] for s in slices))
    return blobs, erased


def read_endings(scratch: Path) -> list[tuple[str, int, str | None]]:
    """Each run's id and time of sealing, and then each replay's, with the run that it is of."""
    query = f"""
        SELECT run_id, epoch_us(ended_at), NULL FROM {_read(scratch, "runs")}
        UNION ALL
        SELECT replay_id, epoch_us(ended_at), run_id FROM {_read(scratch, "replays")}
        ORDER BY 3 NULLS FIRST
    """
    with scratch_database(scratch) as connection:
        return connection.execute(query).fetchall()


def read_run_ids(scratch: Path, wanted: OneSession | WithLabels) -> list[str]:
    if isinstance(wanted, OneSession):
        meant = f"try(body ->> 'session') = {literal(wanted.session)}"
    else:
        meant = has_labels(wanted.labels)
    query = f"SELECT run_id FROM {_read(scratch, 'events')} WHERE kind = 'run.started' AND {meant}"
    with scratch_database(scratch) as connection:
        return [run_id for (run_id,) in connection.execute(query).fetchall()]


def _read(scratch: Path, table: str) -> str:
    return f"read_parquet({literal(file_of(scratch, table))}, hive_partitioning = false)"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, locked so that `remove_abandoned` passes it over."""
    with ExitStack() as stack:
        name = stack.enter_context(
            TemporaryDirectory(prefix=_SCRATCH_PREFIX, ignore_cleanup_errors=True)
        )
        if unlock := lock_folder(Path(name)):
            stack.callback(unlock)
        yield Path(name)


def remove_abandoned() -> None:
    """Remove this user's scratch folders that no process has locked. An empty one may be new."""
    for folder in Path(gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            own = folder.lstat().st_uid == os.getuid()
            if own and os.listdir(folder) and (unlock := lock_folder(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                unlock()
