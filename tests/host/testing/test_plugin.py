"""Users' test files, run by a pytest that has loaded the plugin."""

import subprocess
import sys
import tomllib

import pytest

from tests.paths import ROOT

pytest_plugins = ["pytester"]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

SHOP = """
import uuid

import pytest

import affidavit as af

ledger = []


def refunding(note=lambda: "thanks", **options):
    @af.tool(effect="write", **options)
    def refund(cents: int, note: str) -> str:
        ledger.append(cents)
        return "R-1"

    flow = af.Flow("refund")

    @flow.step(tools=[refund])
    def payment(cents: int) -> str:
        return refund(cents, note())

    return flow


def look_up(cents):
    return af.Happened("R-1") if cents in ledger else af.NotHappened()


FAKES = {"reset": ledger.clear, "world": lambda: ledger}
"""


@pytest.fixture
def run_tests(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    plugin = PROJECT["entry-points"]["pytest11"]["affidavit"]

    def run(tests, *options):
        pytester.makepyfile(SHOP + tests)
        return pytester.runpytest("-p", plugin, "-p", "anyio.pytest_plugin", "--tb=short", *options)

    return run


@pytest.fixture(scope="module", autouse=True)
def imported_before_pytester_takes_its_snapshot():
    """It forgets what its runs import, which would leave two copies of these."""
    import anyio._backends._asyncio
    import anyio._backends._trio  # noqa: F401

    import affidavit.offline
    import affidavit.runtime.sync
    import affidavit.testing.flow_loops  # noqa: F401


def test_loading_the_plugin_loads_neither_the_runtime_nor_duckdb():
    script = "import sys, affidavit.testing.plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "affidavit.testing.crashes" in loaded
    assert not loaded & {"affidavit.runtime", "affidavit.storage.local.store", "duckdb"}


@pytest.mark.parametrize(
    "options", [(), ("-p", "pytest_trio.plugin")], ids=["alone", "pytest-trio"]
)
def test_each_test_gets_a_runtime_of_its_own_and_can_simulate_tools(run_tests, options):
    run_tests(
        """
@pytest.mark.anyio
async def test_async(affidavit_runtime):
    run = await affidavit_runtime.run(refunding(), {"cents": 1})
    assert [one.id for one in await affidavit_runtime.runs(status="accepted")] == [run.id]

def test_sync(affidavit_sync_runtime):
    run = affidavit_sync_runtime.run(refunding(), {"cents": 1})
    assert [one.id for one in affidavit_sync_runtime.runs(status="accepted")] == [run.id]

def test_simulated(affidavit_simulate):
    trace = affidavit_simulate(refunding(), {"cents": 7}, {"refund": lambda cents: f"S-{cents}"})
    assert trace.run.outputs == {"payment": "S-7"}
    assert trace.steps[0].calls[0].arguments["cents"] == 7 and 7 not in ledger
""",
        *options,
    ).assert_outcomes(passed=4)


def test_a_packet_replays_until_the_flow_changes_its_write(run_tests):
    result = run_tests("""
def test_same(affidavit_sync_runtime, affidavit_replays):
    run = affidavit_sync_runtime.run(refunding(), {"cents": 1})
    affidavit_sync_runtime.export(run.id, "refund.zip")
    assert affidavit_replays("refund.zip", refunding()).verdict == "acceptable"
    assert ledger == [1]

def test_changed(affidavit_replays):
    affidavit_replays("refund.zip", refunding(lambda: "sorry"))
""")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*The replay of refund.zip is unacceptable.", "E *refund*"])


def test_a_flow_that_recovers_passes_and_one_that_needs_a_person_is_reported(run_tests):
    result = run_tests("""
def test_reconciled(affidavit_crashes):
    report = affidavit_crashes(refunding(reconcile=look_up, approval=True), {"cents": 1}, **FAKES)
    assert len(report.crashes) == 4

def test_unaided(affidavit_crashes):
    affidavit_crashes(refunding(), {"cents": 1}, **FAKES)
""")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*Flow 'refund' recovered from 2 of 4 crashes.",
            "*Crashed after the intent of refund #1 in step 'payment':",
            "*Write refund in step 'payment' needs a person*",
            "*Crashed after the effect of refund #1 in step 'payment':",
            "*Write refund in step 'payment' needs a person*",
        ],
        consecutive=True,
    )


def test_a_flow_that_diverges_is_caught(run_tests):
    result = run_tests("""
def test_random_note(affidavit_crashes):
    flow = refunding(lambda: uuid.uuid4().hex, reconcile=look_up)
    affidavit_crashes(flow, {"cents": 1}, divergence_seconds=0.1, **FAKES)
""")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*Crashed after the receipt of*", "*The flow diverged*note*"])


