import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anyio
import pytest

import affidavit as af
from tests.storage.either import copy_as_if_killed
from tests.waiting import until


class Bank:
    """The outside world: what it was sent, and what it did."""

    def __init__(self):
        self.sent, self.keys, self.paid = [], [], []

    def tool(self, *script, name="pay", **options):
        """A write. Each send takes the next word of `script`, and after the last it succeeds.

        `decline` and `drop` fail before paying, and only the first says so. `lose` fails after
        paying. `stall` never pays or returns, and `hang` pays and never returns.
        """
        script = list(script)

        @af.tool(effect="write", name=name, **options)
        async def pay(cents: int) -> str:
            act = script.pop(0) if script else "succeed"
            key = af.current().idempotency_key
            self.sent.append(cents)
            self.keys.append(key)
            if act == "decline":
                raise af.ToolError("declined")
            if act in ("succeed", "lose", "hang"):
                self.paid.append(cents)
            if act in ("drop", "lose"):
                raise ConnectionError("reset")
            if act in ("stall", "hang"):
                await anyio.sleep_forever()
            return f"paid {cents}"

        return pay

    async def look_up(self, cents):
        return af.Happened(f"found {cents}") if cents in self.paid else af.NotHappened()

    async def receives(self, count):
        await until(lambda: len(self.sent) >= count)


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def flow_of():
    """A flow whose one step is `body`, with the id `work`."""

    def build(body, *tools, name="job", id="work", version=None, **options):
        flow = af.Flow(name, version=version)
        flow.step(body, id=id, tools=tools, **options)
        return flow

    return build


@pytest.fixture
def paying(flow_of):
    """A flow that pays each amount in turn."""

    def build(pay, *amounts, **options):
        async def work(ctx: af.Context):
            return [await ctx.call(pay, cents) for cents in amounts]

        return flow_of(work, pay, **options)

    return build


@pytest.fixture
def reopen(store):
    return partial(
        af.open_runtime, store, divergence_seconds=0.3, grace_seconds=0.2, settle_seconds=0.05
    )


@pytest.fixture
def crash_image(request, store, tmp_path):
    """Copy the open store as a killed process would leave it."""

    def take():
        if not isinstance(store, Path):
            server = request.getfixturevalue("postgres_server")
            copy_as_if_killed(
                store, url := server.url(schemas.enter_context(server.fresh_schema()))
            )
            return url
        # In another process, since opening the database's file here would drop its lock.
        subprocess.run(["cp", "-r", store, tmp_path / "image"], check=True)
        return tmp_path / "image"

    with ExitStack() as schemas:
        yield take


@pytest.fixture
def replays():
    async def check(runtime, run, flow):
        report = await runtime.replay(run.id, flow)
        assert (report.verdict, report.differences) == ("acceptable", ())

    return check


@pytest.fixture
def refused():
    def expect(code):
        return pytest.raises(af.Refusal, check=lambda refusal: refusal.code == code)

    return expect


@pytest.fixture
def carry_on():
    """Grant all that a run waits for, and resume it."""

    async def go(runtime, run, flow):
        assert run.waiting_on, run.reason
        for request in run.waiting_on:
            if request.kind == "question":
                await runtime.answer(run.id, "yes", by="ops", request=request.id)
            else:
                await runtime.approve(run.id, by="ops", request=request.id)
        return await runtime.resume(run.id, flow)

    return go


@pytest.fixture
def copies(runtime, flow_of, carry_on, replays):
    """What a step catches on its first pass, a resume and a replay, when its tool calls `fail`."""

    async def catch(fail, **options):
        caught = []
        act = af.tool(effect="read", name="act", **options)(fail)

        async def work(ctx: af.Context):
            try:
                await ctx.call(act)
            except Exception as error:
                caught.append(error)
            await ctx.ask("Done?")

        flow = flow_of(work, act)
        run = await carry_on(runtime, await runtime.run(flow), flow)
        await replays(runtime, run, flow)
        assert len(caught) == 3
        return caught

    return catch
