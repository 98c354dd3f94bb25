"""Workers that really die, on a Ray head with two nodes."""

import json
import os
import signal
import subprocess
import sys

import anyio
import pytest

import affidavit as af
from tests.host.workers import flows
from tests.host.workers.flows import did, pids
from tests.host.workers.waiting import is_gone, resolved
from tests.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.fleet]

SCRIPT = """
import sys
from dataclasses import dataclass
import affidavit as af

@dataclass
class Square:
    area: int

def square(side):
    return Square(side * side)

flow = af.Flow("squares")

@flow.step(remote=True)
async def squares(ctx: af.Context) -> list[Square]:
    return await ctx.map(square, [2, 3])

if __name__ == "__main__":
    if "--edit" in sys.argv:
        with open(__file__, "r+") as file:
            text = file.read()
            file.seek(0)
            file.write(text.replace("[2, 3]", "[4, 5]"))
    with af.open_sync_runtime("store", executor=af.RayExecutor(sys.argv[1])) as runtime:
        run = runtime.run(flow)
    print(run.outputs == {"squares": [Square(4), Square(9)]} or run.failure.code)
"""


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
async def runtime(anyio_backend, store, ray_executor):
    async with af.open_runtime(store, executor=ray_executor) as opened:
        yield opened


async def test_resources_choose_the_node_and_a_map_uses_both(runtime, world):
    run = await runtime.run(flows.placed, {"world": world})
    assert run.status == "accepted", run.failure
    assert run.outputs["left"] != run.outputs["right"]
    assert set(run.outputs["spread"]) == {run.outputs["left"], run.outputs["right"]}


@pytest.mark.parametrize(
    ("part", "output", "done"),
    [
        ("step", "done", {"pass": 2}),
        ("read", "read", {"pass": 1, "read": 2}),
        ("item", ["pure", "other"], {"pass": 1, "pure": 2, "other": 1}),
        ("writing item", ["first", "second"], {"pass": 2, "first": 1, "second": 1}),
    ],
)
async def test_pure_work_whose_worker_is_killed_is_retried(runtime, world, part, output, done):
    run = await runtime.run(flows.fragile, {"world": world, "part": part})
    assert (run.status, run.outputs) == ("accepted", {"survived": output}), run.reason
    assert {what: len(pids(world, what)) for what in (*done, "seat")} == {**done, "seat": 1}
    assert os.getpid() not in pids(world, "pass")


async def test_a_step_that_always_kills_its_worker_fails_after_three_tries(runtime, world):
    run = await runtime.run(flows.fragile, {"world": world, "part": "always"})
    assert (run.status, len(pids(world, "pass")), len(pids(world, "seat"))) == ("failed", 3, 1)
    assert "WorkerLost" in run.failure.message


async def test_a_write_whose_worker_is_killed_is_never_repeated(runtime, world):
    run = await runtime.run(flows.paying, {"world": world, "fate": "die"})
    assert [asked.kind for asked in run.waiting_on] == ["unknown_outcome"]
    assert (await runtime.resume(run.id, flows.paying)).status == "waiting"
    await resolved(runtime, run.id, happened=True, result="seen")
    assert (await runtime.resume(run.id, flows.paying)).outputs == {"paid": "seen"}
    assert len(pids(world, "wire")) == 1


async def test_a_cancel_kills_a_worker_that_does_not_listen(runtime, world):
    run = await runtime.start(flows.spinning, {"world": world})
    await until(lambda: pids(world, "began"))
    assert (await runtime.cancel(run.id)).status == "cancelled"
    await until(lambda: is_gone(*pids(world, "began")))


