"""A flow whose values the first release neither masked nor stored as later ones do.

`stored.tar.xz` holds what that release left in an empty folder after `clear_values.make()`. This
module had no `__file__` then, so that no origin names a folder.
"""

from collections import Counter
from ipaddress import IPv4Address
from pathlib import Path

import affidavit as af

TOKEN = "0a1b2c3d" * 4
INPUTS = {"link": f"https://files.example/report?token={TOKEN}"}


@af.tool(effect="read")
async def login() -> list[str]:
    return [f"Bearer {TOKEN}", "postgres://user:password@localhost/app"]


@af.tool(effect="model")
async def talk(prompt: str):
    for word in prompt.split():
        yield f"{word} "


@af.tool(effect="write")
async def send(text: str, via: IPv4Address = IPv4Address("127.0.0.1")) -> str:  # noqa: B008
    with Path("writes.txt").open("a") as file:
        print(text, file=file)
    return text


child = af.Flow("child")


@child.step(tools=[send])
async def forward(link: str) -> str:
    return await send(f"child {link}")


flow = af.Flow("clear")


@flow.step(tools=[login, talk, send])
async def work(link: str, ctx: af.Context) -> list[str]:
    async def tally(counts):
        return await send(f"tally {counts.total()}")

    header, example = await login()
    said = "".join([word async for word in talk(header)])
    await send(header)
    await ctx.map(tally, [Counter("a"), Counter("bb")])
    await ctx.run(child, {"link": link})
    await ctx.ask(f"Send {link}?")
    return [said, example, "mysql://root:password@localhost", await send(link)]


def make():
    with af.open_sync_runtime("store") as runtime:
        for name in ("open", "sealed"):
            assert runtime.run(flow, INPUTS, run_id=name).status == "waiting"
        runtime.answer("sealed", "yes", by="ops")
        assert runtime.resume("sealed", flow).status == "accepted"
