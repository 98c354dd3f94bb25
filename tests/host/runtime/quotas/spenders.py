"""Flows that spend, and what their tools really did."""

from decimal import Decimal

import anyio

import affidavit as af


class Model:
    """Each call reserves a dollar, and costs the cents that it is given."""

    def __init__(self):
        self.sent, self.go_on = [], None

        @af.tool(effect="model", reserve=af.Cost(usd="1", tokens=100), cost=self._cost)
        async def ask(cents: int) -> int:
            self.sent.append(cents)
            if self.go_on is not None:
                await self.go_on.wait()
            return cents

        self.ask = ask
        self.flow = calling(ask)

    @staticmethod
    def _cost(cents):
        return af.Cost(usd=Decimal(cents) / 100, tokens=cents)

    def hold(self):
        self.go_on = anyio.Event()


def calling(tool, name="spender"):
    flow = af.Flow(name)

    @flow.step(tools=[tool])
    async def spend(cents: int = 100, times: int = 1) -> int:
        return sum([await tool(cents) for _ in range(times)])

    return flow


async def use_of(runtime, name, **labels):
    [report] = [each for each in await runtime.quotas(labels=labels) if each.quota.name == name]
    return report.use[0]


async def kinds_of(runtime, run_id):
    rows = await runtime.sql(f"SELECT kind FROM events WHERE run_id = '{run_id}' ORDER BY seq")
    return [kind for (kind,) in rows.rows]
