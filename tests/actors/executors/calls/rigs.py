"""One-step flows, and a bank whose payments end when the test lets them."""

import anyio

import affidavit as af


def flow_of(body, *tools, budget=None, version=None, **options):
    flow = af.Flow("job", budget=budget, version=version)
    flow.step(body, id="work", tools=tools, **options)
    return flow


async def calls_of(runtime, run):
    return [call for step in (await runtime.trace(run.id)).steps for call in step.calls]


async def answered(runtime, run, flow):
    """Say yes to the run's one open request, and resume it."""
    assert len(run.waiting_on) == 1, run.reason
    [request] = run.waiting_on
    if request.kind == "question":
        await runtime.answer(run.id, "yes", by="ops", request=request.id)
    else:
        await runtime.approve(run.id, by="ops", request=request.id)
    return await runtime.resume(run.id, flow)


def assert_accepted(run, output):
    assert run.status == "accepted", run.reason
    assert run.outputs["work"] == output, run.outputs


async def assert_replays(runtime, run, flow):
    report = await runtime.replay(run.id, flow)
    assert (report.verdict, report.differences) == ("acceptable", ()), report


def assert_diverged(run):
    assert (run.status, run.failure and run.failure.code) == ("interrupted", "resume.diverged"), run


class Bank:
    """Its payments land at once, but don't return until `release` is set."""

    def __init__(self):
        self.paid = []
        self.reached, self.release = anyio.Event(), anyio.Event()

    def tool(self, **options):
        @af.tool(effect="write", **options)
        async def pay(cents: int) -> str:
            self.paid.append(cents)
            receipt = f"receipt {len(self.paid)}"
            self.reached.set()
            await self.release.wait()
            return receipt

        return pay
