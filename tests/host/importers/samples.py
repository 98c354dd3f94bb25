"""Small traces and transcripts, written the way exporters and SDKs write them."""

import json

TRACE = "ab" * 16
START_NS = 1_700_000_000 * 10**9


def span(number, parent=None, *, name="span", at=None, error=None, trace=TRACE, **attributes):
    """Attribute names are spelled with `__` for a dot."""
    start = START_NS + (number if at is None else at) * 10**9
    return {
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(start + 5 * 10**8),
        "status": {"code": 2, "message": error} if error else {},
        "attributes": [
            {"key": key.replace("__", "."), "value": _any_value(value)}
            for key, value in attributes.items()
        ],
    }


def _any_value(value):
    if isinstance(value, dict):
        return value
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def usage(tokens):
    if tokens is None:
        return {}
    return {"gen_ai__usage__input_tokens": tokens[0], "gen_ai__usage__output_tokens": tokens[1]}


def agent(number, parent=None, tokens=None, called="helper", **more):
    more |= {"gen_ai__operation__name": "invoke_agent", "gen_ai__agent__name": called}
    return span(number, parent, **usage(tokens), **more)


def chat(number, parent=None, tokens=None, **more):
    return span(number, parent, gen_ai__operation__name="chat", **usage(tokens), **more)


def tool(number, parent=None, called="refund", arguments='{"cents": 5}', result="done", **more):
    given = {"gen_ai__tool__call__arguments": arguments, "gen_ai__tool__call__result": result}
    more |= {name: value for name, value in given.items() if value is not None}
    more |= {"gen_ai__operation__name": "execute_tool", "gen_ai__tool__name": called}
    return span(number, parent, **more)


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def asks(*calls):
    """An OpenAI assistant message, from (id, name, arguments)."""
    wanted = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        for key, name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "tool_calls": wanted}


def replies(key, content):
    return {"role": "tool", "tool_call_id": key, "content": content}


def openai_refund(said):
    return [
        {"role": "system", "content": "Ask first."},
        {"role": "user", "content": said},
        asks(("c1", "refund", '{"cents": 5}')),
        replies("c1", "done"),
        {"role": "assistant", "content": "Refunded."},
    ]


def anthropic_refund(said):
    use = {"type": "tool_use", "id": "t1", "name": "refund", "input": {"cents": 5}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "done"}
    return {
        "system": "Ask first.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": said}]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": [{"type": "text", "text": "Refunded."}]},
        ],
    }


def saved(folder, *documents, name="work.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))
    return path


def function_call(key, name, arguments):
    return {"type": "function_call", "call_id": key, "name": name, "arguments": arguments}


def output_text(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content}


def responses_refund(said):
    return [
        {"role": "developer", "content": "Ask first."},
        {"role": "user", "content": [{"type": "input_text", "text": said}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        function_call("c1", "refund", '{"cents": 5}'),
        {"type": "function_call_output", "call_id": "c1", "output": "done"},
        output_text("Refunded."),
    ]


def tool_use(key, name, **arguments):
    return {"type": "tool_use", "id": key, "name": name, "input": arguments}


def claude_says(key, block, tokens=(100, 9), **line):
    """A line of Claude Code's log, which holds one block of a reply."""
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    message = {"id": key, "role": "assistant", "content": [block], "usage": usage}
    return {"type": "assistant", "message": message, **line}


def claude_hears(content, **line):
    return {"type": "user", "message": {"role": "user", "content": content}, **line}


def claude_result(key, content, **line):
    return claude_hears([{"type": "tool_result", "tool_use_id": key, "content": content}], **line)


def claude_refund(said):
    return [
        {"type": "queue-operation", "operation": "enqueue", "content": said},
        claude_hears("Ask first.", isMeta=True),
        claude_hears(said, uuid="u1", timestamp="2026-01-01T00:00:00.000Z"),
        claude_says("m1", "One moment.", (100, 1)),
        claude_says("m1", tool_use("t1", "refund", cents=5)),
        claude_result("t1", "done", toolUseResult={"stdout": "done"}),
        claude_says("m2", "Refunded.", (200, 3)),
    ]


def codex_item(item):
    return {"type": "response_item", "payload": item}


def codex_event(kind, **fields):
    return {"type": "event_msg", "payload": {"type": kind, **fields}}


def codex_tokens(last, total):
    info = {
        "last_token_usage": {"total_tokens": last},
        "total_token_usage": {"total_tokens": total},
    }
    return codex_event("token_count", info=info)


def codex_refund(said):
    items = list(map(codex_item, responses_refund(said)))
    return [
        {"type": "session_meta", "payload": {"id": "s1", "source": "cli"}},
        *items[:2],
        codex_event("user_message", message=said),
        codex_event("token_count", info=None),
        *items[2:5],
        codex_event("item_completed", item={"type": "McpToolCall", "id": "c1", "tool": "refund"}),
        codex_tokens(109, 109),
        codex_tokens(109, 109),
        items[5],
        codex_tokens(203, 312),
    ]


def tools_in(observation):
    return [call.tool for call in observation.steps[0].calls]


def tokens_in(observation):
    return [call.cost.tokens for call in observation.steps[0].calls if call.cost]
