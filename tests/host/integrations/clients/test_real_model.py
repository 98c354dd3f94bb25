"""SmolLM2 under `transformers serve`, through the real `openai` client."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import pytest

import affidavit as af
from tests.host.integrations.clients import agents as a
from tests.host.integrations.clients import storyteller as script
from tests.host.integrations.clients.storyteller import MODEL, storyteller
from tests.waiting import eventually

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.skipif(
        not shutil.which("transformers"),
        reason="`transformers` isn't on the PATH: install the extra model-test",
    ),
]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "DO_NOT_TRACK": "1"}


@contextmanager
def serving(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    environment = os.environ | QUIET | {"OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            ["transformers", "serve", MODEL, *where],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        health = f"http://127.0.0.1:{port}/health"
        with suppress(AssertionError):  # The log says more.
            eventually(lambda: server.poll() is not None or is_up(health), 600, 0.5)
        assert is_up(health), log.read_text()
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        # The model has a process of its own.
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_up(url):
    try:
        return httpx2.get(url, trust_env=False).is_success
    except httpx2.TransportError:
        return False


async def a_budget_stops_the_loop(runtime, url):
    flow, sent = storyteller(url, turns=1000, budget=af.Budget(tokens=450))
    run = await runtime.run(flow)
    assert run.failure.code == "budget.tokens"
    assert 2 <= len(sent) == run.spent.calls
    assert 0 < run.spent.tokens <= 450
    assert all(call.cost.tokens < 100 for call in await a.calls_of(runtime, run) if call.tries)
    assert not [warning for warning in run.warnings if "more than" in str(warning)]


async def a_killed_run_asks_only_for_what_is_left(runtime, url):
    flow, sent = storyteller(url, turns=3)
    run = await runtime.resume("killed", flow)
    assert (run.status, run.spent.calls, len(sent)) == ("accepted", 3, 1)
    assert len(run.outputs["story"]) == 3 and all(run.outputs["story"])


async def a_fresh_replay_shows_what_sampling_changes(runtime, url):
    for temperature, changes in ((0.0, False), (2.0, True)):
        flow, sent = storyteller(url, turns=1, temperature=temperature)
        run = await runtime.run(flow)
        report = await runtime.replay(run.id, flow, fresh=["model"])
        outputs = [d for d in report.differences if d.tool is None and d.step == "story"]
        assert (len(sent), bool(outputs)) == (2, changes)
    assert report.verdict == "unacceptable"
    assert outputs[0].recorded != outputs[0].replayed


async def an_experiment_keeps_to_its_budget_and_has_both_costs(runtime, url):
    old, _ = storyteller(url, turns=2)
    runs = [await runtime.run(old) for _ in range(3)]
    new, sent = storyteller(url, turns=2, opening="Tell a short story about a cat and a ship.")
    options = {"run_ids": [run.id for run in runs], "experiment_id": "cats", "concurrency": 2}
    cut = await runtime.experiment(new, budget=af.Budget(tokens=400), **options)
    assert cut.out_of_budget and 0 < cut.spent.tokens <= 400 and cut.spent.calls == len(sent) < 6
    whole = await runtime.experiment(new, budget=af.Budget(tokens=2000), **options)
    assert (whole.counts["same"], whole.same_requests, len(sent)) == (3, 0, 6)
    assert whole.then.tokens == sum(run.spent.tokens for run in runs)
    assert whole.then.tokens < whole.now.tokens == whole.spent.tokens <= 2000


async def test_a_real_model_is_budgeted_resumed_and_replayed(store, tmp_path):
    with serving(tmp_path / "server.log") as url:
        killed = subprocess.run([sys.executable, script.__file__, url, store], check=False)
        assert killed.returncode == -signal.SIGKILL
        async with af.open_runtime(store) as runtime:
            await a_killed_run_asks_only_for_what_is_left(runtime, url)
            await a_budget_stops_the_loop(runtime, url)
            await a_fresh_replay_shows_what_sampling_changes(runtime, url)
            await an_experiment_keeps_to_its_budget_and_has_both_costs(runtime, url)

    flow, sent = storyteller(url, turns=3)
    async with af.open_runtime(store) as runtime:
        report = await runtime.replay("killed", flow)
    assert (report.verdict, sent) == ("acceptable", [])
