"""Calling tools from steps, and where a call is refused."""

import contextvars
import threading

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def flow_of(step, *tools):
    flow = af.Flow("tools")
    flow.step(step, id="only", tools=tools)
    return flow


async def calls_of(runtime, run):
    return [call for step in (await runtime.trace(run.id)).steps for call in step.calls]


async def test_plain_steps_and_tools_run_off_the_event_loop(runtime):
    loop = threading.get_ident()

    @af.tool(effect="write")
    def off_loop() -> bool:
        return threading.get_ident() != loop

    def plain():
        return [threading.get_ident() != loop, off_loop()]

    async def awaited(ctx: af.Context):
        return [await ctx.call(off_loop), await ctx.call("off_loop")]

    for step in (plain, awaited):
        assert (await runtime.run(flow_of(step, off_loop))).outputs == {"only": [True, True]}


async def test_a_tool_outside_a_step_is_refused_and_not_executed(anyio_backend):
    done = []
    plain = af.tool(effect="write", name="plain")(lambda: done.append(1))

    @af.tool(effect="write")
    async def awaited():
        done.append(1)

    with pytest.raises(af.Refusal, match="outside a step"):
        plain()
    with pytest.raises(af.Refusal, match="outside a step"):
        await awaited()
    with pytest.raises(af.Refusal, match="outside a step"):
        af.current()
    assert done == []


async def test_misplaced_calls_fail_the_step_and_execute_nothing(runtime):
    done = []
    plain = af.tool(effect="write", name="plain")(lambda: done.append(1))

    @af.tool(effect="write")
    async def pay():
        done.append(1)

    @af.tool(effect="read", name="pay")
    async def namesake():
        done.append(1)

    @af.tool(effect="read")
    async def reads():
        await pay()

    @af.tool(effect="model")
    async def thinks():
        await reads()

    async def by_name(ctx: af.Context):
        await ctx.call("pya")

    async def on_loop():
        plain()

    async def direct():
        await pay()

    async def nested():
        await thinks()

    for flow, code, hint in [
        (flow_of(direct), "call.undeclared", "tools=["),
        (flow_of(direct, namesake), "call.undeclared", "another tool of that name"),
        (flow_of(by_name, pay), "call.undeclared", "Did you mean 'pay'"),
        (flow_of(on_loop, plain), "call.on_loop", "ctx.call"),
        (flow_of(nested, thinks, reads, pay), "call.nested_write", "'reads'"),
    ]:
        run = await runtime.run(flow)
        assert (run.status, run.failure.code) == ("failed", code)
        assert hint in run.failure.message
    assert done == []


async def test_a_plain_step_cannot_lose_a_write_by_never_awaiting_it(runtime):
    @af.tool(effect="write")
    async def pay() -> str:
        return "paid"

    def step():
        return pay()

    run = await runtime.run(flow_of(step, pay))
    assert (run.status, run.outputs) == ("accepted", {"only": "paid"})


async def test_a_write_may_call_a_write_which_gets_its_own_path_and_key(runtime):
    @af.tool(effect="write")
    async def inner(ctx: af.Context) -> str:
        return ctx.idempotency_key

    @af.tool(effect="write")
    async def outer() -> list:
        return [await inner(), af.current().idempotency_key]

    async def step():
        return [*await outer(), await inner(), await inner()]

    run = await runtime.run(flow_of(step, outer, inner))
    assert len(set(run.outputs["only"])) == 4
    assert len({call.path for call in await calls_of(runtime, run)}) == 2


async def test_a_check_cannot_call_a_tool(runtime):
    done = []
    pay = af.tool(effect="write", name="pay")(lambda: done.append(1))
    flow = flow_of(lambda: 1, pay)

    @flow.check
    def sneaky(only) -> bool:
        pay()
        return True

    assert ((await runtime.run(flow)).status, done) == ("non_certifiable", [])


