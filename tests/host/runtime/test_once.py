"""`once_per`: one write for each key, whichever run asks."""

import json
from decimal import Decimal

import anyio
import duckdb
import pytest

import affidavit as af
from tests.event_loops import in_virtual_time
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio


class Shop:
    """Its flow refunds an order, and gives the receipt or why that was denied."""

    def __init__(self, visibility="operator", **options):
        self.sent, self.errors, self.gate, self.entered = [], [], None, anyio.Event()
        self.flow = af.Flow("support")

        @af.tool(effect="write", once_per=lambda order: order, **options)
        async def refund(order: str, cents: int = 100) -> str:
            self.entered.set()
            if self.gate is not None:
                await self.gate.wait()
            if self.errors:
                raise self.errors.pop()
            self.sent.append((order, cents))
            return f"receipt {len(self.sent)} for {order}"

        @self.flow.step(tools=[refund], visibility=visibility)
        async def reply(ctx: af.Context, order: str, cents: int, then: str) -> str:
            try:
                receipt = await refund(order, cents)
            except af.Denied as denied:
                return f"{denied.by}: {denied.reason}"
            if then == "ask" and await ctx.ask("Keep it?", type=bool):
                return receipt
            if then:
                raise ValueError("it went wrong")
            return receipt

        self.refund = refund

    async def run(self, runtime, run_id, order="A", cents=100, then="", how="run", **options):
        inputs = {"order": order, "cents": cents, "then": then}
        return await getattr(runtime, how)(self.flow, inputs, run_id=run_id, **options)

    async def reply(self, *arguments, **options):
        return (await self.run(*arguments, **options)).outputs["reply"]


async def only_call(runtime, run_id):
    [call] = (await runtime.trace(run_id)).steps[0].calls
    return call


async def until_claimed(runtime, run_id):
    query = f"SELECT 1 FROM events WHERE run_id = '{run_id}' AND kind = 'key.claimed'"

    async def claims():
        return (await runtime.sql(query)).rows

    await until(claims)


async def test_the_same_arguments_get_the_first_result_and_others_are_denied(runtime):
    shop, seen = Shop(), []

    @shop.flow.check
    def note(reply: af.Calls):
        seen.append([call.reused for call in reply])
        return True

    assert await shop.reply(runtime, "one") == await shop.reply(runtime, "two") == "receipt 1 for A"
    assert await shop.reply(runtime, "three", cents=5) == (
        "once_per: run one has made the write with this key, with other arguments"
    )
    assert await shop.reply(runtime, "four", "B") == "receipt 2 for B"
    assert shop.sent == [("A", 100), ("B", 100)]
    assert seen == [[False], [True], [], [False]]
    first, second = await only_call(runtime, "one"), await only_call(runtime, "two")
    assert (first.reused, second.reused, second.reused_from, second.tries) == (
        False,
        True,
        "one",
        0,
    )
    assert (await runtime.get("two")).spent.calls == 0


async def test_replays_and_packets_need_only_the_runs_own_record(runtime, tmp_path):
    shop = Shop()
    for run_id, cents in ("one", 100), ("two", 100), ("three", 5):
        await shop.run(runtime, run_id, cents=cents)
    assert (await runtime.replay("one", shop.flow)).verdict == "acceptable"
    await runtime.erase(run_id="one", by="ann")
    for run_id in "two", "three":
        assert (await runtime.replay(run_id, shop.flow)).verdict == "acceptable"
        await runtime.export(run_id, tmp_path / f"{run_id}.zip")
        assert af.verify_packet(tmp_path / f"{run_id}.zip").ok
    assert len(shop.sent) == 1


async def test_tenants_and_dry_runs_take_no_key_from_others(runtime):
    shop = Shop(simulate=lambda: "simulated")
    assert await shop.reply(runtime, "dry", mode="dry-run") == "simulated"
    await shop.run(runtime, "one")
    await shop.run(runtime, "one", tenant="other")
    assert len(shop.sent) == 2


