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
