"""A PostgreSQL server to measure on."""

import secrets
import sys
from contextlib import contextmanager
from pathlib import Path

THROWAWAY = "throwaway"
sys.path.append(str(Path(__file__).parents[1]))  # For the tests' servers.


def add_postgres_option(parser, **more):
    parser.add_argument(
        "--postgres",
        nargs="?",
        const=THROWAWAY,
        metavar="URL",
        help="the database to make scratch schemas in; with no URL, a new server on loopback",
        **more,
    )


@contextmanager
def server(url):
    """Gives a URL, or `None` for none. A new server has PostgreSQL's defaults, so it syncs."""
    if url != THROWAWAY:
        yield url
        return
    from tests.postgres.servers import Postgres

    with Postgres() as postgres:
        yield postgres.database.url()


class Schema:
    """What an engine is given in place of a folder."""

    def __init__(self, url):
        self.url, self.name = url, f"bench_{secrets.token_hex(4)}"

    def url_with(self, parameter):
        return f"{self.url}{'&' if '?' in self.url else '?'}{parameter}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def __enter__(self):
        self.execute(f"CREATE SCHEMA {self.name}")
        return self

    def __exit__(self, *_):
        self.execute(f"DROP SCHEMA {self.name} CASCADE")


def store_in(place):
    """For `af.open_runtime`."""
    return place.url_with(f"schema={place.name}") if isinstance(place, Schema) else place / "store"
