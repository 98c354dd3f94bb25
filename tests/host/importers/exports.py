"""One refund, as Langfuse, LangSmith and the AI SDK record it, and ways to read the result."""

import json

import affidavit as af
from tests.host.importers.samples import otlp, saved, span

ARGUMENTS = {"order": "7", "cents": 90_000}
ASKED = {"name": "refund", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}
PAID = {"type": "tool", "name": "refund", "content": "paid", "tool_call_id": "c1"}
REFUND = [("model", 15), ("refund", ARGUMENTS, "paid"), ("model", 25)]


def read_one(folder, *documents):
    [observation] = af.read_observations(saved(folder, *documents))
    return observation


def calls_of(observation):
    return [call for step in observation.steps for call in step.calls]


def outline(observation):
    return [
        (call.tool, call.cost and call.cost.tokens)
        if call.tool == "model"
        else (call.tool, call.arguments, call.result)
        for call in calls_of(observation)
    ]


def langfuse_rows(trace="t1"):
    def row(number, kind, name, given, output, tokens=None):
        return {
            "id": f"o{number}",
            "traceId": trace,
            "parentObservationId": None if number == 1 else "o1",
            "type": kind,
            "name": name,
            "startTime": f"2025-03-01T10:00:0{number}.000Z",
            "endTime": f"2025-03-01T10:00:0{number}.500Z",
            "level": "DEFAULT",
            "statusMessage": None,
            "model": tokens and "small",
            "usageDetails": {"input": tokens - 5, "output": 5, "total": tokens} if tokens else {},
            "metadata": {"scope": {"name": "langfuse-sdk"}},
            "input": given,
            "output": output,
        }

    prompt = [{"role": "user", "content": "Refund order 7."}]
    asks = {"role": "assistant", "content": "", "tool_calls": [ASKED]}
    history = [*prompt, asks, {"role": "tool", "content": "paid", "tool_call_id": "c1"}]
    return [
        row(1, "AGENT", "support", {"args": [], "kwargs": {}}, "Refunded."),
        row(2, "GENERATION", "chat", prompt, asks, 15),
        row(3, "TOOL", "refund", ARGUMENTS, PAID),
        row(4, "GENERATION", "chat", history, {"role": "assistant", "content": "Refunded."}, 25),
    ]


def langfuse_download(rows):
    trace = {"id": "t1", "timestamp": "2025-03-01T10:00:00.000Z", "input": None, "output": None}
    return {"trace": trace, "observations": rows}


def serialised(kind, **fields):
    path = ["langchain", "schema", "messages", kind]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": fields}


def langsmith_runs():
    def run(number, kind, name, inputs, outputs, tokens=0):
        return {
            "id": f"r{number}",
            "trace_id": "r1",
            "parent_run_id": None if number == 1 else "r1",
            "run_type": kind,
            "name": name,
            "start_time": f"2025-03-01T10:00:0{number}.000000",
            "end_time": f"2025-03-01T10:00:0{number}.500000",
            "status": "success",
            "error": None,
            "extra": {"metadata": {"ls_model_name": "small"} if kind == "llm" else {}},
            "total_tokens": tokens,
            "child_run_ids": None,
            "messages": None,
            "inputs": inputs,
            "outputs": outputs,
        }

    def chat(number, messages, answer, tokens):
        outputs = {"generations": [[{"text": "", "type": "ChatGeneration", "message": answer}]]}
        return run(number, "llm", "ChatOpenAI", {"messages": [messages]}, outputs, tokens)

    function = {"name": "refund", "arguments": json.dumps(ARGUMENTS)}
    raw = {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    said = serialised("HumanMessage", content="Refund order 7.", type="human")
    asks = serialised("AIMessage", content="", additional_kwargs=raw, tool_calls=[ASKED])
    history = [said, asks, serialised("ToolMessage", **PAID)]
    return [
        run(1, "chain", "support", {"question": "Refund order 7."}, {"output": "Refunded."}, 40),
        chat(2, [said], asks, 15),
        run(3, "tool", "refund", ARGUMENTS, {"output": PAID}),
        chat(4, history, serialised("AIMessageChunk", content="Refunded."), 25),
    ]


def vercel(outer="generateText", inner="doGenerate", key="input", counts=("input", "output")):
    def operation(number, name, tokens=None, **attributes):
        attributes |= {"ai.operationId": name, "ai.telemetry.functionId": "support"}
        if tokens:
            attributes["ai.model.id"] = "small"
            attributes[f"ai.usage.{counts[0]}Tokens"] = tokens - 5
            attributes[f"ai.usage.{counts[1]}Tokens"] = 5
        return span(number, int(number > 1), name=name, **attributes)

    asked = {"toolCallId": "c1", "toolName": "refund", key: json.dumps(ARGUMENTS)}
    prompt = json.dumps([{"role": "user", "content": [{"type": "text", "text": "Refund."}]}])
    step = {"name": f"ai.{outer}.{inner}", "ai.prompt.messages": prompt}
    call = {"name": "refund", "id": "c1", "args": json.dumps(ARGUMENTS), "result": '"paid"'}
    return otlp(
        operation(1, f"ai.{outer}", 40, ai__response__text="Refunded."),
        operation(2, tokens=15, **step, ai__response__toolCalls=json.dumps([asked])),
        operation(3, "ai.toolCall", **{f"ai.toolCall.{k}": v for k, v in call.items()}),
        operation(4, tokens=25, **step, ai__response__text="Refunded."),
    )


def with_events(fields, *events):
    """Each event is a name and its attributes, of which objects and lists are written as JSON."""

    def pairs(attributes):
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in attributes.items()}
        return [{"key": key, "value": {"stringValue": text}} for key, text in texts.items()]

    return {**fields, "events": [{"name": n, "attributes": pairs(a)} for n, a in events]}
