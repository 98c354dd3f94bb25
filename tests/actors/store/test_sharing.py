"""Several runtimes on one store. Two in one process meet over the same socket and locks."""

import os
import signal
import socket
import struct
import subprocess
import sys
import textwrap

import anyio
import pytest

import affidavit as af
from affidavit.actors.store.sharing import client
from tests.waiting import PATIENCE_SECONDS, until_run

pytestmark = pytest.mark.anyio


def shop(paid, *, approval=False, gate=None):
    @af.tool(effect="write", approval=approval)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "receipt"

    flow = af.Flow("shop")

    @flow.step(tools=[pay])
    async def payment(cents: int) -> str:
        return await pay(cents)

    @flow.step
    async def other() -> None:
        if gate is not None:
            await gate.wait()

    return flow


async def test_a_client_runs_reads_replays_and_audits_through_the_holder(runtime, store, tmp_path):
    paid = []
    async with af.open_runtime(store) as second:
        run = await second.run(shop(paid), {"cents": 5})
        assert run.status == "accepted"
        assert await runtime.get(run.id) == run == (await second.runs())[0]
        assert (await second.replay(run.id, shop(paid))).verdict == "acceptable"
        assert (await second.why(f"{run.id}~payment")).artifact.payload == "receipt"
        assert (await second.sql("SELECT count(*) FROM calls")).rows == ((1,),)
        assert (await second.backup(tmp_path / "copy")).path.exists()
        assert run.id in (await second.erase(run_id=run.id, by="ops")).runs
        assert (await second.audit()).ok
    assert paid == [5]


@pytest.mark.parametrize("owner_holds", [True, False])
async def test_a_running_run_is_shown_answered_and_joined_from_elsewhere(
    runtime, store, owner_holds
):
    paid, gate = [], anyio.Event()
    flow = shop(paid, approval=True, gate=gate)
    async with af.open_runtime(store) as second:
        owner, visitor = (runtime, second) if owner_holds else (second, runtime)
        await owner.start(flow, {"cents": 5}, run_id="one")
        assert (await until_run(visitor, "one", lambda run: run.waiting_on)).status == "running"
        assert [run.id for run in await visitor.runs(status="running")] == ["one"]
        with pytest.raises(af.Refusal) as conflict:
            await visitor.run(flow, {"cents": 6}, run_id="one")
        assert conflict.value.code == "run.conflict"
        await visitor.approve("one", by="ops")
        with pytest.raises(af.Refusal) as again:
            await visitor.approve("one", by="ops")
        assert again.value.code == "request.answered"
        assert (await visitor.start_resume("one", flow)).status == "running"
        gate.set()
        assert (await visitor.run(flow, {"cents": 5}, run_id="one")).status == "accepted"
    assert paid == [5]


async def test_a_run_is_cancelled_from_elsewhere(runtime, store):
    async with af.open_runtime(store) as second:
        run = await runtime.start(shop([], gate=anyio.Event()), {"cents": 5})
        assert (await second.cancel(run.id, by="ops")).status == "cancelled"
        with pytest.raises(af.Refusal) as refusal:
            await second.cancel(run.id, tenant="rival")
        assert refusal.value.code == "run.unknown"


async def test_runtimes_that_race_for_one_run_id_write_once(runtime, store):
    paid, runs = [], []
    flow = shop(paid)

    async def race(racer, number):
        runs.append(await racer.run(flow, {"cents": number}, run_id=f"order-{number}"))

    async with (
        af.open_runtime(store) as second,
        af.open_runtime(store) as third,
        anyio.create_task_group() as tasks,
    ):
        for number in range(8):
            for racer in (runtime, second, third):
                tasks.start_soon(race, racer, number)
    assert sorted(paid) == list(range(8))
    assert [run.status for run in runs] == ["accepted"] * 24
    assert (await runtime.audit()).ok


@pytest.mark.parametrize("tenant", ["acme", None])
async def test_a_host_resumes_its_flows_once_they_are_answered_even_while_it_was_down(
    runtime, store, tenant
):
    paid = []
    flow = shop(paid, approval=True)
    early, late = [await runtime.run(flow, {"cents": n}, tenant="acme") for n in (1, 2)]
    await runtime.approve(early.id, by="ops", tenant="acme")
    async with af.open_runtime(store, tenant=tenant, flows=[flow]):
        await until_run(runtime, early.id, lambda run: run.status == "accepted", tenant="acme")
        assert paid == [1]
        await runtime.approve(late.id, by="ops", tenant="acme")
        await until_run(runtime, late.id, lambda run: run.status == "accepted", tenant="acme")
    assert paid == [1, 2]


