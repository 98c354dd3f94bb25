"""Stands in for the systems around the service: orders, stock, payments and the staff's channel.

Each change is safe to ask for twice, as a payment provider's is when it is given a key.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

Item = Literal["kettle", "desk", "lamp"]
PRICES_CENTS: dict[Item, int] = {"kettle": 4_900, "desk": 25_000, "lamp": 3_500}
STOCK: dict[Item, int] = {"kettle": 500, "desk": 200, "lamp": 0}

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, customer TEXT, item TEXT, cents INTEGER, status TEXT
);
CREATE TABLE IF NOT EXISTS reservations (order_id TEXT PRIMARY KEY, item TEXT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS posts (key TEXT PRIMARY KEY, text TEXT);
"""


@contextmanager
def database() -> Iterator[sqlite3.Connection]:
    path = os.environ.get("SUPPORT_SHOP", "shop.sqlite")
    with closing(sqlite3.connect(path, timeout=60)) as db, db:
        db.row_factory = sqlite3.Row
        db.executescript(SCHEMA)
        yield db


def add_order(order_id: str, customer: str, item: Item) -> int:
    """Gives its price in cents."""
    row = [order_id, customer, item, PRICES_CENTS[item]]
    with database() as db:
        db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, 'unpaid')", row)
    return PRICES_CENTS[item]


def set_status(order_id: str, status: str) -> None:
    with database() as db:
        db.execute("UPDATE orders SET status = ? WHERE id = ?", [status, order_id])


def cancel_order(order_id: str) -> None:
    set_status(order_id, "cancelled")


def reserve(order_id: str, item: Item) -> bool:
    """False if it is sold out."""
    with database() as db:
        db.execute("INSERT OR IGNORE INTO reservations VALUES (?, ?)", [order_id, item])
        [taken] = db.execute("SELECT count(*) FROM reservations WHERE item = ?", [item]).fetchone()
        if taken > STOCK[item]:
            db.rollback()
        return taken <= STOCK[item]


def release(order_id: str) -> None:
    with database() as db:
        db.execute("DELETE FROM reservations WHERE order_id = ?", [order_id])


def find_order(order_id: str, customer: str) -> dict | None:
    query = "SELECT id, item, cents, status FROM orders WHERE id = ? AND customer = ?"
    with database() as db:
        row = db.execute(query, [order_id, customer]).fetchone()
    return dict(row) if row else None


def refund(key: str, order_id: str, cents: int) -> None:
    """Pays once for each key, however often the order has been refunded."""
    with database() as db:
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [key, order_id, cents])


def tell_staff(key: str, text: str) -> None:
    with database() as db:
        if db.execute("INSERT OR IGNORE INTO posts VALUES (?, ?)", [key, text]).rowcount:
            print(f"To the staff: {text}", flush=True)


def dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"
