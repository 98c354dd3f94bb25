"""`ctx.receive` and `runtime.signal`: each signal is received once, in the order sent."""

import asyncio
from dataclasses import dataclass

import anyio
import pytest

import affidavit as af
from affidavit.actors.planner import signals
from affidavit.testing import check_recovery
from tests.event_loops import in_virtual_time
from tests.waiting import until_run

pytestmark = pytest.mark.anyio


@dataclass
class Payment:
    cents: int


def flow_of(body, name="orders", **options):
    flow = af.Flow(name)
    flow.step(**options)(body)
    return flow


async def two(ctx: af.Context) -> list[int]:
    return [await ctx.receive("n"), await ctx.receive("n")]


async def test_a_run_parks_for_a_signal_and_gets_it_typed(runtime):
    async def paid(ctx: af.Context) -> int:
        return (await ctx.receive("paid", Payment)).cents

    flow = flow_of(paid)
    run = await runtime.run(flow, {})
    (request,) = run.waiting_on
    assert (request.kind, request.arguments, request.tool) == ("signal", {"name": "paid"}, None)
    assert (request.run_id, request.expires_at, run.due_at) == (run.id, None, None)
    assert request.created_at >= run.started_at
    assert (await runtime.signal(run.id, "other")).due_at is None
    assert await runtime.resume_all(flow) == {}
    await runtime.signal(run.id, "paid", {"cents": 5})
    assert (await runtime.resume_all(flow))[run.id].outputs == {"paid": 5}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
    assert (await runtime.audit()).ok


async def test_a_repeated_key_adds_nothing_even_once_the_run_is_sealed(runtime):
    flow = flow_of(two)
    run = await runtime.run(flow, {})
    for value, key in [(1, "a"), (9, "a"), (2, None), (3, None)]:
        await runtime.signal(run.id, "n", value, idempotency_key=key)
    assert (await runtime.resume(run.id, flow)).outputs == {"two": [1, 2]}
    assert (await runtime.signal(run.id, "n", 1, idempotency_key="a")).status == "accepted"
    with pytest.raises(af.Refusal, match="takes no signals"):
        await runtime.signal(run.id, "n", 4)


async def test_a_signal_survives_a_crash_as_soon_as_it_is_sent(runtime, crash_image):
    flow = flow_of(two)
    run = await runtime.run(flow)
    for value in (1, 2):
        await runtime.signal(run.id, "n", value)
    async with af.open_runtime(crash_image()) as restarted:
        assert (await restarted.resume(run.id, flow)).outputs == {"two": [1, 2]}


async def test_a_signal_that_does_not_fit_raises_and_is_used_up(runtime):
    async def paid(ctx: af.Context) -> int:
        with pytest.raises(af.Refusal, match="Signal 'paid' doesn't fit"):
            await ctx.receive("paid", Payment)
        return (await ctx.receive("paid", Payment)).cents

    flow = flow_of(paid)
    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "paid", "junk")
    await runtime.signal(run.id, "paid", Payment(7))
    assert (await runtime.resume(run.id, flow)).outputs == {"paid": 7}


@in_virtual_time
async def test_a_retry_of_the_step_gets_the_same_signals(runtime):
    seen = []

    async def flaky(ctx: af.Context) -> int:
        seen.append(await ctx.receive("n"))
        if len(seen) == 1:
            raise ValueError("once")
        return await ctx.receive("n")

    flow = flow_of(flaky, retry=2)
    run = await runtime.run(flow, {})
    for value in (1, 2):
        await runtime.signal(run.id, "n", value)
    assert (await runtime.resume(run.id, flow)).outputs == {"flaky": 2}
    assert seen == [1, 1]


@pytest.mark.parametrize("renamed", [False, True])
async def test_a_fork_has_its_parents_signals_received_or_not(runtime, renamed):
    async def both(ctx: af.Context) -> list[int]:
        return await two(ctx)

    flow = flow_of(two)
    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "n", 1)
    await runtime.resume(run.id, flow)
    await runtime.signal(run.id, "n", 2)
    fork = await runtime.fork(run.id, flow_of(both) if renamed else flow)
    assert list(fork.outputs.values()) == [[1, 2]]