async def test_an_approval_that_new_code_cannot_act_on_shows_on_the_run(runtime, store, caplog):
    paid = []
    old, new = shop(paid, approval=True), shop(paid, approval=True)
    new.step(lambda: None, id="added")
    run = await runtime.run(old, {"cents": 1})
    await runtime.approve(run.id, by="ops")
    for logged in (1, 2):
        async with af.open_runtime(store, flows=[new]):
            await until_run(runtime, run.id, lambda _, n=logged: caplog.text.count("'added'") == n)
    run = await runtime.get(run.id)
    assert (run.status, paid) == ("waiting", [])
    assert ["fork it" in warning for warning in run.warnings] == [True]
    assert (await runtime.fork(run.id, new)).status == "waiting"


HOLDER = """
    import os, sys, trio, affidavit as af

    async def main():
        async with af.open_runtime(sys.argv[1]):
            child = os.fork()
            if not child:
                sys.stdin.read()
                os._exit(0)
            print(child, flush=True)
            await trio.sleep_forever()

    trio.run(main)
"""


async def test_a_client_takes_over_from_a_killed_holder_whose_forked_child_lives_on(tmp_path):
    store = tmp_path / ("deep " * 30) / "store"
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(HOLDER), store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        child = int(holder.stdout.readline())
        paid, flow = [], af.Flow("many")

        @af.tool(effect="write")
        async def pay(number: int) -> None:
            paid.append(number)
            if len(paid) == 40:
                holder.kill()

        @flow.step(tools=[pay])
        async def payments(ctx: af.Context) -> None:
            await ctx.map(pay, range(100), limit=10)

        try:
            async with af.open_runtime(store) as runtime:
                with anyio.fail_after(PATIENCE_SECONDS):
                    assert (await runtime.run(flow)).status == "accepted"
                assert (await runtime.audit()).ok
        finally:
            holder.kill()
            os.kill(child, signal.SIGKILL)
    assert sorted(paid) == list(range(100))
    assert not {"store.socket", "owners.lock"} & set(os.listdir(store))


@pytest.mark.parametrize("protocol", [1, client.PROTOCOL + 1])
@pytest.mark.folder_only
async def test_another_protocol_is_refused(runtime, store, monkeypatch, protocol):
    monkeypatch.setattr(client, "PROTOCOL", protocol)
    with pytest.raises(af.Refusal) as refusal:
        async with af.open_runtime(store):
            pass
    assert refusal.value.code == "store.protocol"


@pytest.mark.parametrize(
    "junk", [b"\xff" * 8, struct.pack(">I", 1) + b"1" + struct.pack(">I", 2) + b"[]"]
)
@pytest.mark.folder_only
async def test_junk_on_the_socket_ends_only_its_own_connection(runtime, store, junk, monkeypatch):
    monkeypatch.chdir(store)
    async with await anyio.connect_unix("store.socket") as stream:
        await stream.send(junk)
        with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)), anyio.fail_after(20):
            while True:
                await stream.receive()
    assert (await runtime.run(shop([]), {"cents": 5})).status == "accepted"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.folder_only
async def test_another_user_cannot_reach_the_socket_even_in_an_open_folder(runtime, store):
    store.chmod(0o777)
    (store / "control").touch(mode=0o644)
    folder = os.open(store, os.O_RDONLY)
    if not (child := os.fork()):
        status = 1
        try:
            os.fchdir(folder)
            os.setuid(65534)
            os.stat("control")
            try:
                socket.socket(socket.AF_UNIX).connect("store.socket")
            except PermissionError:
                status = 0
        finally:
            os._exit(status)
    os.close(folder)
    assert os.waitpid(child, 0)[1] == 0


async def test_a_secret_that_one_runtime_used_is_masked_by_the_others(store, tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOY", value := "an ordinary phrase")
    flow = af.Flow("deploy")

    @af.tool(effect="read")
    async def log_in(token: str) -> None: ...

    @flow.step(tools=[log_in])
    async def said(uses: bool) -> str:
        if uses:
            await log_in(af.Secret("DEPLOY"))
        return value

    async def says(runtime, *, uses):
        return (await runtime.run(flow, {"uses": uses})).outputs["said"]

    async with af.open_runtime(store) as first, af.open_runtime(store) as second:
        assert await says(second, uses=False) == value
        assert value not in await says(first, uses=True)
        assert value not in await says(second, uses=False)
    for _ in range(2):
        async with af.open_runtime(store) as restarted:
            assert value not in await says(restarted, uses=False)
            assert (await restarted.archive(tmp_path / "old", drop=True, by="ops")).dropped
