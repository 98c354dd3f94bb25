"""A copy of the example as a real process, and a customer who talks to it over HTTP."""

import itertools
import os
import runpy
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2

from tests.paths import ROOT
from tests.processes import listening, python
from tests.waiting import eventually

EXAMPLE = ROOT / "examples" / "support"
PATIENT = {"SUPPORT_FOLLOW_UP_SECONDS": "0.3", "SUPPORT_DAILY_USD": "0.20"}
"""Nothing expires, however slow the machine is."""
IMPATIENT = {"SUPPORT_APPROVAL_SECONDS": "0.3", "SUPPORT_PAYMENT_SECONDS": "0.3"}
"""For customers and approvers who never answer."""


class Service:
    def __init__(self, folder, settings):
        self.folder, self.store = folder, settings.get("AFFIDAVIT_STORE", folder / ".affidavit")
        shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns(".*", "shop.sqlite*"))
        ours = ("AFFIDAVIT_", "SUPPORT_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self.environment |= settings
        self.changes = []
        """Each request that it has answered, other than a GET."""
        with closing(sqlite3.connect(folder / "shop.sqlite")) as db:
            db.executescript(runpy.run_path(str(folder / "shop.py"))["SCHEMA"])

    def python(self, *arguments, **options):
        return python(*arguments, cwd=self.folder, env=self.environment, **options)

    def command(self, line):
        with self.python("-m", "affidavit", *line.split(), stdout=subprocess.PIPE) as process:
            return process.communicate(timeout=120)[0]

    def edit(self, old, new):
        path = self.folder / "flows.py"
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    @contextmanager
    def running(self):
        supervisor = Path(__file__).with_name("supervisor.py")
        with (
            listening() as (socket, self.client),
            self.python(supervisor, socket, pass_fds=[socket], stdin=subprocess.PIPE) as process,
        ):
            self._supervisor = process
            yield self
            process.stdin.close()
            assert process.wait(60) == 0

    def kill_and_restart(self):
        print(file=self._supervisor.stdin, flush=True)

    def request(self, method, path, body=None):
        """Gives the response, and whether a crash made it send the request again."""
        for tries in itertools.count():
            try:
                response = self.client.request(method, path, json=body)
            except (httpx2.NetworkError, httpx2.RemoteProtocolError):
                assert tries < 100
            else:
                if method != "GET":
                    self.changes.append(path)
                return response, tries > 0

    def shop(self, query, *values):
        with closing(sqlite3.connect(self.folder / "shop.sqlite", timeout=60)) as db, db:
            return [row[0] for row in db.execute(query, values)]


class Customer:
    """In one conversation, about their one order."""

    def __init__(self, service, number, conversation="web"):
        self._service, self._number, self._messages = service, number, itertools.count(1)
        self.name, self.order_id = f"c{number}", f"A-{number}"
        self._path = f"/customers/{self.name}/conversations/{conversation}"

    def on_the_phone(self):
        return Customer(self._service, self._number, "phone")

    def _send(self, method, path, body=None):
        response, _ = self._service.request(method, path, body)
        assert response.is_success, response.text
        return response

    def orders(self, item):
        return self._send("PUT", f"{self._path}/orders/{self.order_id}", {"item": item}).json()

    def pays(self):
        event = {"event_id": f"evt-{self.name}", "order_id": self.order_id}
        self._send("POST", "/webhooks/payments", event)

    def has_paid_for_a_desk(self):
        row = "INSERT INTO orders VALUES (?, ?, 'desk', 25000, 'paid')"
        self._service.shop(row, self.order_id, self.name)

    def says(self, text):
        path = f"{self._path}/messages/{next(self._messages)}"
        return self._send("PUT", path, {"text": text}).json()

    def transcript(self):
        return self._send("GET", self._path).json()

    def waits_to_read(self, words):
        eventually(lambda: words in "".join(self.transcript()), pause_seconds=0.2)

    def stock(self):
        """What is set aside for the order."""
        return self._service.shop("SELECT item FROM reservations WHERE order_id = ?", self.order_id)

    def posts(self):
        """What the staff have been told about this customer."""
        query = "SELECT text FROM posts WHERE text LIKE ? OR text LIKE ? ORDER BY rowid"
        return self._service.shop(query, f"%chat-{self.name}-%", f"%order-{self.order_id}")

    def link(self, position=0):
        return eventually(lambda: self.posts()[position:], pause_seconds=0.1)[0].split()[-1]

    def gets_a_decision(self, position=0, **decision):
        body = {"by": "dana", **decision}
        response, repeated = self._service.request("POST", self.link(position), body)
        if not response.is_success:
            assert repeated and response.json()["code"] == "request.answered", response.text

    def ending(self):
        """All that the customer, the staff and the shop have seen, with A-1 for the order's id."""
        shop, order_id = self._service.shop, self.order_id
        lines = [
            *self.transcript(),
            *(f"phone, {line}" for line in self.on_the_phone().transcript()),
            *(f"staff: {post.partition(' /webhooks/')[0]}" for post in self.posts()),
            *shop("SELECT 'order: ' || status FROM orders WHERE id = ?", order_id),
            *(f"stock: {item}" for item in self.stock()),
            *shop("SELECT 'refund: ' || cents FROM refunds WHERE order_id = ?", order_id),
        ]
        return [line.replace(order_id, "A-1") for line in lines]