async def test_steps_items_and_children_never_share_a_signal(runtime):
    child, flow = flow_of(two, "child"), af.Flow("many")

    @flow.step
    async def items(ctx: af.Context) -> list[int]:
        return await ctx.map(ctx.receive, ["n", "n"])

    @flow.step
    async def parent(ctx: af.Context) -> list[int]:
        return (await ctx.run(child)).outputs["two"]

    run = await runtime.run(flow, {})
    for value in range(4):
        assert run.status == "waiting"
        await runtime.signal(run.id, "n", value)
        run = await runtime.resume(run.id, flow)
    assert sorted(run.outputs["items"] + run.outputs["parent"]) == [0, 1, 2, 3]


async def test_a_signal_from_another_runtime_wakes_a_step_of_a_run_that_goes_on(store):
    flow, received = af.Flow("beside"), anyio.Event()

    @flow.step
    async def listen(ctx: af.Context) -> int:
        value = await ctx.receive("n")
        received.set()
        return value

    @flow.step
    async def busy() -> None:
        await received.wait()

    async with af.open_runtime(store) as owner, af.open_runtime(store) as other:
        run = await owner.start(flow, {})
        await until_run(other, run.id, lambda run: run.waiting_on)
        await other.signal(run.id, "n", 3)
        assert (await owner.wait(run.id)).outputs["listen"] == 3


@in_virtual_time
async def test_a_signal_after_the_deadline_is_kept_for_the_next_receive(runtime):
    async def late(ctx: af.Context) -> int:
        with pytest.raises(TimeoutError):
            await ctx.receive("n", timeout=60)
        return await ctx.receive("n")

    flow = flow_of(late)
    run = await runtime.run(flow, {})
    await anyio.sleep(61)
    await runtime.signal(run.id, "n", 1)
    assert (await runtime.resume(run.id, flow)).outputs == {"late": 1}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_only_a_persons_requests_count_toward_naming_one(runtime):
    async def chat(ctx: af.Context) -> str:
        await ctx.receive("go")
        return await ctx.ask("Who?")

    flow = flow_of(chat)
    run = await runtime.run(flow, {})
    with pytest.raises(af.Refusal, match="use signal"):
        await runtime.approve(run.id, by="ann", request=run.waiting_on[0].id)
    await runtime.signal(run.id, "go")
    await runtime.resume(run.id, flow)
    await runtime.answer(run.id, "me", by="ann")
    assert (await runtime.resume(run.id, flow)).outputs == {"chat": "me"}


async def test_a_plain_step_and_a_tool_can_receive(runtime):
    @af.tool(effect="read")
    async def listen() -> int:
        return await af.current().receive("n")

    def plain(ctx: af.Context) -> list[int]:
        return [asyncio.run(ctx.receive("n")), asyncio.run(ctx.call(listen))]

    flow = flow_of(plain, tools=[listen])
    run = await runtime.run(flow, {})
    for value in (1, 2):
        await runtime.signal(run.id, "n", value)
        run = await runtime.resume(run.id, flow)
    assert run.outputs == {"plain": [1, 2]}


async def test_signals_are_in_packets_and_sql_and_go_with_an_erasure(runtime, tmp_path):
    flow = flow_of(two)
    run = await runtime.run(flow, {})
    for value in (1, 2, "never received"):
        await runtime.signal(run.id, "n", value)
    await runtime.resume(run.id, flow)
    await runtime.export(run.id, tmp_path / "run.packet")
    assert af.verify_packet(tmp_path / "run.packet").ok
    rows = (await runtime.sql("SELECT tool, status FROM calls")).rows
    assert [tuple(row) for row in rows] == [("ctx.receive", "returned")] * 2
    await runtime.erase(run_id=run.id, by="ann")
    assert (await runtime.audit()).ok


