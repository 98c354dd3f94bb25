"""Flows that park, for the tests of waking, listing and announcing them."""

import affidavit as af


def payment(paid, name="payment"):
    @af.tool(effect="write", approval=True)
    async def pay(cents: int) -> int:
        paid.append(cents)
        return cents

    flow = af.Flow(name)

    @flow.step(tools=[pay])
    async def settle(cents: int) -> int:
        return await pay(cents)

    return flow


def interview():
    flow = af.Flow("interview")

    @flow.step
    async def talk(ctx: af.Context) -> list[str]:
        return [await ctx.ask("Name?"), await ctx.ask("City?")]

    return flow


async def approved(runtime, flow, cents, **options):
    run = await runtime.run(flow, {"cents": cents}, **options)
    return await runtime.approve(run.id, by="ops", **options)
