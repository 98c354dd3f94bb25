"""An agent loop on the blocking `anthropic` client, with a budget. Needs the extra `anthropic`.

python examples/hosts/anthropic_agent.py                   # against a scripted stand-in
python examples/hosts/anthropic_agent.py BASE_URL MODEL    # with ANTHROPIC_API_KEY set
"""

import sys

import anthropic
from stand_in import stand_in

import affidavit as af
from affidavit.integrations.anthropic import govern

STOCK = {
    "name": "stock",
    "description": "How many of an item the shop has.",
    "input_schema": {"type": "object", "properties": {"item": {"type": "string"}}},
}


@af.tool(effect="read")
def stock(item: str) -> int:
    return {"kettle": 12}.get(item, 0)


def shop_assistant(client: anthropic.Anthropic, model: str) -> af.Flow:
    flow = af.Flow("shop-assistant", budget=af.Budget(calls=10, usd="0.10"))

    @flow.step(tools=[client, stock])
    def answer(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        while True:
            reply = client.messages.create(
                model=model, messages=messages, tools=[STOCK], max_tokens=200
            )
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": str(stock(**use.input))}
                for use in reply.content
                if use.type == "tool_use"
            ]
            if not results:
                return "".join(block.text for block in reply.content if block.type == "text")
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})

    return flow


def main(base_url: str, model: str, api_key: str | None = None) -> None:
    with govern(anthropic.Anthropic(base_url=base_url, api_key=api_key)) as client:
        run = af.run(shop_assistant(client, model), {"question": "How many kettles do we have?"})
    print(f"{run.status}: {run.failure.message if run.failure else run.outputs['answer']}")
    print(f"{run.spent.calls} calls, {run.spent.tokens} tokens, ${run.spent.usd}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            with stand_in() as url:
                main(url, "claude-haiku-4-5", api_key="unused")
        case [url, model]:
            main(url, model)
        case _:
            sys.exit(__doc__)
