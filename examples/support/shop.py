"""Stands in for the systems around the service: orders, payments and the staff's chat channel.

Each change is safe to ask for twice, as a payment provider's is when it is given a key.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

Item = Literal["kettle", "desk"]
PRICES_CENTS: dict[Item, int] = {"kettle": 4_900, "desk": 25_000}

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, conversation TEXT, item TEXT, cents INTEGER, status TEXT
);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT UNIQUE, cents INTEGER);
CREATE TABLE IF NOT EXISTS posts (key TEXT PRIMARY KEY, text TEXT);
"""


@contextmanager
def database() -> Iterator[sqlite3.Connection]:
    path = os.environ.get("SUPPORT_SHOP", "shop.sqlite")
    with closing(sqlite3.connect(path, timeout=60)) as db, db:
        db.row_factory = sqlite3.Row
        db.executescript(SCHEMA)
        yield db


def add_order(order_id: str, conversation: str, item: Item) -> int:
    """Gives its price in cents."""
    row = [order_id, conversation, item, PRICES_CENTS[item]]
    with database() as db:
        db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, 'unpaid')", row)
    return PRICES_CENTS[item]


def set_status(order_id: str, status: str) -> None:
    with database() as db:
        db.execute("UPDATE orders SET status = ? WHERE id = ?", [status, order_id])


def find_order(order_id: str, conversation: str) -> dict | None:
    query = "SELECT id, item, cents, status FROM orders WHERE id = ? AND conversation = ?"
    with database() as db:
        row = db.execute(query, [order_id, conversation]).fetchone()
    return dict(row) if row else None


def refund(key: str, order_id: str, cents: int) -> bool:
    """False if the order has been refunded under another key."""
    with database() as db:
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [key, order_id, cents])
        return db.execute("SELECT 1 FROM refunds WHERE key = ?", [key]).fetchone() is not None


def tell_staff(key: str, text: str) -> None:
    with database() as db:
        if db.execute("INSERT OR IGNORE INTO posts VALUES (?, ?)", [key, text]).rowcount:
            print(f"To the staff: {text}", flush=True)


def dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"
