"""A conversation whose every turn gives back what it read."""

import affidavit as af


def chat(**options):
    """A turn reads the `last` items, appends its own, and if told to, then asks a person."""
    flow = af.Flow("chat")

    @flow.step(**options)
    async def turn(
        ctx: af.Context,
        say: list[str],
        last: int | None = None,
        replace: bool = False,
        asks: bool = False,
    ) -> list[str]:
        seen = await ctx.session.items(last=last)
        await ctx.session.append(*say, replace=replace)
        if asks:
            await ctx.ask("Go on?")
        return [item if isinstance(item, str) else item.reason for item in seen]

    return flow


CHAT = chat()


async def say(runtime, *items, session="s", flow=CHAT, run_id=None, mode="live", **inputs):
    inputs = {"say": list(items), "last": None, "replace": False, "asks": False} | inputs
    return await runtime.run(flow, inputs, session=session, run_id=run_id, mode=mode)


async def go_on(runtime, run, flow=CHAT):
    await runtime.answer(run.id, "yes", by="ann")
    return await runtime.resume(run.id, flow)


def seen(run):
    assert "turn" in run.outputs, run.reason
    return run.outputs["turn"]
