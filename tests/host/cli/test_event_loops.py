"""Which event loop a command gives a flow.

`loops/format1.tar.xz` holds runs of the two flows beside it, made on asyncio in format 1: one of
each that waits for approval, and one of each, `NAME-done`, that was accepted.
"""

import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import affidavit as af

FLOWS = Path(__file__).parent / "loops"
asyncio_flows = pytest.mark.parametrize(
    "name", ["gather", pytest.param("support", marks=pytest.mark.slow)]
)

EITHER = """
from pathlib import Path
import sniffio

def note():
    with Path("loops.txt").open("a") as file:
        file.write(sniffio.current_async_library() + "\\n")

@af.tool(effect="write", approval=lambda ask: ask)
async def send(ask: bool) -> str:
    return "sent"

flow = af.Flow("either")

@flow.step(tools=[send])
async def work(ask: bool = False) -> str:
    note()
    return await send(ask)
"""


@pytest.fixture
def either(write_flow):
    """A flow that works on both loops, and notes each pass's."""
    return write_flow(EITHER, "either.py")


def loops_since():
    noted = Path("loops.txt").read_text().split()
    Path("loops.txt").unlink()
    return noted


@asyncio_flows
def test_a_flow_that_needs_asyncio_runs_resumes_and_replays_with_no_flag(cli, name):
    shutil.copy(FLOWS / f"{name}.py", ".")
    waiting = cli("run", f"{name}.py")
    assert waiting.status == 4, waiting.out
    resumed = cli(*cli(*waiting.command("approve")).command("resume"), "--json")
    assert (resumed.status, resumed.json["outputs"]) == (0, {"answer": "refunded 3"})
    assert cli("replay", "last", "--json").json["verdict"] == "acceptable"


@asyncio_flows
@pytest.mark.folder_only
def test_a_run_that_records_no_loop_gets_the_one_that_its_flow_points_to(cli, name):
    with tarfile.open(FLOWS / "format1.tar.xz") as packed:
        packed.extractall(filter="data")
    flow = ("--flow", shutil.copy(FLOWS / f"{name}.py", "."))
    cli("approve", name)
    assert cli("resume", name, *flow, "--json").json["outputs"] == {"answer": "refunded 3"}
    assert [cli("replay", run, *flow).status for run in (name, f"{name}-done")] == [0, 0]
    everything = cli("replay", "--all", *flow, "--json")
    assert (everything.status, len(everything.json["reports"])) == (0, 2)


@pytest.mark.parametrize(("began", "imports"), [("asyncio", ""), ("trio", "import asyncio")])
@pytest.mark.parametrize("command", ["resume", "fork", "run"])
def test_a_run_goes_on_on_the_loop_that_it_began_on(cli, write_flow, began, imports, command):
    run = ("run", write_flow(imports + EITHER, "either.py"), "--input", "ask=1", "--run-id", "r")
    assert cli(*run, "--backend", began).status == 4
    cli("approve", "r")
    cli(*(run if command == "run" else (command, "r")))
    assert loops_since() == [began, began]


def test_backend_overrides_the_loop_that_a_run_began_on(cli, either):
    cli("run", either, "--input", "ask=1", "--run-id", "r")
    cli("approve", "r")
    assert cli("resume", "r", "--backend", "asyncio").status == 0
    assert cli("replay", "r", "--backend", "asyncio").status == 0
    assert loops_since() == ["trio", "asyncio", "asyncio"]


def test_a_replay_uses_the_runs_loop_from_the_store_a_packet_and_an_archive(cli, either):
    af.run(af.load_flow(either), run_id="r", backend="asyncio")
    cli("export", "r", "--out", "r.zip")
    cli("archive", "--out", "old")
    for source in (["r"], ["r.zip"], ["r", "--archive", "old"]):
        assert cli("replay", *source).status == 0
    assert loops_since() == ["asyncio"] * 4


@pytest.mark.parametrize("flow", [(), ("--flow", "either.py")])
def test_replaying_all_gives_each_run_its_own_loop_and_reports_newest_first(cli, either, flow):
    for number, loop in enumerate(["trio", "asyncio", "trio", "asyncio"]):
        cli("run", either, "--run-id", number, "--backend", loop)
    loops_since()
    replayed = cli("replay", "--all", "--limit", 3, *flow, "--json")
    assert [report["run_id"] for report in replayed.json["reports"]] == ["3", "2", "1"]
    assert (replayed.status, sorted(loops_since())) == (0, ["asyncio", "asyncio", "trio"])


def test_what_a_module_makes_as_it_loads_is_tied_to_no_loop(cli, write_flow):
    flow = write_flow("""
        import anyio
        ready = anyio.Semaphore(1)
        flow = af.Flow("locked")

        @flow.step
        async def work() -> int:
            async with ready:
                return 1
    """)
    assert cli("run", flow, "--backend", "asyncio").status == 0


def test_the_checks_on_observed_work_get_their_flows_loop(cli, write_flow):
    flow = write_flow("""
        import asyncio
        flow = af.Flow("watched")

        @flow.step
        async def agent() -> str: ...

        @flow.check
        async def patient(agent) -> bool:
            return await asyncio.to_thread(bool, 1)
    """)
    Path("chat.json").write_text('{"messages": [{"role": "assistant", "content": "Hello"}]}')
    (run,) = cli("observe", "chat.json", "--flow", flow, "--json").json
    assert [found["passed"] for found in run["findings"] if found["rule"] == "patient"] == [True]


def test_stress_runs_on_asyncio_too(cli):
    shape = ("--runs", 5, "--steps", 2, "--failure-rate", 0.5)
    assert cli("stress", *shape, "--backend", "asyncio", "--json").json["ok"]


@pytest.mark.parametrize(
    "option", [("--backend", "curio"), ("--settle-seconds", "-1"), ("--settle-seconds", "nan")]
)
def test_a_bad_loop_or_time_to_settle_is_refused_before_a_store_is_made(cli, either, option):
    refused = cli("run", either, *option, "--json")
    assert (refused.status, refused.json["code"]) == (2, "option.invalid")
    assert option[0] in refused.err and not af.store_exists()


def test_each_command_that_can_send_a_write_takes_a_time_to_settle(cli, either):
    settle = ("--settle-seconds", 0)
    assert cli("run", either, "--input", "ask=1", *settle).status == 4
    assert cli("resume", "last", *settle).status == 4
    assert cli("fork", "last", "--input", "ask=0", *settle).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("stall", ["await asyncio.Event().wait()", "threading.Event().wait()"])
@pytest.mark.parametrize("command", ["run", "fork"])
def test_one_ctrl_c_on_asyncio_leaves_the_run_interrupted(cli, write_flow, command, stall):
    flow = write_flow(f"""
        import asyncio, threading
        flow = af.Flow("stalling")

        @flow.step
        {"async " * stall.startswith("await")}def work(fail: bool = False) -> None:
            assert not fail
            print("stalled", flush=True)
            {stall}
    """)
    arguments = ["run", flow]
    if command == "fork":
        cli(*arguments, "--input", "fail=1")
        arguments = ["fork", "last", "--input", "fail=0"]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "affidavit", *arguments], **piped) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (4, False), errors
    assert cli("show", "last", "--json").json["status"] == "interrupted"
