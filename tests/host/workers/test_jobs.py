"""Claims, leases and code that doesn't match, with workers that misbehave on cue."""

import copy
import json
import threading

import anyio
import pytest

import affidavit as af
from affidavit.workers.worker import serve
from tests.host.workers import flows
from tests.host.workers.flows import did, pids
from tests.host.workers.threads import Job, ThreadExecutor, Wire
from tests.host.workers.waiting import resolved
from tests.waiting import PATIENCE_SECONDS, until

pytestmark = pytest.mark.anyio


class Unreachable(ThreadExecutor):
    def work(self, order, job):
        job.end("no route to the cluster")


class Outdated(ThreadExecutor):
    def work(self, order, job):
        super().work(json.dumps({**json.loads(order), "fingerprint": "0" * 64}).encode(), job)


class StartsTwice(ThreadExecutor):
    """Both workers hear all that the host says."""

    def work(self, order, job):
        twins = [Job(job.up), Job(job.up)]
        for twin in twins:
            threading.Thread(target=serve, args=(order, Wire(twin)), daemon=True).start()
        while messages := job.down():
            for twin in twins:
                twin.send(*messages)
        for twin in twins:
            twin.kill()


@pytest.mark.parametrize(
    ("executor", "code", "said"),
    [
        (Unreachable, "worker.unavailable", "no route to the cluster"),
        (Outdated, "worker.mismatch", "is not the host's"),
    ],
)
@pytest.mark.parametrize("remote", ["step", "tool"])
async def test_work_that_no_worker_takes_leaves_the_run_to_resume(
    store, world, executor, code, said, remote
):
    flow, given = (
        (flows.fragile, {"part": ""}) if remote == "step" else (flows.paying, {"fate": ""})
    )
    async with af.open_runtime(store, executor=executor()) as runtime:
        run = await runtime.run(flow, {"world": world, **given})
    assert (run.status, run.failure.code, run.waiting_on) == ("interrupted", code, ())
    assert said in run.failure.message
    assert pids(world, "wire") == pids(world, "pass") == []
    async with af.open_runtime(store) as runtime:
        assert (await runtime.resume(run.id, flow)).status == "accepted"


async def test_a_flow_that_a_worker_can_not_find_says_what_to_do(store):
    flow = af.Flow("hidden")
    flow.step(lambda: 1, id="one", remote=True)
    async with af.open_runtime(store, executor=ThreadExecutor()) as runtime:
        run = await runtime.run(flow)
    assert run.failure.code == "worker.mismatch"
    assert "top level" in run.failure.message


async def test_a_job_that_is_started_twice_runs_at_most_once(store, world):
    async with af.open_runtime(store, executor=StartsTwice()) as runtime:
        run = await runtime.run(flows.paying, {"world": world, "fate": "linger"})
    assert [asked.kind for asked in run.waiting_on] == ["unknown_outcome"]
    assert len(pids(world, "wire")) <= 1


async def test_no_one_can_resolve_a_lost_write_until_its_lease_is_over(store, world):
    executor = ThreadExecutor()
    executor.lease_seconds = 3
    async with af.open_runtime(store, executor=executor) as runtime:
        run = await runtime.start(flows.paying, {"world": world, "fate": "linger"})
        await until(lambda: pids(world, "wire"))
        executor.jobs[0].end("the node is gone")
        assert (await runtime.wait(run.id)).status == "waiting"
        with pytest.raises(af.Refusal, match="may still be executing"):
            await runtime.resolve(run.id, happened=False, by="ops")
        await resolved(runtime, run.id, happened=False)
        assert (await runtime.resume(run.id, flows.paying)).outputs == {"paid": "wired"}


async def test_reconcile_waits_for_a_worker_that_was_only_cut_off(store, world, monkeypatch):
    executor, sleep = ThreadExecutor(), anyio.sleep
    executor.lease_seconds = 3600

    async def land_during_the_lease(seconds):
        if seconds < executor.lease_seconds - PATIENCE_SECONDS:
            return await sleep(seconds)
        did(world, "go")
        await until(lambda: pids(world, "charge"))

    monkeypatch.setattr(anyio, "sleep", land_during_the_lease)
    async with af.open_runtime(store, executor=executor) as runtime:
        run = await runtime.start(flows.charging, {"world": world})
        await until(lambda: pids(world, "began"))
        executor.jobs[0].end("the node is gone")
        assert (await runtime.wait(run.id)).outputs == {"charged": "found"}
    assert len(pids(world, "charge")) == 1


def test_where_a_step_runs_is_no_part_of_the_plan(tmp_path):
    (tmp_path / "code.py").write_text("def one():\n    return 1\n")
    plans = []
    for remote in ("false", "true", "{ gpus = 0.5, resources = { disk = 2 } }"):
        manifest = tmp_path / "flow.toml"
        manifest.write_text(f'name = "f"\n[[steps]]\nfunction = "code.py:one"\nremote = {remote}\n')
        plans.append(af.load_flow(manifest).program().plan)
    wanted = [None, af.Remote(), af.Remote(gpus=0.5, resources={"disk": 2})]
    assert [plan.manifest.steps[0].remote for plan in plans] == wanted
    assert len({plan.fingerprint for plan in plans}) == 1


@pytest.mark.parametrize("given", [{"cpus": -1}, {"gpus": "1"}, {"resources": ["disk"]}])
def test_bad_resources_are_refused(given):
    with pytest.raises(af.Refusal, match="Give"):
        af.Remote(**given)


def test_what_a_worker_needs_cannot_be_changed_and_can_be_copied():
    remote = af.Remote(cpus=2, resources={"disk": 1})
    with pytest.raises(TypeError):
        remote.resources["disk"] = 2
    assert copy.deepcopy(remote) == remote and remote.resources == {"disk": 1}
