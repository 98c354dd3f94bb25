import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.paths import ROOT

REFUND = ROOT / "examples" / "refund.py"


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def refunds(folder):
    with closing(sqlite3.connect(folder / ".affidavit" / "refund-shop.sqlite")) as shop:
        return shop.execute("SELECT order_id, cents FROM refunds ORDER BY number").fetchall()


def test_each_tour_pays_one_refund_stops_one_and_replays(tmp_path):
    for _ in range(2):
        tour = python(tmp_path, REFUND)
        assert tour.returncode == 0, tour.stderr
        assert all(word in tour.stdout for word in ("accepted:", "rejected:", "acceptable:"))
    assert refunds(tmp_path) == [("A-1003", 3500), ("A-1005", 3500)]


@pytest.mark.slow
def test_from_the_command_line_an_order_is_refunded_once_and_only_within_the_limit(tmp_path):
    def status(order_id):
        arguments = ["run", REFUND, "--input", f"order_id={order_id}", "--json", "--store", "store"]
        return json.loads(python(tmp_path, "-m", "affidavit", *arguments).stdout)["status"]

    statuses = [status(order_id) for order_id in ("A-1001", "A-1001", "A-1002", "A-0")]
    assert statuses == ["accepted", "rejected", "rejected", "failed"]
    assert refunds(tmp_path) == [("A-1001", 4900)]