async def test_each_tool_has_keys_of_its_own(runtime):
    refunds, vouchers = Shop(), Shop(name="voucher")
    await refunds.run(runtime, "one")
    await vouchers.run(runtime, "two")
    assert refunds.sent == vouchers.sent == [("A", 100)]


async def test_guards_run_first_and_a_denied_call_takes_no_key(runtime):
    shop, allowed = Shop(), []

    @shop.flow.guard(tools=[shop.refund])
    def in_hours(call: af.Call, earlier: af.Calls):
        return bool(allowed)

    assert (await shop.reply(runtime, "one")).startswith("in_hours")
    allowed.append(True)
    assert await shop.reply(runtime, "two") == "receipt 1 for A"
    allowed.clear()
    assert (await shop.reply(runtime, "three")).startswith("in_hours")


async def test_a_guard_sees_every_keyed_write_sent_before_its_own(runtime):
    shop, flow = Shop(), af.Flow("many")

    @flow.step(tools=[shop.refund])
    async def all_of(ctx: af.Context):
        async def one(order):
            try:
                await shop.refund(order)
            except af.Denied:
                return

        async with anyio.create_task_group() as tasks:
            for order in "ABCDEF":
                tasks.start_soon(one, order)

    @flow.guard(tools=[shop.refund])
    def at_most_two(call: af.Call, earlier: af.Calls):
        return len(earlier) < 2

    await runtime.run(flow)
    assert len(shop.sent) == 2
    for order in "ABCDEF":
        await shop.run(runtime, order, order)
    assert len(shop.sent) == 6


async def test_a_key_that_awaits_approval_denies_and_once_used_needs_no_approval(runtime):
    shop = Shop(approval=True)
    assert (await shop.run(runtime, "one")).status == "waiting"
    assert await shop.reply(runtime, "two") == (
        "once_per: run one has asked for the write with this key, which awaits approval"
    )
    await runtime.approve("one", by="ann")
    await runtime.resume("one", shop.flow)
    assert await shop.reply(runtime, "three") == "receipt 1 for A"
    assert len(shop.sent) == 1


@pytest.mark.parametrize("ending", ["deny", "cancel"])
async def test_an_approval_that_never_comes_frees_the_key(runtime, ending):
    shop = Shop(approval=True)
    await shop.run(runtime, "one")
    await getattr(runtime, ending)("one", by="ann")
    [request] = (await shop.run(runtime, "two")).waiting_on
    assert request.kind == "approval"


async def test_the_key_and_the_arguments_follow_an_edit(runtime):
    shop = Shop(approval=True)
    await shop.run(runtime, "one")
    await runtime.approve("one", by="ann", arguments={"order": "B", "cents": 50})
    await runtime.resume("one", shop.flow)
    assert await shop.reply(runtime, "same", "B", 50) == "receipt 1 for B"
    assert "other arguments" in await shop.reply(runtime, "other", "B", 100)
    assert (await shop.run(runtime, "two")).status == "waiting"
    await runtime.approve("two", by="ann", arguments={"order": "B", "cents": 50})
    assert (await runtime.resume("two", shop.flow)).outputs["reply"] == "receipt 1 for B"
    assert (await runtime.replay("two", shop.flow)).verdict == "acceptable"
    assert (await shop.run(runtime, "three")).status == "waiting"
    assert shop.sent == [("B", 50)]


async def test_a_write_that_didnt_happen_frees_its_key_and_its_retry_takes_it_again(runtime):
    shop = Shop(retry=af.Retry(attempts=2, backoff_seconds=0))
    shop.errors += [af.ToolError("down")] * 3
    assert (await shop.run(runtime, "one")).status == "failed"
    assert await shop.reply(runtime, "two") == await shop.reply(runtime, "three")
    assert len(shop.sent) == 1


