"""Making and migrating a store's schema, safely when many hosts start at once."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from uuid import uuid4
from zlib import crc32

from attrs import evolve

from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address
from affidavit.storage.postgres import failures
from affidavit.storage.postgres.link import Link

_FILES = files("affidavit.storage.postgres.migrations")
MIGRATIONS: Sequence[str] = [
    _FILES.joinpath(name).read_text("utf-8") for name in ("001_tables.sql",)
]
_TABLES = """
    SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = $1 AND relkind IN ('r', 'p', 'v', 'm', 'f')
"""
_SIZE = """
    SELECT coalesce(sum(pg_total_relation_size(pg_class.oid)), 0)
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE nspname = $1 AND relkind = 'r'
"""


def exists(address: Address) -> bool:
    with closing(Link(address)) as link:
        return link.retrying(lambda: _version(link)) > 0


def size(address: Address) -> int:
    """In bytes, with its indexes."""
    with closing(Link(address)) as link:
        return int(link.value(_SIZE, address.schema))


@contextmanager
def scratch(beside: Address, prefix: str) -> Iterator[Address]:
    """A new schema in the same database, which is dropped on leaving."""
    address = evolve(beside, schema=f"{prefix}_{uuid4().hex[:12]}")
    with closing(Link(address)) as link:
        link.rows(f'CREATE SCHEMA "{address.schema}"')
    try:
        yield address
    finally:
        with closing(Link(address)) as link:
            link.rows(f'DROP SCHEMA "{address.schema}" CASCADE')


def prepare(link: Link) -> None:
    if link.retrying(lambda: _version(link)) < len(MIGRATIONS):
        link.retrying(lambda: _migrate_alone(link))


def _version(link: Link) -> int:
    tables = {name for (name,) in link.once(_TABLES, link.address.schema)}
    if not tables:
        return 0
    if not {"head", "commits", "events", "tombstones"} <= tables:
        raise Refusal(
            "store.invalid",
            f"{link.address} is not an Affidavit store: its schema has other tables. Name a new "
            "schema with ?schema=NAME.",
        )
    match link.once("SELECT version FROM affidavit.head"):
        case [(int(version),)] if version <= len(MIGRATIONS):
            return version
        case [(version,)]:
            raise failures.newer(link.address, version, len(MIGRATIONS))
    raise Refusal(
        "store.damaged", f"The store {link.address} is damaged: its table `head` is empty."
    )


def _migrate_alone(link: Link) -> None:
    with link.connection.transaction():
        migrate(link, uuid4().hex)


def migrate(link: Link, store_id: str) -> int:
    """Must begin a transaction. Gives the version that it found. A new store gets that id."""
    schema = link.address.schema
    link.once("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    link.once("SELECT pg_advisory_xact_lock($1)", crc32(f"affidavit {schema}".encode()))
    if (version := _version(link)) == len(MIGRATIONS):
        return version
    if (encoding := link.once("SHOW server_encoding")[0][0]) != "UTF8":
        message = f"The database of {link.address} has the encoding {encoding}. Use one with UTF8."
        raise Refusal("store.invalid", message)
    if version:
        link.once("SELECT FROM affidavit.head FOR NO KEY UPDATE")
    # IF NOT EXISTS would need the right to create a schema, even where there is one.
    elif not link.once("SELECT 1 FROM pg_namespace WHERE nspname = $1", schema):
        link.once(f'CREATE SCHEMA "{schema}"')
    functions = (_FILES.joinpath(n).read_text("utf-8") for n in ("functions.sql", "erasure.sql"))
    for script in (*MIGRATIONS[version:], *functions):
        link.once(script)
    if not version:
        first = "INSERT INTO affidavit.head (version, store, hash, home) VALUES (0, $1, $1, 0)"
        link.once(first, store_id)
        link.once("UPDATE affidavit.head SET home = tableoid")
        link.once("INSERT INTO affidavit.commits VALUES (0, 0, '[]', $1)", store_id)
    link.once("UPDATE affidavit.head SET version = $1", len(MIGRATIONS))
    link.once("SELECT affidavit.fence_all(), affidavit.be_durable()")
    return version
