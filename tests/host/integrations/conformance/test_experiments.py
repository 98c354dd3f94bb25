"""An experiment through the bare clients and each framework."""

import json

import pytest

import affidavit as af
from tests.host.integrations.clients.provider import Reply
from tests.host.integrations.conformance.agents import EVERY, Setup
from tests.host.integrations.runs import accepted

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.parametrize("way", EVERY, ids=lambda pair: f"{pair[0].__name__}-{pair[1]}"),
]
BUDGET = af.Budget(usd="1")


def refund_of(cents, **more):
    return [Reply(calls=[("refund", {"cents": cents, **more})])]


def support(way, provider, paid, prompt, **options):
    async def refund(cents: int, express: bool = False) -> str:
        """Pay it back."""
        paid.append(cents)
        return "paid"

    listed, run = way[0](Setup(provider.url, way[1], {refund: {"effect": "write"}}, **options))
    flow = af.Flow("support")

    @flow.step(tools=listed)
    async def answer():
        return (await run(prompt))[0]

    return flow


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
async def test_a_new_prompt_is_judged_by_its_writes(runtime, provider, way, streams):
    paid, provider.script = [], refund_of(500)
    old, new = (support(way, provider, paid, text, streams=streams) for text in ("Help", "Hi"))
    source = await accepted(runtime, old)
    for flow, cents, outcome in ((old, 500, "same"), (new, 500, "same"), (new, 900, "changed")):
        provider.script = refund_of(cents)
        report = await runtime.experiment(flow, budget=BUDGET, samples=1)
        assert (report.runs[0].outcome, report.same_requests) == (outcome, flow is old)
        assert report.then.usd == source.spent.usd
        assert report.now.usd == source.spent.usd / (2 if outcome == "changed" else 1)
    assert (report.runs[0].difference.paths, paid) == (("$.cents",), [500])
    assert "paid" in json.dumps(provider.requests[3])


async def test_a_conversation_that_ran_elsewhere_is_judged_too(runtime, provider, way, tmp_path):
    function = {"name": "refund", "arguments": '{"cents": 500}'}
    messages = [
        {"role": "user", "content": "Help"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "on its way"},
        {"role": "assistant", "content": "Done"},
    ]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    await runtime.observe_file(tmp_path / "chat.json")
    flow = support(way, provider, paid := [], "Help")
    for script, paths in (
        (refund_of(500), []),
        (refund_of(900), [("$.cents",)]),
        (refund_of(500, express=True), [("$.express",)]),
    ):
        provider.script = script
        report = await runtime.experiment(flow, budget=BUDGET, samples=1, name="observed")
        assert ([change.paths for change in report.runs[0].changes], paid) == (paths, [])
    assert "on its way" in json.dumps(provider.requests[1])