@pytest.mark.parametrize("fails", [False, True])
async def test_a_call_waits_in_its_step_for_a_write_in_flight(runtime, fails):
    shop = Shop()
    shop.gate, shop.errors = anyio.Event(), [af.ToolError("down")] * fails
    await shop.run(runtime, "one", how="start")
    await shop.entered.wait()
    await shop.run(runtime, "two", how="start")
    await until_claimed(runtime, "two")
    shop.gate.set()
    assert (await runtime.wait("two")).outputs["reply"] == "receipt 1 for A"
    assert (await only_call(runtime, "two")).reused is not fails


async def test_a_call_that_waits_for_a_key_can_be_cancelled(runtime):
    shop = Shop()
    shop.gate = anyio.Event()
    await shop.run(runtime, "one", how="start")
    await shop.entered.wait()
    await shop.run(runtime, "two", how="start")
    await until_claimed(runtime, "two")
    assert (await runtime.cancel("two")).status == "cancelled"
    shop.gate.set()
    assert (await runtime.wait("one")).status == "accepted"
    assert await shop.reply(runtime, "three") == "receipt 1 for A"


@in_virtual_time
async def test_a_long_wait_parks_the_run_until_the_write_has_ended(tmp_path):
    shop = Shop()
    shop.gate = anyio.Event()
    async with af.open_runtime(tmp_path / "store", flows=[shop.flow]) as runtime:
        await shop.run(runtime, "one", how="start")
        await shop.entered.wait()
        [request] = (await shop.run(runtime, "two")).waiting_on
        assert request.kind == "once"
        shop.gate.set()
        run = await until_run(runtime, "two", lambda run: run.status.sealed)
    assert run.outputs["reply"] == "receipt 1 for A"


@pytest.mark.parametrize("happened", [False, True])
async def test_a_run_parked_on_an_unknown_write_wakes_on_a_host_that_came_later(tmp_path, happened):
    shop = Shop()
    shop.errors.append(OSError("the line went dead"))
    async with af.open_runtime(tmp_path / "store") as runtime:
        await shop.run(runtime, "one")
        [request] = (await shop.run(runtime, "two")).waiting_on
        assert (request.kind, request.tool) == ("once", "refund")
        assert (await runtime.resume("two", shop.flow)).status == "waiting"
        with pytest.raises(af.Refusal, match="no request for a person"):
            await runtime.approve("two", by="ann")
        outcome = {"result": "by hand"} if happened else {"error": "it didn't"}
        await runtime.resolve("one", happened=happened, by="ann", **outcome)
    async with af.open_runtime(tmp_path / "store", flows=[shop.flow]) as runtime:
        run = await until_run(runtime, "two", lambda run: run.status.sealed)
        assert run.outputs["reply"] == ("by hand" if happened else "receipt 1 for A")
        assert (await runtime.replay("two", shop.flow)).verdict == "acceptable"


async def test_a_parked_step_is_woken_while_another_step_of_its_run_goes_on(tmp_path):
    shop, ends = Shop(), anyio.Event()
    shop.errors.append(OSError("the line went dead"))
    other = af.Flow("two steps")

    @other.step(tools=[shop.refund])
    async def reply() -> str:
        receipt = await shop.refund("A")
        ends.set()
        return receipt

    @other.step
    async def linger() -> None:
        await ends.wait()

    async with af.open_runtime(tmp_path / "store", flows=[other]) as runtime:
        await shop.run(runtime, "one")
        await runtime.start(other, run_id="two")
        await until_run(runtime, "two", lambda run: run.waiting_on)
        await runtime.resolve("one", happened=True, result="by hand", by="ann")
        run = await until_run(runtime, "two", lambda run: run.status.sealed)
    assert run.outputs["reply"] == "by hand"


