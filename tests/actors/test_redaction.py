"""What the executors' vault learns is masked by the other actors and the host from then on."""

import itertools
import threading

import anyio
import pytest

import affidavit as af
from tests.waiting import until, until_run

pytestmark = pytest.mark.anyio


async def test_a_value_is_masked_everywhere_from_the_moment_that_a_tool_has_it(store):
    numbers, leaked = itertools.count(), []
    checking, has_value, finish = anyio.Event(), anyio.Event(), anyio.Event()

    @af.tool(effect="read")
    async def log_in(token: str) -> None:
        leaked.append(token)
        has_value.set()
        await finish.wait()

    user = af.Flow("user")

    @user.step(tools=[log_in])
    async def use() -> None:
        await log_in(af.Secret("TOKEN"))

    bystander = af.Flow("bystander")
    bystander.step(lambda text="": text, id="echo")

    @bystander.check
    async def tattles(echo) -> af.Finding:
        checking.set()
        await has_value.wait()
        return af.Finding(True, f"saw {leaked[0]}")

    def rotating(name):
        return f"new-at-each-look-up-{next(numbers)}"

    async with af.open_runtime(store, secrets=rotating) as runtime:
        early = await runtime.start(bystander)
        await checking.wait()
        using = await runtime.start(user)
        await has_value.wait()
        with pytest.raises(af.Refusal, match="A secret"):
            await runtime.run(bystander, run_id=leaked[0])
        late = await runtime.run(bystander, {"text": leaked[0]})
        early = await runtime.wait(early.id)
        finish.set()
        assert (await runtime.wait(using.id)).status == "accepted"
    assert late.outputs["echo"] == "[redacted:TOKEN]"
    assert [found.reason for found in early.findings if found.rule == "tattles"] == [
        "saw [redacted:TOKEN]"
    ]


async def test_a_call_that_is_sent_again_gets_the_secret_that_its_record_names(store):
    got, names = [], iter(["FIRST", "SECOND"])

    @af.tool(effect="write", approval=True, identity=lambda order: order)
    async def pay(order: int, token: str) -> None:
        got.append(token)

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def step() -> None:
        await pay(1, af.Secret(next(names)))

    secrets = {"FIRST": "the-first-value", "SECOND": "the-second-value"}
    async with af.open_runtime(store, secrets=secrets) as runtime:
        run = await runtime.run(flow)
        await runtime.approve(run.id, by="ops")
        assert (await runtime.resume(run.id, flow)).status == "accepted"
    assert got == ["the-first-value"]


async def test_a_secret_that_is_out_of_reach_at_the_send_fails_only_that_call(store, flow_of):
    got, is_granted = [], []

    def look_up(name):
        if is_granted:
            raise ConnectionError("the vault is away")
        return "the-value-of-it"

    @af.tool(effect="write")
    async def pay(token: str) -> None:
        got.append(token)

    async def work() -> str:
        try:
            await pay(af.Secret("TOKEN"))
        except af.ToolError as error:
            return str(error)

    flow = flow_of(work, pay)
    flow.guard(lambda call, calls: is_granted.append(1) is None, name="any", tools=[pay])
    async with af.open_runtime(store, secrets=look_up) as runtime:
        run = await runtime.run(flow)
    assert (run.outputs["work"], got) == ("ConnectionError: the vault is away", [])


async def test_a_result_that_comes_after_its_pass_has_ended_warns_of_its_secret(store, flow_of):
    lands = threading.Event()

    @af.tool(effect="write")
    def pay(token: str) -> str:
        began.append(1)
        lands.wait()
        return f"paid with {token}"

    began, flow = [], flow_of(lambda: pay(af.Secret("TOKEN")), pay)
    secrets = {"TOKEN": "the-value-of-it"}
    async with af.open_runtime(store, secrets=secrets, grace_seconds=0) as runtime:
        run = await runtime.start(flow)
        await until(lambda: began)
        run = await runtime.cancel(run.id)
        lands.set()
        assert run.status == "waiting"
        run = await until_run(runtime, run.id, lambda run: run.status == "cancelled")
    assert ["redacted from a result of pay" in str(each) for each in run.warnings] == [True]
