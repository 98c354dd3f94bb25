"""What comes out of a run that wasn't live never looks as if it had been."""

import pytest

import affidavit as af

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        "options",
        [{"mode": "dry-run"}, {"mode": "unsafe", "reason": "drill", "drops": ["approvals"]}],
        ids=["dry-run", "unsafe"],
    ),
]


async def test_no_reader_sees_its_child_as_accepted(runtime, paying, pay, options):
    parent = af.Flow("parent")

    @parent.step(tools=[pay])
    async def delegate(ctx: af.Context) -> str:
        return (await ctx.run(paying(), {"cents": 500})).id

    run = await runtime.run(parent, **options)
    child = await runtime.get(run.outputs["delegate"])
    assert (child.mode, child.status) == (options["mode"], "non_certifiable")
    assert child.warnings[0] == run.warnings[0]


async def test_a_live_run_that_takes_its_artifact_says_so(runtime, paying, options):
    source = await runtime.run(paying(), **options)
    flow = af.Flow("filing")
    flow.step(lambda receipt: len(receipt), id="filed")
    run = await runtime.run(flow, {"receipt": await runtime.artifact(f"{source.id}~payment")})
    assert any(options["mode"] in warning for warning in run.warnings)