async def test_upgrades_keep_the_key_of_an_open_run_and_the_wait_for_one(runtime):
    old, new = Shop(approval=True), Shop(approval=True, timeout=60)
    await old.run(runtime, "one")
    await runtime.approve("one", by="ann")
    assert [request.kind for request in (await old.run(runtime, "two")).waiting_on] == ["once"]
    assert await runtime.upgrade(new.flow, by="ci") == {"one": None, "two": None}
    assert (await runtime.resume("two", new.flow)).status == "waiting"
    for run_id in "one", "two":
        assert (await runtime.resume(run_id, new.flow)).outputs["reply"] == "receipt 1 for A"


async def test_a_run_that_was_cancelled_while_it_waited_for_a_key_replays(runtime):
    shop = Shop()
    shop.errors.append(OSError("the line went dead"))
    await shop.run(runtime, "one")
    await shop.run(runtime, "two")
    await runtime.cancel("two")
    assert (await runtime.replay("two", shop.flow)).verdict == "acceptable"


async def test_a_write_that_a_quota_stops_takes_no_key_and_a_reuse_needs_no_quota(runtime):
    shop = Shop()
    await runtime.set_quota(af.Quota("calls", calls=1), by="ann")
    await shop.run(runtime, "one")
    assert await shop.reply(runtime, "two") == "receipt 1 for A"
    assert (await shop.run(runtime, "three", "B")).failure.code == "quota.exhausted"
    await runtime.remove_quota("calls", by="ann")
    assert await shop.reply(runtime, "four", "B") == "receipt 2 for B"


async def test_a_call_inside_the_one_that_holds_its_key_is_refused(runtime):
    flow = af.Flow("nested")

    @af.tool(effect="write", once_per=lambda order: order)
    async def refund(order: str, again: bool) -> str:
        try:
            return await refund(order, False) if again else "inner"
        except af.Refusal as refusal:
            return refusal.code

    @flow.step(tools=[refund])
    async def reply() -> str:
        return await refund("A", True)

    assert (await runtime.run(flow)).outputs["reply"] == "once.nested"


async def test_a_def_step_that_asks_twice_writes_once(runtime):
    flow, sent = af.Flow("twice"), []

    @af.tool(effect="write", once_per=lambda order: order)
    def refund(order: int) -> int:
        sent.append(order)
        return len(sent)

    @flow.step(tools=[refund])
    def reply() -> list[int]:
        return [refund(7), refund(7), refund(8)]

    assert (await runtime.run(flow, run_id="one")).outputs["reply"] == [1, 1, 2]
    assert (await runtime.replay("one", flow)).verdict == "acceptable"


async def test_a_fork_keeps_a_reused_result_and_repeats_no_keyed_write(runtime):
    shop = Shop()
    await shop.run(runtime, "one")
    await shop.run(runtime, "two")
    assert (await runtime.fork("two", shop.flow)).outputs["reply"] == "receipt 1 for A"
    repeat = [(await only_call(runtime, "one")).id]
    fork = await runtime.fork("one", shop.flow, repeat=repeat)
    assert (fork.outputs["reply"], len(shop.sent)) == ("receipt 1 for A", 1)


async def test_a_fork_takes_the_key_that_its_parent_asked_for(runtime):
    shop = Shop(approval=True)
    await shop.run(runtime, "one")
    [request] = (await runtime.fork("one", shop.flow)).waiting_on
    assert request.kind == "approval"


@pytest.mark.parametrize("removal", ["erase", "drop"])
async def test_a_key_outlives_its_run_as_a_hash(tmp_path, removal):
    shop, order = Shop(), "order-of-ann@example.com"
    async with af.open_runtime(tmp_path / "store") as runtime:
        await shop.run(runtime, "one", order)
        if removal == "erase":
            await runtime.erase(run_id="one", by="ann")
        else:
            await runtime.archive(tmp_path / "archive", drop=True, by="ann")
    for file in (tmp_path / "store").rglob("*"):
        assert not file.is_file() or order.encode() not in file.read_bytes()
    async with af.open_runtime(tmp_path / "store") as runtime:
        assert await shop.reply(runtime, "two", order) == (
            "once_per: run one has made the write with this key, and its result was erased"
        )
        assert (await runtime.audit()).ok
    assert len(shop.sent) == 1


