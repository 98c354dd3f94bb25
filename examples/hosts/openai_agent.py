"""An agent loop on the `openai` client, with a budget and a replay. Needs the extra `openai`.

python examples/hosts/openai_agent.py                   # against a scripted stand-in
python examples/hosts/openai_agent.py BASE_URL MODEL    # with OPENAI_API_KEY set
"""

import asyncio
import json
import sys

import openai
from stand_in import stand_in

import affidavit as af
from affidavit.integrations.openai import govern

STOCK = {
    "name": "stock",
    "description": "How many of an item the shop has.",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
}


@af.tool(effect="read")
async def stock(item: str) -> int:
    return {"kettle": 12}.get(item, 0)


def shop_assistant(client: openai.AsyncOpenAI, model: str) -> af.Flow:
    flow = af.Flow("shop-assistant", budget=af.Budget(calls=10, tokens=20_000))

    @flow.step(tools=[client, stock])
    async def answer(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        while True:
            reply = await client.chat.completions.create(
                model=model,
                messages=messages,
                tools=[{"type": "function", "function": STOCK}],
                max_completion_tokens=200,
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                count = await stock(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})

    return flow


async def main(base_url: str, model: str, api_key: str | None = None) -> None:
    client = govern(openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    flow = shop_assistant(client, model)
    async with client, af.open_runtime() as runtime:
        run = await runtime.run(flow, {"question": "How many kettles do we have?"})
        print(f"{run.status}: {run.failure.message if run.failure else run.outputs['answer']}")
        print(f"{run.spent.calls} calls, {run.spent.tokens} tokens, ${run.spent.usd}")
        print(f"replay: {(await runtime.replay(run.id, flow)).verdict}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            with stand_in() as url:
                asyncio.run(main(url, "gpt-4o-mini", api_key="unused"))
        case [url, model]:
            asyncio.run(main(url, model))
        case _:
            sys.exit(__doc__)