GATHERING = """
import asyncio

@af.tool(effect="read")
async def echo(number: int) -> int:
    return number

def gathering():
    flow = af.Flow("gathering")

    @flow.step(tools=[echo])
    async def both() -> list:
        return await asyncio.gather(echo(1), asyncio.sleep(0, 2))

    return flow
"""
WHICH = """
import sniffio

loops = []
which = af.Flow("which")

@af.tool(effect="read")
async def ping() -> None: ...

@which.step(tools=[ping])
async def note() -> None:
    loops.append(sniffio.current_async_library())
    await ping()
"""


def test_a_fixture_that_is_given_a_flow_takes_the_loop_that_it_points_to(run_tests):
    tests = """
def test_simulated(affidavit_simulate, affidavit_sync_runtime):
    run = affidavit_simulate(gathering(), {}, {"echo": 1}).run
    assert affidavit_sync_runtime.get(run.id).outputs == {"both": [1, 2]}

def test_run(affidavit_sync_runtime):
    for runtime in (affidavit_sync_runtime, affidavit_sync_runtime.for_tenant("acme")):
        run = runtime.wait(runtime.start(gathering()).id)
        assert run.outputs == {"both": [1, 2]}
        assert runtime.replay(run.id, flow=gathering()).verdict == "acceptable"

def test_crashes(affidavit_crashes):
    affidavit_crashes(gathering())
    affidavit_crashes(gathering)
"""
    run_tests(GATHERING + tests).assert_outcomes(passed=3)


def test_a_factory_is_called_to_see_the_loop_and_other_flows_stay_on_trio(run_tests, pytester):
    plain = """
import affidavit as af

flow = af.Flow("plain")

@flow.step
async def loop() -> str:
    return __import__("sniffio").current_async_library()

def factory():
    return __import__("elsewhere").gathering()
"""
    tests = """
import plain

def test_factory(affidavit_crashes, affidavit_sync_runtime):
    affidavit_crashes(plain.factory)
    assert affidavit_sync_runtime.run(plain.factory()).status == "accepted"
    assert affidavit_sync_runtime.run(plain.flow).outputs == {"loop": "trio"}
"""
    pytester.makepyfile(plain=plain, elsewhere="import affidavit as af" + GATHERING)
    run_tests(tests).assert_outcomes(passed=1)


def test_a_packet_replays_on_the_loop_that_it_records(run_tests):
    tests = """
def test_resumed_on_the_loop_that_it_needs(affidavit_store, affidavit_replays):
    flow = af.Flow("late")

    @flow.step
    async def sleep() -> None:
        await __import__("asyncio").sleep(0.001)

    for backend, status in (("trio", "interrupted"), ("asyncio", "accepted")):
        assert af.run(flow, run_id="r", store=affidavit_store, backend=backend).status == status
    with af.open_sync_runtime(affidavit_store) as runtime:
        runtime.export("r", "late.zip")
    affidavit_replays("late.zip", flow)

def test_replayed(affidavit_store, affidavit_replays):
    with af.open_sync_runtime(affidavit_store, backend="asyncio") as runtime:
        runtime.export(runtime.run(which).id, "which.zip")
    affidavit_replays("which.zip", which)
    assert loops == ["asyncio"] * 2
"""
    run_tests(WHICH + tests).assert_outcomes(passed=2)


def test_an_overridden_backend_holds_whatever_the_flow_points_to(run_tests):
    tests = """
import asyncio

@pytest.fixture
def affidavit_backend():
    return "trio"

def test_chosen(affidavit_simulate, affidavit_crashes):
    affidavit_simulate(which, {}, {"ping": None})
    affidavit_crashes(which)
    assert set(loops) == {"trio"}
"""
    run_tests(WHICH + tests).assert_outcomes(passed=1)


def test_an_experiment_fails_its_test_with_the_write_that_changed(run_tests):
    result = run_tests(
        """
def asking(prompt):
    @af.tool(effect="model", reserve=af.Cost(usd="0.01"))
    def ask(prompt: str) -> str:
        return "sorry" if "Apologise" in prompt else "thanks"

    @af.tool(effect="write")
    def refund(note: str) -> None:
        ledger.append(note)

    flow = af.Flow("refund")
    flow.step(lambda: refund(ask(prompt)), id="payment", tools=[ask, refund])
    return flow


@pytest.mark.parametrize("prompt", ["Be brief", "Apologise"])
def test_prompt(affidavit_sync_runtime, affidavit_store, affidavit_experiment, prompt):
    ledger.clear()
    affidavit_sync_runtime.run(asking("Help"), run_id="r1")
    report = affidavit_experiment(affidavit_store, asking(prompt), budget=af.Budget(usd=1))
    assert (report.counts["same"], ledger) == (1, ["thanks"])


def test_no_run(affidavit_sync_runtime, affidavit_store, affidavit_experiment):
    affidavit_experiment(affidavit_store, asking("Help"), budget=af.Budget(usd=1), tolerate=1)
"""
    )
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["E*r1 is changed:", 'E*$.note: "thanks" → "sorry"', "E*nothing was tried*"]
    )