async def test_an_audit_finds_that_a_key_was_deleted(tmp_path):
    async with af.open_runtime(tmp_path / "store") as runtime:
        await Shop().run(runtime, "one")
    with duckdb.connect(tmp_path / "store" / "store.duckdb") as database:
        database.execute("DELETE FROM once_keys")
    async with af.open_runtime(tmp_path / "store") as runtime:
        assert "once_keys was changed" in str((await runtime.audit()).problems)


async def test_a_backup_has_the_keys_of_its_time(runtime, tmp_path):
    shop = Shop()
    await shop.run(runtime, "one")
    await runtime.backup(tmp_path / "copy")
    await shop.run(runtime, "two", "B")
    async with af.open_runtime(tmp_path / "copy") as restored:
        reused = await shop.run(restored, "three")
        assert reused.outputs["reply"] == "receipt 1 for A"
        assert any("This store is a backup" in warning for warning in reused.warnings)
        assert (await shop.run(restored, "four", "B")).status == "waiting"
        await restored.confirm_restore(by="ann")
        assert not (await shop.run(restored, "five", "C")).warnings


async def test_a_hidden_result_is_not_given_to_a_more_visible_step(runtime):
    hidden, shown = Shop(visibility="secret"), Shop()
    await hidden.run(runtime, "one")
    assert "more hidden" in await shown.reply(runtime, "two")


@pytest.mark.parametrize(
    ("keys", "writes"),
    [
        ([42, "42", 42.0, Decimal("42.00")], 1),
        ([("a", "bc"), ("ab", "c"), ["a", "bc"]], 2),
        (["Jos\u00e9", "Jose\u0301", "Jose"], 2),
        ([0, False, "0"], 2),
    ],
)
async def test_keys_that_read_the_same_are_one_key(runtime, keys, writes):
    flow, sent = af.Flow("keys"), []

    @af.tool(effect="write", once_per=lambda: keys[len(asked)])
    async def send() -> None:
        sent.append(1)

    flow.step(send_step(send), id="send", tools=[send])
    asked = []
    for _ in keys:
        asked.append(await runtime.run(flow))
    assert len(sent) == writes


def send_step(send):
    async def step() -> None:
        await send()

    return step


@pytest.mark.parametrize("key", [None, "", (), object()])
async def test_a_key_that_is_no_plain_value_sends_nothing(runtime, key):
    flow, sent = af.Flow("keys"), []

    @af.tool(effect="write", once_per=lambda: key)
    async def send() -> None:
        sent.append(1)

    flow.step(send_step(send), id="send", tools=[send])
    run = await runtime.run(flow)
    assert (run.status, sent) == ("failed", [])
    assert "once_per function of tool 'send' returned" in run.reason


async def test_a_secret_counts_by_its_name_and_is_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("CARD", "4111-1111-1111-1111")
    flow, sent = af.Flow("cards"), []

    @af.tool(effect="write", once_per=lambda card: card)
    async def charge(card: str) -> str:
        sent.append(card)
        return f"charged {card}"

    @flow.step(tools=[charge])
    async def pay() -> str:
        return await charge(af.Secret("CARD"))

    async with af.open_runtime(tmp_path / "store") as runtime:
        runs = [await runtime.run(flow) for _ in range(2)]
    assert runs[0].outputs == runs[1].outputs
    assert sent == ["4111-1111-1111-1111"]
    assert "4111-1111" not in json.dumps(dict(runs[1].outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"effect": "read", "once_per": lambda order: order},
        {"effect": "write", "once_per": "order"},
        {"effect": "write", "once_per": lambda ordre: ordre},
    ],
)
def test_once_per_is_a_function_of_a_writes_arguments(options):
    with pytest.raises(af.Refusal, match="once_per"):
        af.tool(name="refund", **options)(lambda order: None)


