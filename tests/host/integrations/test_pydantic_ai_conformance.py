"""pydantic-ai's own suite for durable engines, with a real close and resume as the recovery."""

import asyncio
from functools import partial
from itertools import count

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import affidavit as af
from affidavit.integrations.frameworks import calls as tool_calls
from affidavit.integrations.meter.calls import ModelCalls
from affidavit.integrations.pydantic_ai import Governance


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Engine:
    """A step that runs the agent and then asks a question, so that resuming runs it all again."""

    name = "Affidavit"

    def __init__(self, store, monkeypatch):
        self.store, self.monkeypatch = store, monkeypatch

    def durability(self):
        self.governance = Governance()
        return self.governance

    async def run(self, agent, prompt):
        self.flow = af.Flow("suite")

        @self.flow.step(tools=[self.governance])
        async def step(ctx: af.Context):
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            await ctx.ask("Finish?")

        async with af.open_runtime(self.store) as runtime:
            self.output = AssertionError("the agent did not finish")
            return await self.report(runtime, await runtime.run(self.flow))

    async def recover(self, run, *, after=None):
        run_id = run.id if after is None else await self.interrupted_after(after)
        async with af.open_runtime(self.store) as runtime:
            if after is None:
                await runtime.answer(run_id, "yes", by="suite")
            self.output = AssertionError("the agent did not finish")
            resumed = await runtime.resume(run_id, self.flow)
            assert resumed.status == ("accepted" if after is None else "waiting"), resumed.reason
            return await self.report(runtime, resumed)

    async def interrupted_after(self, calls):
        """A record can't be cut, so this makes another run and closes the runtime at that point."""
        made, reached = count(), asyncio.Event()
        streamed = ModelCalls.streamed

        async def gate():
            if next(made) >= calls:
                reached.set()
                await asyncio.Event().wait()

        async def gated_call(call, *args):
            await gate()
            return await call(*args)

        async def gated_stream(*args):
            await gate()
            async for chunk in streamed(*args):
                yield chunk

        with self.monkeypatch.context() as patch:
            patch.setattr(tool_calls, "call_async", partial(gated_call, tool_calls.call_async))
            whole = ModelCalls.whole
            patch.setattr(ModelCalls, "whole", lambda *args: gated_call(whole, *args))
            patch.setattr(ModelCalls, "streamed", gated_stream)
            async with af.open_runtime(self.store) as runtime:
                run = await runtime.start(self.flow)
                await reached.wait()
                assert len((await self.report(runtime, run)).units) == calls
        return run.id

    async def report(self, runtime, run):
        [step] = (await runtime.trace(run.id)).steps
        calls = [call for call in step.calls if call.effect != "wait"]
        assert all(call.tries == 1 for call in calls)
        return EngineRun(
            run.id,
            self.output,
            units=[call.tool for call in calls if call.status == "returned"],
            failed=[call.tool for call in calls if call.status != "returned"],
        )


class TestAffidavit(DurableEngineSuite):
    @pytest.fixture
    def engine(self, store, monkeypatch):
        return Engine(store, monkeypatch)
