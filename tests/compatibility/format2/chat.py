"""A governed client whose model asks for a function that is no tool. Don't edit it."""

import httpx2
import openai

import affidavit as af
from affidavit.integrations.openai import govern

ASKED = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
REPLY = {
    "model": "gpt-4o-mini",
    "choices": [{"message": {"role": "assistant", "tool_calls": [ASKED]}}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10},
}
transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=REPLY))
http = httpx2.AsyncClient(transport=transport)
client = govern(openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1", http_client=http))
flow = af.Flow("chat")


@flow.step(tools=[client])
async def reply() -> None:
    tools = [{"type": "function", "function": {"name": "add"}}]
    for message in ({"role": "user"}, {"role": "tool", "tool_call_id": "1"}):
        await client.chat.completions.create(
            model="gpt-4o-mini", messages=[message | {"content": "2"}], tools=tools, max_tokens=9
        )