def undoable(**options):
    undone = []

    @af.tool(effect="write")
    async def take_back(order: str) -> None:
        if options.get("fails"):
            raise af.ToolError("down")
        undone.append(order)

    return Shop(undo=take_back), undone


async def test_an_undone_write_frees_its_key(runtime):
    shop, undone = undoable()
    assert (await shop.run(runtime, "one", then="fail")).status == "failed"
    assert (undone, await shop.reply(runtime, "two")) == (["A"], "receipt 2 for A")
    assert (await shop.run(runtime, "three", then="fail")).status == "failed"
    assert undone == ["A"]


async def test_a_failed_undo_leaves_the_key_used(runtime):
    shop, _ = undoable(fails=True)
    [request] = (await shop.run(runtime, "one", then="fail")).waiting_on
    assert request.kind == "undo"
    assert await shop.reply(runtime, "two") == "receipt 1 for A"


@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_a_person_decides_on_undoing_what_another_run_has_reused(runtime, answer):
    shop, undone = undoable()
    await shop.run(runtime, "one", then="ask")
    await shop.run(runtime, "two")
    await runtime.answer("one", False, by="ann")
    [request] = (await runtime.resume("one", shop.flow)).waiting_on
    assert (request.kind, undone) == ("undo", [])
    assert request.objection == "another run (two) has reused the result of its write"
    await getattr(runtime, answer)("one", by="ann", request=request.id)
    assert (await runtime.resume("one", shop.flow)).status == "failed"
    await shop.run(runtime, "three")
    assert (undone, len(shop.sent)) == ((["A"], 2) if answer == "approve" else ([], 1))


async def test_an_undo_names_only_the_runs_that_reused_its_own_write(runtime):
    shop, _ = undoable()
    for writer, reusers in (("one", ["a"]), ("two", ["b", "c"])):
        await shop.run(runtime, writer, then="ask")
        for reuser in reusers:
            await shop.run(runtime, reuser)
        await runtime.answer(writer, False, by="ann")
        [request] = (await runtime.resume(writer, shop.flow)).waiting_on
        assert f"({', '.join(reusers)})" in request.objection
        await runtime.approve(writer, by="ann", request=request.id)
        await runtime.resume(writer, shop.flow)


async def test_a_fork_that_undoes_its_parents_write_frees_the_key(runtime):
    shop, undone = undoable()
    await shop.run(runtime, "one", then="ask")
    fork = await runtime.fork("one", shop.flow)
    await runtime.answer(fork.id, False, by="ann")
    assert (await runtime.resume(fork.id, shop.flow)).status == "failed"
    assert (undone, await shop.reply(runtime, "two")) == (["A"], "receipt 2 for A")


async def test_an_undo_frees_the_keys_of_the_writes_inside_its_call(runtime):
    shop, flow = Shop(), af.Flow("bundle")

    @af.tool(effect="write")
    async def unbundle() -> None: ...

    @af.tool(effect="write", undo=unbundle)
    async def bundle() -> None:
        await shop.refund("A")

    @flow.step(tools=[bundle, shop.refund])
    async def book() -> None:
        await bundle()
        raise ValueError("it went wrong")

    assert (await runtime.run(flow)).status == "failed"
    assert await shop.reply(runtime, "two") == "receipt 2 for A"


async def test_a_child_flow_shares_keys_with_every_run(runtime):
    shop, flow = Shop(), af.Flow("parent")

    @flow.step(tools=[shop.refund])
    async def delegate(ctx: af.Context) -> str:
        child = await ctx.run(shop.flow, {"order": "A", "cents": 100, "then": ""})
        return child.outputs["reply"]

    runs = [await runtime.run(flow), await runtime.run(flow)]
    assert [run.outputs["delegate"] for run in runs] == [await shop.reply(runtime, "three")] * 2
    assert (await runtime.replay(runs[1].id, flow)).verdict == "acceptable"
    assert len(shop.sent) == 1
