import pytest

import affidavit as af


@pytest.fixture
def anyio_backend():
    return "trio"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @af.tool(effect="write", approval=lambda cents: cents > 100)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "receipt"

    return pay


@pytest.fixture
def paying(pay):
    def build(**options):
        flow = af.Flow("shop", version="1", **options)

        @flow.step(tools=[pay])
        async def payment(cents: int = 5) -> str:
            return await pay(cents)

        return flow

    return build
