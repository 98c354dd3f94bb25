"""An agent for the real model. As a script, it is killed after its second reply."""

import os
import signal
import sys

import httpx2
import openai

import affidavit as af
from affidavit.integrations.openai import govern

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This model's own configuration turns sampling off, whatever the temperature.
SAMPLING = {"generation_config": '{"do_sample": true}'}


def storyteller(
    url,
    *,
    turns,
    temperature=0.0,
    budget=None,
    opening="Tell a story.",
    after_turn=lambda turn: None,
):
    """The flow, and a list of the requests that really leave the client."""
    sent = []

    async def note(request):
        sent.append(request)

    http = httpx2.AsyncClient(event_hooks={"request": [note]}, timeout=300)
    client = govern(openai.AsyncOpenAI(base_url=url, api_key="unused", http_client=http))
    flow = af.Flow("story", version="1", budget=budget)

    async def say(messages, *, stream):
        reply = await client.chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=6,
            temperature=temperature,
            stream=stream,
            extra_body=SAMPLING if temperature else None,
        )
        if not stream:
            return reply.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])

    @flow.step(tools=[client])
    async def story():
        lines = []
        for turn in range(turns):
            ask = f"Go on: {lines[-1]}" if lines else opening
            lines.append(await say([{"role": "user", "content": ask}], stream=turn % 2 == 1))
            after_turn(turn)
        return lines

    return flow, sent


def die_after_two(turn):
    if turn == 1:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    url, store = sys.argv[1:]
    af.run(storyteller(url, turns=3, after_turn=die_after_two)[0], store=store, run_id="killed")
