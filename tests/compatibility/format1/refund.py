"""examples/refund.py as it made the stored runs. Their plans cover its source, so it stays."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import affidavit as af

STORE = Path(".affidavit")
SHOP = STORE / "refund-shop.sqlite"
LIMIT_CENTS = 20_000
APPROVAL_CENTS = 10_000

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (
    number INTEGER PRIMARY KEY, idempotency_key TEXT UNIQUE, order_id TEXT, cents INTEGER
);
INSERT OR IGNORE INTO orders VALUES ('A-1001', 'kettle', 4900), ('A-1002', 'piano', 250000);
"""


@dataclass(frozen=True)
class Order:
    id: str
    item: str
    cents: int
    refunded: bool


@contextmanager
def shop() -> Iterator[sqlite3.Connection]:
    SHOP.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(SHOP)) as connection, connection:
        connection.executescript(SCHEMA)
        yield connection


# Tools: the only way in which the flow touches the shop.


@af.tool(effect="read")
def get_order(order_id: str) -> Order:
    with shop() as db:
        row = db.execute("SELECT item, cents FROM orders WHERE id = ?", [order_id]).fetchone()
        refunded = db.execute("SELECT 1 FROM refunds WHERE order_id = ?", [order_id]).fetchone()
    if row is None:
        raise af.ToolError(f"The shop has no order {order_id!r}. Try A-1001 or A-1002.")
    return Order(order_id, *row, refunded=refunded is not None)


def is_large(cents: int) -> bool:
    return cents > APPROVAL_CENTS


# After a crash, an idempotent write is sent again with the same key, and the shop pays a key once.
@af.tool(effect="write", idempotent=True, approval=is_large)
def refund(order_id: str, cents: int, ctx: af.Context) -> str:
    key = ctx.idempotency_key
    with shop() as db:
        db.execute("INSERT OR IGNORE INTO refunds VALUES (NULL, ?, ?, ?)", [key, order_id, cents])
        paid = db.execute("SELECT number FROM refunds WHERE idempotency_key = ?", [key]).fetchone()
    return f"R-{paid[0]}"


# The flow: look the order up, check it, pay. If a check fails, `payment` never starts.

flow = af.Flow("refund", budget=af.Budget(seconds=30, calls=5))


@flow.step(tools=[get_order])
def order(order_id: str) -> Order:
    return get_order(order_id)


@flow.check
def within_limit(order: Order) -> af.Finding:
    reason = f"the order is for {dollars(order.cents)} and the limit is {dollars(LIMIT_CENTS)}"
    return af.Finding(order.cents <= LIMIT_CENTS, reason)


@flow.check
def not_refunded_yet(order: Order) -> bool:
    return not order.refunded


@flow.step(tools=[refund])
def payment(order: Order) -> str:
    return refund(order.id, order.cents)


def dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"


def place_order(item: str, cents: int) -> str:
    with shop() as db:
        [count] = db.execute("SELECT count(*) FROM orders").fetchone()
        order_id = f"A-{1001 + count}"
        db.execute("INSERT INTO orders VALUES (?, ?, ?)", [order_id, item, cents])
    return order_id


def paid_back(order_id: str) -> str:
    with shop() as db:
        rows = db.execute("SELECT cents FROM refunds WHERE order_id = ?", [order_id]).fetchall()
    return f"The shop has paid back {dollars(sum(cents for (cents,) in rows))} on {order_id}."
