"""A step's own cancellation of an idempotent write needs no person while it has tries left."""

import anyio
import pytest

import affidavit as af
from tests.actors.executors.calls.rigs import assert_accepted, assert_replays, flow_of


@pytest.mark.parametrize("hangs", [1, 2, 3])
async def test_it_is_resent_with_its_key(runtime, hangs):
    keys, scopes = [], []

    @af.tool(effect="write", idempotent=True)
    async def pay(ctx: af.Context) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) <= hangs:
            scopes[-1].cancel()
            await anyio.sleep_forever()
        return "paid"

    async def work():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            return await pay()
        return "late"

    flow = flow_of(work, pay)
    run = await runtime.run(flow, {})
    assert keys == keys[:1] * min(hangs + 1, 3)
    if hangs < 3:
        assert_accepted(run, "paid")
        await assert_replays(runtime, run, flow)
    else:
        assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]