@pytest.mark.slow
async def test_wherever_it_crashes_each_signal_pays_once(anyio_backend):
    paid, sent = [], {}

    @af.tool(effect="write", idempotent=True)
    async def pay(number: int, ctx: af.Context) -> None:
        if (number, ctx.idempotency_key) not in paid:
            paid.append((number, ctx.idempotency_key))

    def answer(request):
        return sent.setdefault(request.id, len(sent))

    async def paying(ctx: af.Context) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ctx.sleep, 3600)
            for _ in range(2):
                await pay(await ctx.receive("n"))
            tasks.cancel_scope.cancel()

    await check_recovery(
        flow_of(paying, tools=[pay]),
        answer=answer,
        reset=lambda: (paid.clear(), sent.clear()),
        world=lambda: [number for number, _ in paid],
    )


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_secret_in_a_signal_reaches_neither_the_step_nor_the_store(store, elsewhere):
    secret, secrets = "hunter2-is-the-password", {"KEY": "hunter2-is-the-password"}

    @af.tool(effect="read")
    async def log_in(key: str) -> None:
        pass

    async def listen(ctx: af.Context) -> bool:
        await log_in(af.Secret("KEY"))
        return secret in await ctx.receive("n")

    flow = flow_of(listen, tools=[log_in])
    async with af.open_runtime(store, secrets=secrets) as runtime:
        run = await runtime.run(flow, {})
        if not elsewhere:
            await runtime.signal(run.id, "n", f"it is {secret}")
    async with af.open_runtime(store, secrets=secrets) as runtime:
        if elsewhere:
            await runtime.signal(run.id, "n", f"it is {secret}")
        assert (await runtime.resume(run.id, flow)).outputs == {"listen": False}
    assert not any(secret.encode() in f.read_bytes() for f in store.rglob("*") if f.is_file())


async def test_a_dry_run_waits_for_no_signal(runtime):
    run = await runtime.run(flow_of(two), {}, mode="dry-run", simulators={"ctx.receive": 4})
    assert run.outputs == {"two": [4, 4]}


async def test_bad_signals_are_refused_and_lose_nothing(runtime, monkeypatch):
    monkeypatch.setattr(signals, "MAX_UNRECEIVED_SIGNALS", 2)
    flow = flow_of(two)
    run = await runtime.run(flow, {})
    for name, value, key in [("", 1, None), ("n", object(), None), ("n", 1, 5)]:
        with pytest.raises(af.Refusal):
            await runtime.signal(run.id, name, value, idempotency_key=key)
    for value in (1, 2):
        await runtime.signal(run.id, "n", value)
    with pytest.raises(af.Refusal, match="which is the limit"):
        await runtime.signal(run.id, "n", 3)
    assert (await runtime.resume(run.id, flow)).outputs == {"two": [1, 2]}


@in_virtual_time
async def test_an_upgrade_keeps_signals_and_deadlines(runtime):
    async def before(ctx: af.Context) -> list[int]:
        return [await ctx.receive("n"), await ctx.receive("n", timeout=60)]

    async def after(ctx: af.Context) -> list[int]:
        return [-await ctx.receive("n"), -await ctx.receive("n", timeout=60)]

    async def forgetful(ctx: af.Context) -> list[int]:
        return [await ctx.receive("other")]

    old, new, bad = (flow_of(body, id="step") for body in (before, after, forgetful))
    run = await runtime.run(old, {})
    await runtime.signal(run.id, "n", 1)
    run = await runtime.resume(run.id, old)
    assert isinstance((await runtime.upgrade(bad, by="ci"))[run.id], af.Refusal)
    await runtime.signal(run.id, "n", 2)
    await anyio.sleep(120)
    assert await runtime.upgrade(new, by="ci") == {run.id: None}
    assert (await runtime.resume_all(new))[run.id].outputs == {"step": [-1, -2]}


async def test_a_run_that_ends_without_receiving_a_signal_warns_of_it(runtime):
    flow = flow_of(two)
    run = await runtime.run(flow)
    for name in ("n", "misspelt", "n"):
        await runtime.signal(run.id, name, 1)
    run = await runtime.resume(run.id, flow)
    assert run.warnings == ("The run ended without receiving 1 of its signals 'misspelt'.",)
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


