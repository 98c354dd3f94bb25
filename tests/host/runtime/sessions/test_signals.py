"""A signal to a session is kept until exactly one of its runs receives it."""

import anyio
import pytest

import affidavit as af
from affidavit.runtime import reminders
from affidavit.runtime.waker import Waker
from tests.event_loops import in_virtual_time
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio
flow = af.Flow("payments")


@flow.step
async def paid(ctx: af.Context, timeout: float | None = None) -> object:
    try:
        return await ctx.receive("paid", timeout=timeout)
    except TimeoutError:
        return "none"


async def receive(runtime, session="s", **inputs):
    return await runtime.run(flow, inputs, session=session)


async def signal_unheard(sender, monkeypatch):
    """The signal is stored, and its sender dies before it has made any run due."""

    async def die(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(reminders, "remind", die)
        await sender.signal_session("s", "paid", 1)


async def test_early_signals_are_received_in_order_and_each_by_one_run(runtime):
    for value, key in ((1, "a"), (9, "a"), (2, None)):
        await runtime.signal_session("s", "paid", value, idempotency_key=key)
    await runtime.signal_session("s", "other", 9)
    await runtime.signal_session("t", "paid", 3, idempotency_key="a")
    await runtime.signal_session("s", "paid", 9, tenant="another")
    await runtime.run(flow, session="s", mode="dry-run")
    runs = [await receive(runtime, session) for session in "ssst"]
    assert [run.outputs.get("paid", run.status) for run in runs] == [1, 2, "waiting", 3]
    await runtime.signal_session("s", "paid", 9, idempotency_key="a")
    assert await runtime.resume_all(flow) == {}
    assert (await runtime.replay(runs[0].id, flow)).verdict == "acceptable"
    assert (await runtime.fork(runs[0].id, flow)).outputs["paid"] == 1
    report = await runtime.audit()
    assert (report.ok, report.runs) == (True, 7)


@pytest.mark.slow
async def test_it_wakes_a_parked_run_from_another_runtime_and_only_one_gets_it(
    anyio_backend, store
):
    async with af.open_runtime(store, flows=[flow]) as host, af.open_runtime(store) as other:
        ids = [(await receive(host)).id for _ in range(2)]
        await other.signal_session("s", "paid", 1)
        runs = [await host.wait(run_id) for run_id in ids]
        assert sorted(run.status for run in runs) == ["accepted", "waiting"]
        await other.signal_session("s", "paid", 2)
        assert sorted([(await host.wait(run_id)).outputs["paid"] for run_id in ids]) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("has_flows", [True, False])
async def test_it_wakes_a_run_even_if_its_sender_died_as_soon_as_it_was_stored(
    anyio_backend, store, monkeypatch, has_flows
):
    async with af.open_runtime(store) as sender:
        run = await receive(sender)
        await signal_unheard(sender, monkeypatch)
    async with af.open_runtime(store, flows=[flow] if has_flows else []) as host:
        if not has_flows:
            await host.resume_all(flow)
        assert (await until_run(host, run.id, lambda run: run.status.sealed)).outputs["paid"] == 1


@pytest.mark.slow
async def test_wait_goes_on_after_a_signal_that_the_run_parked_without_hearing(store, monkeypatch):
    async def never_sweep(_):
        pass

    monkeypatch.setattr(Waker, "serve", never_sweep)
    async with af.open_runtime(store, flows=[flow]) as host:
        run = await receive(host)
        await signal_unheard(host, monkeypatch)
        assert (await host.wait(run.id)).status == "accepted"


@pytest.mark.slow
@in_virtual_time
async def test_it_wakes_a_run_that_could_not_be_read_when_it_came(store, tmp_path, monkeypatch):
    class Flaky(af.FolderPayloadStore):
        def get(self, tenant, refs):
            if is_down:
                raise OSError("down")
            return super().get(tenant, refs)

    is_down = False
    async with af.open_runtime(store, payload_store=Flaky(tmp_path / "blobs")) as sender:
        run = await receive(sender)
        await signal_unheard(sender, monkeypatch)
    is_down = True
    async with af.open_runtime(
        store, payload_store=Flaky(tmp_path / "blobs"), flows=[flow]
    ) as host:
        await anyio.sleep(60)
        is_down = False
        await anyio.sleep(11)
        assert (await host.get(run.id)).status == "accepted"


async def test_it_reaches_a_run_that_is_executing(runtime):
    busy, received = af.Flow("busy"), anyio.Event()

    @busy.step
    async def working() -> None:
        await received.wait()

    @busy.step
    async def listening(ctx: af.Context) -> int:
        value = await ctx.receive("paid")
        received.set()
        return value

    run = await runtime.start(busy, session="s")
    await until(lambda: runtime.requests(session="s"))
    await runtime.signal_session("s", "paid", 1)
    assert (await runtime.wait(run.id)).outputs["listening"] == 1


@in_virtual_time
async def test_one_that_is_late_stays_for_another_run_and_one_in_time_wins_however_late(runtime):
    hasty, patient = await receive(runtime, timeout=5), await receive(runtime, timeout=50)
    await anyio.sleep(10)
    await runtime.signal_session("s", "paid", 1)
    await anyio.sleep(100)
    outputs = [(await runtime.resume(run.id, flow)).outputs["paid"] for run in (hasty, patient)]
    assert outputs == ["none", 1]


@pytest.mark.slow
async def test_an_unreceived_one_is_erased_only_with_its_session(runtime, tmp_path):
    for session, value in (("s", "one"), ("s", "two"), ("t", "three")):
        await runtime.signal_session(session, "paid", value)
    await receive(runtime)
    assert (await runtime.archive(tmp_path / "archive", drop=True, by="ann")).dropped == 1
    assert (await runtime.erase(session="t", by="ann")).payloads == 1
    assert (await receive(runtime)).outputs["paid"] == "two"
    assert [(await receive(runtime, session)).status for session in "st"] == ["waiting"] * 2
    assert (await runtime.audit()).ok