async def test_a_write_outlasts_its_lease_while_the_host_lives_and_not_once_it_hangs(
    store, world, ray_address
):
    script = f"""
import affidavit as af
from tests.host.workers import flows
executor = af.RayExecutor({ray_address!r}, lease_seconds=2)
with af.open_sync_runtime({str(store)!r}, executor=executor) as runtime:
    runtime.run(flows.charging, {{"world": {world!r}}}, run_id="charge")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as host:
        try:
            await until(lambda: pids(world, "began"))
            [worker] = pids(world, "began")
            await anyio.sleep(5)
            assert not is_gone(worker)
            host.send_signal(signal.SIGSTOP)
            await until(lambda: is_gone(worker))
        finally:
            host.kill()
    did(world, "go")
    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume("charge", flows.charging)).outputs == {"charged": "charged"}
        events = [event async for event in runtime.follow("charge")]
    unknown, void = (e.at for e in events if e.kind in ("call.unknown", "call.void"))
    assert (void - unknown).total_seconds() > 1.9
    assert len(pids(world, "charge")) == 1


def test_a_script_runs_on_workers_unless_its_file_has_changed(tmp_path, ray_address):
    def printed(*command, **environment):
        done = subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "squares.py").write_text(SCRIPT)
    assert printed("squares.py", ray_address).strip() == "True"
    printed("-m", "affidavit", "run", "squares.py", AFFIDAVIT_RAY=ray_address)
    assert json.loads(printed("-m", "affidavit", "show", "last", "--json"))["steps"][0]["workers"]
    (tmp_path / "edited.py").write_text(SCRIPT)
    assert printed("edited.py", ray_address, "--edit").strip() == "worker.mismatch"


PARENT = """
import affidavit as af

child = af.Flow("child")

@child.step
def word() -> str:
    return {!r}

flow = af.Flow("parent")

@flow.step(remote=True)
async def heard(ctx: af.Context) -> str:
    return (await ctx.run(child)).outputs["word"]
"""


async def test_files_of_one_name_and_edits_never_stand_in_for_each_other(
    store, tmp_path, ray_address
):
    async with af.open_runtime(store, executor=af.RayExecutor(ray_address)) as runtime:
        for folder, word in (("a", "first"), ("b", "second"), ("b", "edited"), ("a", "first")):
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "parent.py").write_text(PARENT.format(word))
            run = await runtime.run(af.load_flow(tmp_path / folder / "parent.py"))
            assert run.outputs == {"heard": word}, run.reason


def test_a_message_that_comes_as_the_host_exits_does_not_reach_ray(store, world, ray_address):
    script = f"""
import atexit, time

@atexit.register
def after_ray_has_shut_down():
    links[0].send(b'["stop"]')
    time.sleep(1)
    print(touched)

import affidavit as af, ray
from tests.host.workers import flows

links, touched = [], []

class Executor(af.RayExecutor):
    def start(self, *order):
        links.append(super().start(*order))
        return links[-1]

executor = Executor({ray_address!r})
with af.open_sync_runtime({str(store)!r}, executor=executor) as runtime:
    print(runtime.run(flows.charging, {{"world": {world!r}}}).status)
# Ray joins a cluster anew when it is used while shut down.
ray.init = lambda *_, **__: touched.append("init")
"""
    did(world, "go")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-2:]) == (0, ["accepted", "[]"]), done.stderr


def test_a_host_that_shut_ray_down_itself_does_not_start_it_again_to_exit(
    store, world, ray_address
):
    script = f"""
import affidavit as af, ray
from tests.host.workers import flows

with af.open_sync_runtime({str(store)!r}, executor=af.RayExecutor({ray_address!r})) as runtime:
    print(runtime.run(flows.charging, {{"world": {world!r}}}).status)
ray.shutdown()
ray.init = lambda *_, **__: print("started again")
"""
    did(world, "go")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "accepted"), done.stderr


def test_no_thread_is_left_in_ray_once_the_host_has_shut_it_down(store, world, ray_address):
    script = f"""
import threading
import affidavit as af, ray
from tests.host.workers import flows

threading.excepthook = lambda failure: print(failure.exc_type)
with af.open_sync_runtime({str(store)!r}, executor=af.RayExecutor({ray_address!r})) as runtime:
    runtime.run(flows.charging, {{"world": {world!r}}})
ours = [thread for thread in threading.enumerate() if thread.name == "affidavit-ray"]
print(len(ours), flush=True)
ray.shutdown()
for thread in ours:
    thread.join()
print(ray.is_initialized())
"""
    did(world, "go")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-2:]) == (0, ["2", "False"]), done.stderr