def receiving_at(place, count=1, timeout=None):
    """A flow that receives `count` signals there, and then one more in its step's own code."""
    flow = af.Flow("moving")

    async def some(ctx: af.Context) -> list[int]:
        return [await ctx.receive("n", timeout=timeout) for _ in range(count)]

    @af.tool(effect="read")
    async def listen(ctx: af.Context) -> list[int]:
        return await some(ctx)

    @flow.step
    async def before(ctx: af.Context) -> list[int]:
        return await some(ctx) if place == "earlier step" else []

    @flow.step(tools=[listen])
    async def step(ctx: af.Context, before: list[int]) -> list[int]:
        if place == "item":
            (before,) = await ctx.map(lambda _: some(ctx), ["only"])
        elif place == "child":
            before = (await ctx.run(flow_of(some, "child"))).outputs["some"]
        elif place == "tool":
            before = await ctx.call(listen)
        elif place == "step":
            before = await some(ctx)
        return [*before, await ctx.receive("n")]

    return flow


@pytest.mark.parametrize(
    ("old", "new", "timeout"),
    [
        *(("step", new, None) for new in ("item", "child", "tool", "earlier step")),
        *((old, "step", None) for old in ("item", "child", "tool", "earlier step")),
        ("step", "item", 0),
        ("step", "child", 0),
    ],
)
@in_virtual_time
async def test_a_receive_that_has_moved_in_a_fork_gets_each_signal_once(runtime, old, new, timeout):
    run = await runtime.run(receiving_at(old, 2), {})
    for value in (1, 2):
        await runtime.signal(run.id, "n", value)
    await runtime.resume(run.id, receiving_at(old, 2))
    flow = receiving_at(new, 2, timeout)
    fork = await runtime.fork(run.id, flow)
    assert fork.status == "waiting"
    await runtime.signal(fork.id, "n", 3)
    assert (await runtime.resume(fork.id, flow)).outputs.get("step") == [1, 2, 3]
    assert (await runtime.replay(fork.id, flow)).verdict == "acceptable"
    assert (await runtime.fork(fork.id, flow)).outputs["step"] == [1, 2, 3]


@in_virtual_time
@pytest.mark.parametrize("seconds", [0.01, 3600])
async def test_in_a_fork_an_item_that_is_slow_to_ask_again_keeps_its_signal(runtime, seconds):
    slow, got = [], {}

    async def items(ctx: af.Context) -> None:
        async def item(name: str) -> None:
            await anyio.sleep(seconds * (name in slow))
            got[name] = await ctx.receive("n")

        await ctx.map(item, ["a", "b"])

    flow = flow_of(items)
    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "n", 1)
    await runtime.resume(run.id, flow)
    slow.append(first := got.popitem()[0])
    assert (await runtime.fork(run.id, flow)).status == "waiting"
    assert got == ({first: 1} if seconds < 1 else {})  # The slowest is cut as the other parks.


@in_virtual_time
async def test_a_signal_that_a_write_received_goes_to_no_new_receive_in_a_fork(runtime):
    shipped = []

    @af.tool(effect="write", idempotent=True)
    async def ship(ctx: af.Context) -> int:
        shipped.append(await ctx.receive("n"))
        return shipped[-1]

    async def step(ctx: af.Context) -> list[int]:
        return [await ctx.receive("n") for _ in shipped] + [await ctx.call(ship)]

    flow = flow_of(step, tools=[ship])
    run = await runtime.run(flow, {})
    await runtime.signal(run.id, "n", 1)
    assert (await runtime.resume(run.id, flow)).outputs == {"step": [1]}
    fork = await runtime.fork(run.id, flow)
    await runtime.signal(fork.id, "n", 2)
    assert (await runtime.resume(fork.id, flow)).outputs == {"step": [2, 1]}
    assert shipped == [1]
