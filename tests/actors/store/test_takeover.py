"""Processes that share a store while one of them is killed, stopped or closed."""

import itertools
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, chdir, suppress
from pathlib import Path

import anyio
import httpx2
import pytest

import affidavit as af
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.actors.store.mailboxes import Mailboxes
from affidavit.actors.store.peers import Peers
from affidavit.actors.store.sharing import holder as hosting
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import next_entry
from affidavit.contracts.record.requests import Cancellation
from affidavit.storage.protocols import ForwardedRequest
from tests.processes import HEALTHCHECK_SECONDS, python, uvicorn
from tests.waiting import PATIENCE_SECONDS, eventually

HERE = Path(__file__).parent


def holder_of(store):
    with socket.socket(socket.AF_UNIX) as connection, chdir(store):
        connection.connect("store.socket")
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return str(struct.unpack("3i", peer)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the holder by SO_PEERCRED")
@pytest.mark.folder_only
def test_four_workers_lose_and_repeat_nothing_when_the_holder_is_killed(store, tmp_path):
    def logged(name):
        path = tmp_path / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    acknowledged, enough = set(), threading.Event()

    def load():
        # Every loader asks for the same orders, so workers race for each.
        for order in itertools.takewhile(lambda _: not enough.is_set(), itertools.count()):
            with suppress(httpx2.TransportError):
                client.put(f"/order-{order}").raise_for_status()
                acknowledged.add(f"order-{order}")

    with uvicorn(HERE / "bank.py", store, workers=4) as (server, client):
        eventually(lambda: sum(part == "2" for *_, part in logged("paid")) == 12)
        workers, holder = {pid for (pid,) in logged("ready")}, holder_of(store)
        assert len(workers) == 4
        assert holder in workers
        with ThreadPoolExecutor() as threads:
            loaders = [threads.submit(load) for _ in range(3)]
            try:
                eventually(lambda: len(acknowledged) >= 10)
                os.kill(int(holder), signal.SIGKILL)
                before = len(acknowledged)
                eventually(lambda: len(acknowledged) >= before + 10)
            finally:
                enough.set()
                (tmp_path / "go").touch()
        for loader in loaders:
            loader.result()
        # The worker that replaces the dead one resumes its runs, and starts three of its own.
        eventually(
            lambda: len({o for _, o in logged("entered") if o.startswith("slow")}) == 15,
            HEALTHCHECK_SECONDS + PATIENCE_SECONDS,
        )
        orders = acknowledged | {order for _, order in logged("entered")}
        assert {client.get(f"/{order}").json() for order in orders} == {"accepted"}
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0

    paid = Counter((order, int(part)) for _, order, part in logged("paid"))
    assert paid == Counter(itertools.product(orders, range(6)))
    owners = defaultdict(list)
    for pid, order in logged("entered"):
        owners[order].append(pid)
    moved = {order: pids for order, pids in owners.items() if len(pids) > 1}
    assert {f"slow-{holder}-{number}" for number in range(3)} <= moved.keys()
    assert {(pids[0], len(pids)) for pids in moved.values()} == {(holder, 2)}
    assert not {"store.socket", "owners.lock", "journal"} & set(os.listdir(store))
    with af.open_sync_runtime(store) as runtime:
        assert {run.id: run.status for run in runtime.runs()} == dict.fromkeys(orders, "accepted")
        assert runtime.audit().ok


OWNER = """
import sys, trio, affidavit as af

flow = af.Flow("held")
flow.step(lambda: sys.stdin.readline(), id="hold")

async def main():
    async with af.open_runtime(sys.argv[1]) as runtime:
        await runtime.start(flow, run_id="one")
        print(flush=True)
        await trio.sleep_forever()

trio.run(main)
"""


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("anyio_backend", "fate", "status"),
    [("trio", signal.SIGCONT, "accepted"), ("asyncio", signal.SIGKILL, "interrupted")],
)
@pytest.mark.folder_only
async def test_a_stopped_client_holds_up_no_one_and_its_run_is_running_through_a_takeover(
    store, anyio_backend, fate, status
):
    release, held, gone = anyio.Event(), anyio.Event(), anyio.Event()
    followed, waited = [], []

    async def hold():
        async with af.open_runtime(store):
            held.set()
            await release.wait()
        gone.set()

    async def follow():
        async for event in visitor.follow("one"):
            followed.append(event.kind)

    async def wait():
        waited.append((await visitor.wait("one")).status)

    async with anyio.create_task_group() as holder:
        holder.start_soon(hold)
        await held.wait()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with python("-c", OWNER, store, **pipes) as owner:
            await anyio.to_thread.run_sync(owner.stdout.readline)
            owner.send_signal(signal.SIGSTOP)
            async with af.open_runtime(store) as visitor, anyio.create_task_group() as tasks:
                tasks.start_soon(follow)
                tasks.start_soon(wait)
                assert (await visitor.get("one")).status == "running"
                release.set()
                await gone.wait()
                assert (await visitor.get("one")).status == "running"
                assert await visitor.runs(status="interrupted") == []
                print(file=owner.stdin, flush=True)
                owner.send_signal(fate)
    assert waited == [status]
    assert (followed[-1] == "run.sealed") is (status == "accepted")


