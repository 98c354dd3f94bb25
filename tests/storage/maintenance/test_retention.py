"""What an erased run leaves for a later one."""

import pytest

import affidavit as af

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


async def test_an_erased_runs_id_neither_runs_again_nor_lends_its_results(runtime):
    flow, paid = af.Flow("paying"), []

    @af.tool(effect="write")
    async def pay(to: str) -> str:
        paid.append(to)
        return f"receipt {len(paid)}"

    @flow.step(tools=[pay])
    async def payment(to: str) -> str:
        return await pay(to)

    first = await runtime.run(flow, {"to": "ann"}, run_id="order-1")
    await runtime.erase(run_id="order-1", by="ops")

    again = await runtime.run(flow, {"to": "ann"}, run_id="order-1")
    assert (again.ended_at, again.outputs) == (first.ended_at, {"payment": af.Withheld("erased")})
    with pytest.raises(af.Refusal) as refused:
        await runtime.run(flow, {"to": "bo"}, run_id="order-1")
    assert (refused.value.code, paid) == ("run.conflict", ["ann"])

    new = await runtime.run(flow, {"to": "ann"}, run_id="order-2")
    assert (new.outputs, paid) == ({"payment": "receipt 2"}, ["ann", "ann"])
    assert (await runtime.audit()).ok
