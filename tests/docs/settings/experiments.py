import json
from pathlib import Path

from tests.docs.running import around


@around("chats.jsonl")
async def _(page, block):
    function = {"name": "refund", "arguments": '{"cents": 700}'}
    messages = [
        {"role": "user", "content": "700"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "refunded 700"},
    ]
    Path("chats.jsonl").write_text(json.dumps({"messages": messages}))
    await block()