async def test_code_that_outlives_its_step_has_no_authority(runtime):
    done, left = [], []
    pay = af.tool(effect="write", name="pay")(lambda: done.append(1))

    async def step(ctx: af.Context):
        left.extend([ctx, contextvars.copy_context()])

    await runtime.run(flow_of(step, pay))
    ctx, variables = left
    with pytest.raises(af.Refusal) as on_loop:
        await ctx.call(pay)
    with pytest.raises(af.Refusal) as in_thread:
        await anyio.to_thread.run_sync(variables.run, pay)
    assert (on_loop.value.code, in_thread.value.code) == ("token.revoked", "token.revoked")
    assert done == []


async def test_a_steps_own_thread_can_call_its_tools(runtime):
    double = af.tool(effect="read", name="double")(lambda n: n * 2)

    def step():
        results = []
        work = contextvars.copy_context().run, lambda: results.append(double(4))
        thread = threading.Thread(target=work[0], args=work[1:])
        thread.start()
        thread.join()
        return results

    assert (await runtime.run(flow_of(step, double))).outputs == {"only": [8]}


async def test_self_and_unrecorded_arguments_reach_the_tool_but_not_the_record(runtime):
    class Shop:
        def __init__(self):
            self.sold = []

        @af.tool(effect="write", unrecorded=["client"])
        async def sell(self, sku: str, client) -> int:
            self.sold.append((sku, client))
            return len(self.sold)

    shop, client = Shop(), threading.Lock()

    async def step(ctx: af.Context):
        return [
            await shop.sell("a", client),
            await ctx.call(shop.sell, "b", client=client),
            await ctx.call("sell", "c", client),
        ]

    run = await runtime.run(flow_of(step, shop.sell))
    assert run.outputs == {"only": [1, 2, 3]}
    assert shop.sold == [(sku, client) for sku in "abc"]
    assert [c.arguments for c in await calls_of(runtime, run)] == [{"sku": s} for s in "abc"]


async def test_declaring_one_objects_method_grants_no_other_objects(runtime):
    class Account:
        debits = 0

        @af.tool(effect="write")
        async def debit(self) -> None:
            self.debits += 1

    granted, other = Account(), Account()

    async def step():
        await other.debit()

    run = await runtime.run(flow_of(step, granted.debit))
    assert (run.status, other.debits) == ("failed", 0)
    assert run.failure.code == "call.undeclared"


async def test_every_kind_of_parameter_is_bound_as_python_would(runtime):
    @af.tool(effect="read")
    async def search(query, /, limit=10, *rest, exact=False, **filters):
        return [query, limit, rest, exact, filters]

    async def step():
        with pytest.raises(TypeError, match="query"):
            await search()
        return [await search("a"), await search("a", 1, 2, 3, exact=True, z=1, tool="t")]

    run = await runtime.run(flow_of(step, search))
    assert run.outputs["only"] == [
        ["a", 10, (), False, {}],
        ["a", 1, (2, 3), True, {"z": 1, "tool": "t"}],
    ]


async def test_a_keyword_named_like_another_parameter_reaches_kwargs(runtime):
    @af.tool(effect="read")
    async def post(url, /, *args, **fields):
        return [url, args, fields]

    async def step():
        return await post("real", 1, url="field", args="too", fields="three")

    run = await runtime.run(flow_of(step, post))
    assert run.outputs == {
        "only": ["real", (1,), {"url": "field", "args": "too", "fields": "three"}]
    }


async def test_how_arguments_are_spelled_is_no_part_of_a_calls_identity(runtime):
    @af.tool(effect="write")
    async def send(to: str, urgent: bool = False, **headers) -> str:
        return to

    spelled_out = False

    async def step():
        if spelled_out:
            return await send(b=2, a=1, urgent=False, to="x")
        return await send("x", a=1, b=2)

    flow = flow_of(step, send)
    run = await runtime.run(flow)
    spelled_out = True
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_tools_error_reaches_the_step_as_its_own_class_live_and_in_replay(runtime):
    class SoldOut(Exception):
        def __init__(self, sku, *, left):
            super().__init__(f"{sku} is sold out")
            self.left = left

    @af.tool(effect="write", raises=[SoldOut])
    async def buy():
        raise SoldOut("pen", left=0)

    async def step():
        try:
            await buy()
        except SoldOut as error:
            return [str(error), error.left]

    flow = flow_of(step, buy)
    run = await runtime.run(flow)
    assert run.outputs == {"only": ["pen is sold out", 0]}
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"
