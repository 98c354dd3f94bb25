"""What only a real process shows: its streams, signals and terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

AFFIDAVIT = [sys.executable, "-m", "affidavit"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

GATED = """
    import sys, time, anyio
    from pathlib import Path

    flow = af.Flow("gated")

    @flow.step
    async def patient() -> str:
        print("entered", file=sys.stderr, flush=True)
        while not Path("go").exists():
            {pause}
        return "through"
"""


@pytest.fixture
def start():
    processes = []

    def launch(*arguments, **options):
        processes.append(subprocess.Popen([*AFFIDAVIT, *arguments], **options))
        return processes[-1]

    yield launch
    for process in processes:
        with process:
            process.kill()


def read_until(stream, text):
    assert any(text in row for row in stream), f"the process ended without saying {text!r}"


def test_nothing_that_a_flow_prints_reaches_the_json(start, write_flow):
    flow = write_flow("""
        import atexit, os, subprocess, sys

        print("at import")
        atexit.register(print, "at exit")
        flow = af.Flow("noisy")

        @flow.step
        def noise() -> int:
            print("from print")
            sys.__stdout__.write("from the original stream")
            os.write(1, b"from the descriptor")
            subprocess.run(["echo", "from a child"])
            return 1
    """)
    out, err = start("run", flow, "--json", **PIPES).communicate()
    assert json.loads(out)["outputs"] == {"noise": 1}
    for noise in ("at import", "at exit", "from print", "original", "descriptor", "from a child"):
        assert noise in err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_run_interrupted_and_says_how_to_resume(start, cli, write_flow, number):
    flow = write_flow(GATED.format(pause="await anyio.sleep(0.01)"))
    process = start("run", flow, "--run-id", "slow", **PIPES)
    read_until(process.stderr, "entered")
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    assert process.returncode == 4
    where = ' --store "$AFFIDAVIT_STORE"' if "AFFIDAVIT_STORE" in os.environ else ""
    assert "interrupted" in out.splitlines()[0] and f"  affidavit resume slow{where}\n" in out
    assert "Traceback" not in err
    Path("go").touch()
    assert cli("resume", "slow", "--json").json["outputs"] == {"patient": "through"}


def test_a_second_ctrl_c_ends_a_step_that_blocks_the_loop(start, write_flow):
    process = start("run", write_flow(GATED.format(pause="time.sleep(0.01)")), **PIPES)
    read_until(process.stderr, "entered")
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, "again")
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 4


@pytest.mark.parametrize("options", [[], ["--json"], ["--help"]], ids=["text", "json", "help"])
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_status(start, shop, options):
    reader, writer = os.pipe()
    os.close(reader)
    process = start("run", shop, *options, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_an_ascii_terminal_gets_escapes_and_no_crash(start, shop):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = start("run", shop, "--input", "to=café", env=environment, **PIPES)
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert "caf\\xe9" in out


@pytest.mark.slow
def test_progress_is_live_on_a_terminal_and_stays_off_stdout(start, write_flow):
    flow = write_flow(GATED.format(pause="await anyio.sleep(0.01)"))
    screen, device = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    process = start("run", flow, "--json", stdout=subprocess.PIPE, stderr=device, env=environment)
    os.close(device)
    with open(screen, "rb", buffering=0) as terminal:
        drawn = b""
        while b"patient" not in drawn:
            assert select.select([terminal], [], [], 60)[0] and len(drawn) < 50_000, drawn
            drawn += terminal.read(4096)
        Path("go").touch()
        with suppress(OSError):  # Linux reports a closed terminal as an error.
            terminal.read()
    assert b"running" in drawn
    assert json.loads(process.stdout.read())["status"] == "accepted"
