"""`recover=True` where real processes die."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest

import affidavit as af
from tests.host.runtime import dying
from tests.host.runtime.dying import lines
from tests.processes import python
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(dying.FOLDER, str(tmp_path))


@contextmanager
def host(store, *runs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with python(dying.__file__, store, *runs, **pipes) as process:
        process.stdout.readline()
        yield process


def dies(store, *runs):
    with host(store, *runs) as process:
        assert process.wait(60) in (9, -9)


def mend():
    (dying.folder() / "mended").touch()


def noted(name):
    return lines(dying.folder() / name)


def recovering(store):
    return af.open_sync_runtime(store, flows=[dying.work(dying.folder())], recover=True)


def accepted(runtime, *run_ids):
    return eventually(lambda: all(runtime.get(each).status == "accepted" for each in run_ids))


def kinds(runtime, run_id):
    return [event.kind for event in runtime.follow(run_id)]


@pytest.mark.parametrize("is_holder", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_hosts_that_are_open_take_each_run_of_a_killed_peer_once(store, is_holder):
    names = list("abcdef")
    with ExitStack() as stack:
        if not is_holder:
            stack.enter_context(af.open_sync_runtime(store))
        peer = stack.enter_context(host(store, *(f"{name}:waits" for name in names)))
        eventually(lambda: {*noted("waiting")} == {*names})
        first, _ = (stack.enter_context(recovering(store)) for _ in range(2))
        assert {run.status for run in first.runs()} == {"running"}
        peer.kill()
        peer.wait()
        mend()
        accepted(first, *names)
        assert [kinds(first, name).count("run.resumed") for name in names] == [1] * 6
    assert noted("paid") == names


@pytest.mark.slow
def test_a_crash_that_a_signal_has_recorded_is_recovered_at_open(store):
    with host(store, "a:waits"):
        eventually(lambda: noted("waiting"))
    with af.open_sync_runtime(store) as runtime:
        runtime.signal("a", "unrelated")
        assert "run.paused" in kinds(runtime, "a")
    mend()
    with recovering(store) as runtime:
        accepted(runtime, "a")


@pytest.mark.slow
def test_a_dead_owners_run_with_another_plan_is_warned_of_once(store, caplog):
    with host(store, "a:waits"):
        eventually(lambda: noted("waiting"))
    changed = dying.work(dying.folder())
    changed.step(lambda: None, id="added")
    with af.open_sync_runtime(store, flows=[changed], recover=True) as runtime:
        eventually(lambda: "was not resumed" in caplog.text)
        assert runtime.wait("a").status == "interrupted"
        recorded = [kind for kind in kinds(runtime, "a") if kind != "run.taken"]
        assert recorded[-2:] == ["run.paused", "run.warned"]
        mend()
        with recovering(store):
            accepted(runtime, "a")
    assert caplog.text.count("was not resumed") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "recoveries"), [("explodes", 3), ("asks", 3), ("reads", 10)])
def test_a_run_that_kills_every_host_is_left_until_it_is_resumed(store, kind, recoveries):
    flow = dying.work(dying.folder())
    if kind == "asks":  # It then dies before it has made any call.
        with af.open_sync_runtime(store) as runtime:
            runtime.run(flow, {"name": "a", "kind": kind}, run_id="a")
            runtime.answer("a", "yes", by="ann")
    dies(store, *([] if kind == "asks" else [f"a:{kind}"]))
    for _ in range(recoveries):
        dies(store)
    mend()
    for _ in range(2):
        with recovering(store) as runtime:
            run = eventually(lambda: (run := runtime.get("a")).failure and run)
            assert (run.status, run.failure.code) == ("interrupted", "recovery.exhausted")
            assert runtime.wait("a").status == "interrupted"
            [warning] = runtime.get("a").warnings
            assert f"recovered {recoveries} times" in str(warning)
    assert len(noted("passes")) == 1 + recoveries
    with recovering(store) as runtime:
        assert runtime.resume("a", flow).status == "accepted"
    assert noted("paid") == ["a"]


@pytest.mark.slow
def test_runs_that_die_beside_it_go_on(store):
    dies(store, "a:waits", "b:waits", "poison:explodes")
    for _ in range(3):
        dies(store)
    mend()
    with recovering(store) as runtime:
        accepted(runtime, "a", "b")
        assert runtime.wait("poison").failure.code == "recovery.exhausted"
