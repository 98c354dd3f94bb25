"""A DuckDB instance apart from the store's, for work on a copy of some of its rows."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb

from affidavit.storage.disk import DUCKDB_SETTINGS, Connection, hide_progress
from affidavit.storage.migrations import runner

_VIEW = re.compile(r"^CREATE (?:OR REPLACE )?VIEW .*?;$", re.MULTILINE | re.DOTALL)


@contextmanager
def scratch_database(folder: Path) -> Iterator[Connection]:
    """In memory. What doesn't fit there spills into `folder`."""
    settings = {**DUCKDB_SETTINGS, "temp_directory": str(folder / "spill")}
    with closing(duckdb.connect(":memory:", config={**settings})) as connection:
        hide_progress(connection)
        yield connection


def add_views(connection: Connection) -> None:
    """The store's, over a table `events`."""
    for migration in runner.shipped():
        for view in _VIEW.findall(migration):
            connection.execute(view)