@pytest.mark.anyio
@pytest.mark.folder_only
async def test_a_killed_clients_run_is_interrupted_and_free_for_another(runtime, store):
    with python("-c", OWNER, store, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        await anyio.to_thread.run_sync(owner.stdout.readline)
        async for _ in runtime.follow("one"):
            owner.kill()
    assert (await runtime.wait("one")).status == "interrupted"
    assert (await runtime.cancel("one")).status == "cancelled"
    assert (await runtime.audit()).ok


def test_nothing_more_is_taken_from_a_dead_client_once_one_of_its_commits_was_dropped():
    def commit(peer, *run_ids):
        entries = (next_entry(None, "t", run_id, e.RunResumed(), 0, ()) for run_id in run_ids)
        return sm.Commit(tuple(entries), (), peer=peer)

    peers = Peers(Mailboxes())
    peers.fence(("t", "taken"), peer=2, claimed_us=1)
    assert not peers.is_fenced(commit(1, "other"))
    assert peers.is_fenced(commit(1, "taken", "other"))
    assert peers.is_fenced(commit(1, "other"))
    assert not peers.is_fenced(commit(2, "taken"))


@pytest.mark.anyio
async def test_word_of_a_forwarded_request_of_the_last_holders_confirms_none_of_the_new_ones():
    async def forward_at(peers):
        heard, done = Reply(), Reply()
        peers.attach(sm.Attach((("t", "one"),)))
        peers.listen(sm.Listen(Reply()))
        peers.forward(sm.Forward(ForwardedRequest("t", "one", Cancellation(None)), done))
        peers.listen(sm.Listen(heard))
        return (await heard.wait())[0].number, done

    new = Peers(Mailboxes())
    (stale, _), (number, done) = await forward_at(Peers(Mailboxes())), await forward_at(new)
    new.handled(sm.Handled(stale, None))
    new.handled(sm.Handled(number, ("run.sealed", "It has ended.")))
    with pytest.raises(af.Refusal, match="ended"):
        await done.wait()


@pytest.mark.anyio
async def test_a_cancel_that_reaches_a_closing_owner_is_carried_out_by_its_sender(runtime, store):
    flow, sent, closing = af.Flow("slow"), anyio.Event(), anyio.Event()

    @af.tool(effect="write")
    async def pay() -> None:
        sent.set()
        await anyio.sleep_forever()

    @flow.step(tools=[pay])
    async def payment() -> None:
        await pay()

    async def own():
        async with af.open_runtime(store, grace_seconds=0.4) as owner:
            await owner.start(flow, run_id="one")
            await sent.wait()
            closing.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(own)
        await closing.wait()
        run = await runtime.cancel("one")
    assert (run.status, run.failure.code) == ("waiting", "run.cancelled")


@pytest.mark.anyio
@pytest.mark.folder_only
async def test_what_cannot_cross_the_socket_is_refused_and_stops_no_one(runtime, store):
    flow = af.Flow("large")
    flow.step(lambda size: "x" * size, id="make")
    large = await runtime.run(flow, {"size": 2**20})
    limits = af.Limits(max_payload_bytes=2**19, max_message_bytes=2**20)
    async with af.open_runtime(store, limits=limits) as client:
        with pytest.raises(af.Refusal, match="their limits is 1,048,576"):
            await client.get(large.id)
        for anchor in (object(), "x" * 2**20, "\ud800", 5):
            with pytest.raises(af.Refusal):
                await client.audit(anchor)
        assert (await client.run(flow, {"size": 5})).status == "accepted"
    async with af.open_runtime(store.with_name("tight"), limits=limits) as holder:
        async with af.open_runtime(store.with_name("tight")) as client:
            with pytest.raises(af.Refusal, match="their limits is 1,048,576"):
                await client.run(flow, {"size": 2**20}, run_id="too-large")
        assert (await holder.audit()).ok
    async with af.open_runtime(store.with_name("tight")) as roomy:
        assert (await roomy.resume("too-large", flow)).status == "accepted"
    assert (await runtime.audit()).ok


@pytest.mark.anyio
@pytest.mark.folder_only
async def test_payloads_meant_for_a_payload_store_never_go_to_a_holder_without_one(
    runtime, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(hosting, "ATTACH_SECONDS", 0.5)
    vault = af.FolderPayloadStore(tmp_path / "vault")
    with pytest.raises(af.Refusal, match="has no payload_store"):
        async with af.open_runtime(store, payload_store=vault):
            pass
    async with AsyncExitStack() as opened:
        monkeypatch.undo()
        for _ in range(2):
            both = af.open_runtime(tmp_path / "other", payload_store=vault)
            assert await (await opened.enter_async_context(both)).runs() == []
