"""Reaching past the runtime into a store of either kind."""

from pathlib import Path

from tests.storage import records


def opened(store):
    if isinstance(store, Path):
        return records.opened(store)
    from tests.postgres.stores import opened_host

    return opened_host(store)


def sql(store, statements):
    """Runs SQL as a plain client of its database. A folder must be closed."""
    if isinstance(store, Path):
        return records.sql(store, statements)
    import psycopg

    url, _, schema = store.partition("?schema=")
    with psycopg.connect(url) as connection:
        connection.execute("SELECT set_config('search_path', %s, true)", [schema])
        cursor = connection.execute(statements)
        return cursor.fetchall() if cursor.description else []
