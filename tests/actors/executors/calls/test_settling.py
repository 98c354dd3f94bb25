"""A write that was cut may still land, so "not happened" counts only after `settle_seconds`."""

import subprocess

import anyio
import httpx
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import assert_accepted, assert_replays, flow_of
from tests.event_loops import in_virtual_time


class Provider:
    """Its first request hangs or raises `error`, and lands `lands_after` seconds later, if ever."""

    def __init__(self, lands_after=None, error=None, reconciles=True, **options):
        self.sent_at, self.asked_at, self.reached = [], [], anyio.Event()

        async def look_up():
            self.asked_at.append(anyio.current_time() - self.sent_at[0])
            landed = lands_after is not None and self.asked_at[-1] >= lands_after
            return af.Happened("found") if landed else af.NotHappened()

        @af.tool(effect="write", reconcile=look_up if reconciles else None, **options)
        async def pay() -> str:
            self.sent_at.append(anyio.current_time())
            self.reached.set()
            if len(self.sent_at) > 1:
                return "resent"
            if error is not None:
                raise error
            await anyio.sleep_forever()

        self.pay = pay

    def flow(self, *, own_timeout=None, **options):
        async def work():
            if own_timeout:
                with anyio.move_on_after(own_timeout):
                    return await self.pay()
            return await self.pay()

        return flow_of(work, self.pay, **options)


async def after_timeout(store, **options):
    provider = Provider(timeout=1, **options)
    async with af.open_runtime(store) as runtime:
        return provider, await runtime.run(provider.flow())


async def after_library_timeout(store, **options):
    provider = Provider(error=httpx.ReadTimeout("no answer"), **options)
    async with af.open_runtime(store) as runtime:
        return provider, await runtime.run(provider.flow())


async def after_own_cancel(store, **options):
    provider = Provider(**options)
    async with af.open_runtime(store) as runtime:
        return provider, await runtime.run(provider.flow(own_timeout=1))


async def after_close(store, **options):
    provider = Provider(**options)
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(provider.flow())
        await provider.reached.wait()
    async with af.open_runtime(store) as runtime:
        return provider, await runtime.resume(run.id, provider.flow())


async def after_crash(store, **options):
    provider, image = Provider(**options), store.with_name("image")
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(provider.flow())
        await provider.reached.wait()
        # In another process, since opening the database's file here would drop its lock.
        subprocess.run(["cp", "-r", store, image], check=True)
    async with af.open_runtime(image) as runtime:
        return provider, await runtime.resume(run.id, provider.flow())


cuts = pytest.mark.parametrize(
    "cut", [after_timeout, after_library_timeout, after_own_cancel, after_close, after_crash]
)


@cuts
@in_virtual_time
async def test_a_write_that_lands_late_is_not_sent_again(store, cut):
    provider, run = await cut(store, lands_after=9)
    assert_accepted(run, "found")
    assert len(provider.sent_at) == 1


@cuts
@in_virtual_time
async def test_a_write_that_never_lands_is_sent_again_once_it_has_settled(store, cut):
    provider, run = await cut(store)
    assert_accepted(run, "resent")
    assert len(provider.sent_at) == 2 and provider.asked_at[-1] >= 10


@cuts
@in_virtual_time
async def test_happened_counts_at_once(store, cut):
    provider, run = await cut(store, lands_after=0)
    assert_accepted(run, "found")
    assert len(provider.sent_at) == 1 and anyio.current_time() < 10


@in_virtual_time
async def test_an_error_that_is_no_timeout_needs_no_time_to_settle(store):
    provider = Provider(error=ValueError("bad answer"))
    async with af.open_runtime(store) as runtime:
        assert_accepted(await runtime.run(provider.flow()), "resent")
    assert provider.asked_at == [0]


@in_virtual_time
async def test_a_write_beside_a_wait_is_sent_again_once_it_has_settled(runtime):
    provider = Provider(timeout=1, retry=2)

    async def work():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(af.current().receive, "called-off")
            result = await provider.pay()
            tasks.cancel_scope.cancel()
        return result

    assert_accepted(await runtime.run(flow_of(work, provider.pay)), "resent")


@in_virtual_time
async def test_a_cancelled_run_is_not_sealed_before_its_write_has_settled(store):
    provider = Provider(lands_after=9)
    async with af.open_runtime(store) as runtime:
        run = await runtime.start(provider.flow())
        await provider.reached.wait()
        await runtime.cancel(run.id, by="ops")
        run = await runtime.resume(run.id, provider.flow())
        [step] = (await runtime.trace(run.id)).steps
    assert (run.status, step.calls[0].status) in {("cancelled", "returned"), ("waiting", "unknown")}
    assert len(provider.sent_at) == 1


@in_virtual_time
async def test_the_time_to_settle_is_an_option_and_is_not_active_time(store):
    provider = Provider(lands_after=500, timeout=1)
    flow = provider.flow(budget=af.Budget(seconds=5), timeout=5)
    async with af.open_runtime(store, settle_seconds=600) as runtime:
        run = await runtime.run(flow)
        assert_accepted(run, "found")
        assert run.spent.seconds == pytest.approx(1)
        await assert_replays(runtime, run, flow)


@pytest.mark.parametrize(
    ("cut", "why"),
    [
        (after_timeout, "it timed out"),
        (after_library_timeout, "no answer"),
        (after_own_cancel, "the step's own code cancelled it"),
        (after_close, "the closing of its runtime"),
        (after_crash, "its process died"),
    ],
)
@in_virtual_time
async def test_a_run_that_waits_on_an_unknown_outcome_says_why(store, cut, why):
    _, run = await cut(store, reconciles=False)
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
    assert why in run.reason


@in_virtual_time
async def test_the_reason_of_an_unknown_outcome_quotes_the_error(store):
    provider = Provider(error=ConnectionError("reset by peer"), reconciles=False)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(provider.flow())
    assert "doesn't prove that nothing happened" in run.reason and "reset by peer" in run.reason


NEVER_LANDS = """
import affidavit as af

def note(what):
    with open("notes.txt", "a+") as file:
        file.write(what + " ")
        file.seek(0)
        return file.read().split()

def look_up():
    note("asked")
    return af.NotHappened()

@af.tool(effect="write", reconcile=look_up)
async def pay() -> None:
    if note("sent") == ["sent"]:
        raise TimeoutError

flow = af.Flow("late")

@flow.step(tools=[pay])
async def work() -> None:
    await pay()
"""


@pytest.mark.parametrize(("seconds", "asked"), [("0", 1), ("1", 2)])
def test_the_cli_takes_the_time_to_settle(cli, write_flow, tmp_path, seconds, asked):
    write_flow(NEVER_LANDS)
    assert cli("run", "flow.py", "--settle-seconds", seconds)[0] == 0
    assert (tmp_path / "notes.txt").read_text().split() == ["sent", *["asked"] * asked, "sent"]
