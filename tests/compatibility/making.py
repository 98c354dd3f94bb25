"""Makes a store, packets and an archive from format 1's flows, and notes what they hold.

    python tests/compatibility/making.py FLOWS WORK

FLOWS is the folder format1, and WORK a new one. Its `stored.tar.xz` was made so, and is never made
again. The tests run this in another version of Python.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import affidavit as af
from affidavit.contracts.values.codec import readable

SECRETS = {"STOCK_KEY": "sk-0123456789-not-real"}
SHELVES = {"shelves": ["pots", "gone", "pans"]}


def first_session(runtime, refund, stocktake):
    for run_id, cents in [("accepted", 4_900), ("rejected", 90_000), ("waiting", 15_000)]:
        runtime.run(refund.flow, {"order_id": refund.place_order("lamp", cents)}, run_id=run_id)
    runtime.run(refund.flow, {"order_id": "A-1001"}, run_id="erased")
    runtime.erase(run_id="erased", by="ops")
    for run_id in ("counted", "asking", "unknown", "forked"):
        runtime.run(stocktake.flow, SHELVES, run_id=run_id)
    for run_id, line in [("counted", "done"), ("unknown", "lost")]:
        runtime.answer(run_id, line, by="ops")
        runtime.resume(run_id, stocktake.flow)
    runtime.fork("forked", stocktake.flow)
    runtime.replay("counted", stocktake.flow)
    runtime.rejudge("rejected", af.Policy(advisory_checks=["within_limit"]), by="ops")
    runtime.archive("archive")


def die_after_paying(refund):
    """Leaves its commits in the journal, and a write with an intent and no receipt."""
    order_id, shop = refund.place_order("vase", 2_500), refund.shop

    @refund.contextmanager
    def fatal_shop():
        with shop() as db:
            yield db
            paid = db.execute("SELECT 1 FROM refunds WHERE order_id = ?", [order_id]).fetchone()
        if paid:
            os.kill(os.getpid(), signal.SIGKILL)

    refund.shop = fatal_shop
    af.run(refund.flow, {"order_id": order_id}, store="store", run_id="interrupted")


def export_signed(runtime, run_ids):
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    Path("public.pem").write_bytes(public)
    for run_id in run_ids:
        runtime.export(run_id, f"{run_id}.zip", key=private)


def export_and_note(runtime):
    export_signed(runtime, ["counted", "accepted", "waiting", "interrupted"])
    traces = {run.id: readable(runtime.trace(run.id)) for run in runtime.runs()}
    noted = {"head": runtime.audit().head, "traces": traces}
    Path("expected.json").write_text(json.dumps(noted, indent=1))


def main(flows, work, part=None):
    if part is None:
        shutil.copytree(flows, work, ignore=shutil.ignore_patterns("*.xz", "__pycache__"))
    os.chdir(work)
    sys.path.insert(0, work)
    import refund
    import stocktake

    if part == "die":
        return die_after_paying(refund)
    with af.open_sync_runtime("store", secrets=SECRETS) as runtime:
        first_session(runtime, refund, stocktake)
    assert subprocess.call([sys.executable, __file__, flows, work, "die"]) == -signal.SIGKILL
    # Opening recovers a store, so what it holds is read from a copy.
    with af.open_sync_runtime(
        shutil.copytree("store", "copy", ignore=lambda *_: ["store.socket"])
    ) as runtime:
        export_and_note(runtime)
    shutil.rmtree("copy")
    Path("store/store.socket").unlink()


if __name__ == "__main__":
    main(*map(os.path.abspath, sys.argv[1:3]), *sys.argv[3:])
