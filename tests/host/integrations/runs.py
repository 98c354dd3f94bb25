"""What the tests of both frameworks ask of a run."""


async def calls_of(runtime, run):
    return [call for step in (await runtime.trace(run.id)).steps for call in step.calls]


async def accepted(runtime, flow):
    run = await runtime.run(flow)
    assert run.status == "accepted", run.failure or run.reason
    return run


async def assert_replays(runtime, run, flow):
    report = await runtime.replay(run.id, flow)
    assert (report.verdict, list(report.differences)) == ("acceptable", [])
