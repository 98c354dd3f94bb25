import pytest

import affidavit as af


@pytest.fixture
def anyio_backend():
    """Arbitration is the same pure rule on either loop."""
    return "trio"


class Shop:
    """Flows that price and then pay, with a model to judge them."""

    def __init__(self):
        self.paid, self.asked = [], []

        @af.tool(effect="write")
        async def pay(cents: int) -> str:
            self.paid.append(cents)
            return "receipt"

        @af.tool(effect="model", reserve=af.Cost(tokens=10, usd="0.01"))
        async def model(prompt: str) -> str:
            self.asked.append(prompt)
            return prompt

        self.pay, self.model = pay, model

    def flow(self, **policy):
        flow = af.Flow("shop", version="1", policy=af.Policy(**policy))
        flow.step(lambda: 5, id="price")

        @flow.step(tools=[self.pay])
        async def payment(price: int) -> str:
            return await self.pay(price)

        return flow

    def judge(self, flow, says, name="judge", **options):
        @flow.check(name=name, tools=[self.model], **options)
        async def judge(price: int) -> af.Finding:
            return af.Finding(await self.model(says) == "yes", f"it said {says}")

        return flow

    def check(self, flow, name, verdict, **options):
        def rule(price):
            if isinstance(verdict, Exception):
                raise verdict
            return verdict

        flow.check(rule, name=name, **options)
        return flow


@pytest.fixture
def shop():
    return Shop()
