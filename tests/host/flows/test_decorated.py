"""Async functions under decorators whose wrappers are plain functions."""

import asyncio
import functools
import inspect
import threading

import anyio
import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def kept_in_a_variable(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try:
            result = function(*args, **kwargs)
        finally:
            print("called")
        return result

    return wrapper


def with_an_inner_coroutine(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        async def timed():
            return await function(*args, **kwargs)

        return timed()

    return wrapper


def as_a_lambda(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def twice(function):
    return logged(kept_in_a_variable(function))


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def blocking(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


def blocking_if_need_be(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return result

    return wrapper


def blocking_outside_a_loop(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run(function(*args, **kwargs))
        return function(*args, **kwargs)

    return wrapper


def logged_over_blocking(function):
    return logged(blocking(function))


HANDING_ON = [logged, kept_in_a_variable, with_an_inner_coroutine, as_a_lambda, twice, Counted]
RUNNING = [blocking, blocking_if_need_be, blocking_outside_a_loop, logged_over_blocking]


def flow_of(body, *tools):
    flow = af.Flow("decorated")
    flow.step(body, id="work", tools=tools)
    return flow


@pytest.mark.parametrize("decorator", HANDING_ON)
async def test_a_wrapper_that_hands_on_the_coroutine_makes_an_async_tool(runtime, decorator):
    @af.tool(effect="read")
    @decorator
    async def double(number: int) -> int:
        await anyio.sleep(0)
        return 2 * number

    async def work():
        return await double(4)

    assert inspect.iscoroutinefunction(double)
    assert (await runtime.run(flow_of(work, double))).outputs == {"work": 8}


@pytest.mark.parametrize("decorator", RUNNING)
async def test_a_wrapper_that_runs_the_coroutine_makes_a_plain_tool_or_step(runtime, decorator):
    @af.tool(effect="read")
    @decorator
    async def double(number: int) -> int:
        await asyncio.sleep(0)
        return 2 * number

    @decorator
    async def thread():
        return threading.get_ident()

    assert (await runtime.run(flow_of(lambda: double(4), double))).outputs == {"work": 8}
    assert (await runtime.run(flow_of(thread))).outputs["work"] != threading.get_ident()


async def test_a_decorated_async_method_is_an_async_tool(runtime):
    class Shop:
        @af.tool(effect="read")
        @logged
        async def stock(self) -> int:
            return 3

        @logged
        async def __call__(self):
            return await shop.stock()

    shop = Shop()
    assert (await runtime.run(flow_of(shop, shop.stock))).outputs == {"work": 3}


async def test_a_decorated_async_generator_is_a_stream(runtime):
    @af.tool(effect="read")
    @logged
    async def words():
        yield "a"
        yield "b"

    async def work():
        return [word async for word in words()]

    assert (await runtime.run(flow_of(work, words))).outputs == {"work": ["a", "b"]}


@pytest.mark.parametrize(("largest", "status"), [(9, "accepted"), (1, "rejected")])
async def test_decorated_steps_guards_checks_and_mapped_functions_are_awaited(
    runtime, largest, status
):
    flow, checked = af.Flow("decorated"), []

    @af.tool(effect="write")
    async def pay(cents: int) -> int:
        return cents

    @logged
    async def each(cents):
        return await pay(cents)

    @flow.step(tools=[pay])
    @logged
    async def work(ctx: af.Context):
        return await ctx.map(each, [1, 2])

    @flow.guard(tools=[pay])
    @logged
    async def small(call, earlier):
        return call.arguments["cents"] <= largest

    @flow.check
    @logged
    async def all_paid(work):
        checked.append(work)
        return True

    run = await runtime.run(flow)
    assert (run.status, checked) == (status, [[1, 2]] if status == "accepted" else [])


def test_a_decorator_leaves_the_fingerprint_as_it_is():
    async def lookup() -> int:
        return 7

    async def work():
        return 1

    plans = [
        flow_of(decorator(work), af.tool(effect="read")(decorator(lookup))).program().plan
        for decorator in (lambda function: function, logged, blocking)
    ]
    assert plans[0] == plans[1] == plans[2]


def test_a_wrapper_whose_source_cannot_be_read_stays_plain():
    scope = {"functools": functools}
    exec(inspect.getsource(logged), scope)

    async def lookup(): ...

    assert not inspect.iscoroutinefunction(af.tool(effect="read")(scope["logged"](lookup)))
