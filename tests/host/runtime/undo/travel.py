"""A travel agent's three writes, and the outside world that they change."""

import anyio

import affidavit as af

ALL = ["seat", "room", "car"]
BACKWARDS = ["-car", "-room", "-seat"]


class Travel:
    """`held` is what is booked now, and `log` each booking and release in turn."""

    def __init__(self, book=None, release=None, pause=anyio.lowlevel.checkpoint):
        self.held, self.log, self.keys, self.broken = [], [], [], set()
        self.pause = pause

        @af.tool(effect="write", name="release", **release or {})
        async def release_(what: str, result: str) -> None:
            if f"-{what}" in self.broken:
                raise af.ToolError("the desk is closed")
            await self.pause()
            assert result == f"ref-{what}"
            self.held.remove(what)
            self.log.append(f"-{what}")

        @af.tool(effect="write", name="book", undo=release_, **book or {})
        async def book_(ctx: af.Context, what: str) -> str:
            if what in self.broken:
                raise af.ToolError("sold out")
            await self.pause()
            self.held.append(what)
            self.log.append(what)
            self.keys.append(ctx.idempotency_key)
            return f"ref-{what}"

        self.book, self.release = book_, release_

    def reset(self):
        self.held.clear()
        self.log.clear()

    def flow(self, then=None, *, name="trip", things=ALL, step=None, **options):
        """Books each of `things`, and then awaits `then(ctx)`."""
        flow = af.Flow(name, version="1", **options)

        @flow.step(**{"tools": [self.book]} | (step or {}))
        async def trip(ctx: af.Context) -> str:
            for what in things:
                await self.book(what)
            if then is not None:
                await then(ctx)
            return "booked"

        return flow


async def fail(ctx):
    raise ValueError("no payment")


async def ask(ctx):
    await ctx.ask("Go on?")


async def ask_and_fail(ctx):
    await ask(ctx)
    await fail(ctx)
