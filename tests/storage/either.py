"""Reaching past the runtime into a store of either kind."""

from pathlib import Path

from affidavit.storage.local.store import FolderStore
from tests.storage import records


def class_of(store):
    if isinstance(store, Path):
        return FolderStore
    from affidavit.storage.postgres.store import PostgresStore

    return PostgresStore


def opened(store):
    if isinstance(store, Path):
        return records.opened(store)
    from tests.postgres.stores import opened_host

    return opened_host(store)


def sql(store, statements, isolation="READ_COMMITTED"):
    """Runs SQL as a plain client of its database. A folder must be closed."""
    if isinstance(store, Path):
        return records.sql(store, statements)
    import psycopg

    url, _, schema = store.partition("?schema=")
    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel[isolation]
        connection.execute("SELECT set_config('search_path', %s, true)", [schema])
        cursor = connection.execute(statements)
        return cursor.fetchall() if cursor.description else []


def tables_of(url):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    return [name for (name,) in sql(url, query)]


def copy_as_if_killed(url, new_url):
    """The schema as its hosts would leave it, once their leases had gone."""
    with opened(new_url):
        pass
    source = url.partition("?schema=")[2]
    tables = set(tables_of(url)) - {"hosts", "leases", "letters", "notifiers"}
    copies = (f"DELETE FROM {name}; INSERT INTO {name} TABLE {source}.{name}" for name in tables)
    fixes = "UPDATE head SET home = tableoid", "UPDATE open_runs SET host = NULL"
    sql(new_url, ";".join([*copies, *fixes]), isolation="REPEATABLE_READ")
