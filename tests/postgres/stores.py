"""A store in PostgreSQL with no runtime around it."""

from contextlib import contextmanager

from affidavit.storage.addresses import place_of
from affidavit.storage.postgres.store import PostgresStore


@contextmanager
def opened_host(url, lease_seconds=30, payload_store=None):
    store = PostgresStore(place_of(url), lease_seconds, payload_store)
    try:
        store.open()
        yield store
    finally:
        store.locks.close()
        store.close()
