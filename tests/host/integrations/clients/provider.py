"""A loopback stand-in for both providers, which answers from a script and then with `Reply()`."""

import itertools
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai

from affidavit.integrations import anthropic as governed_anthropic
from affidavit.integrations import openai as governed_openai

KEY = "pw-0f3a9c1d7e5b42a8"
INPUT, OUTPUT = 20, 5
ASK = [{"role": "user", "content": "Hello"}]
NUMBERS = itertools.count()


@dataclass
class Reply:
    words: tuple = ("Hi", " thére")
    status: int = 200
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})
    usage: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    """Others of the reply's own, such as `service_tier`."""
    calls: tuple = ()
    """The tools that it asks for in place of words, each a name and its arguments."""
    cut: str | None = None
    """How a stream ends after its first word: "broken", or "clean" as if it were whole."""
    hold: threading.Event | None = None
    """A stream waits for it before its last two events."""


def new_id(prefix):
    return f"{prefix}_{next(NUMBERS):06}"


def chat(reply, body):
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, **reply.usage}
    usage = {"total_tokens": total(usage, "prompt_tokens", "completion_tokens"), **usage}
    head = {"id": new_id("chat"), "created": next(NUMBERS), "model": body["model"], **reply.fields}
    message = {"role": "assistant", "content": "".join(reply.words)}
    deltas = [{"role": "assistant"}, *({"content": word} for word in reply.words)]
    if reply.calls:
        functions = [{"name": name, "arguments": json.dumps(given)} for name, given in reply.calls]
        calls = [{"id": new_id("call"), "type": "function", "function": f} for f in functions]
        message |= {"content": None, "tool_calls": calls}
        deltas[1:] = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls)]
    ending = {"index": 0, "finish_reason": "tool_calls" if reply.calls else "stop"}
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({**chunk, "choices": [{**ending, "delta": {}}]})
    if body.get("stream_options", {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": usage})
    whole = {"object": "chat.completion", "choices": [{**ending, "message": message}]}
    return {**head, **whole, "usage": usage}, [*events, "[DONE]"], 2


def total(usage, *keys):
    return sum(usage[key] or 0 for key in keys)


def responses(reply, body):
    usage = {
        "input_tokens": INPUT,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": OUTPUT,
        "output_tokens_details": {"reasoning_tokens": 0},
        **reply.usage,
    }
    usage = {"total_tokens": total(usage, "input_tokens", "output_tokens"), **usage}
    text = {"type": "output_text", "text": "".join(reply.words), "annotations": []}
    items = [
        {"type": "function_call", "call_id": new_id("call"), "name": n, "arguments": json.dumps(a)}
        for n, a in reply.calls
    ] or [{"type": "message", "role": "assistant", "content": [text]}]
    items = [{"id": new_id("item"), "status": "completed", **item} for item in items]
    head = {"id": new_id("resp"), "object": "response", "created_at": next(NUMBERS)}
    head |= {
        "model": body["model"],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    whole = {**head, "status": "completed", "output": items, "usage": usage, **reply.fields}
    events = [{"type": "created", "response": {**head, "status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        empty = {"arguments": ""} if reply.calls else {"content": []}
        events.append({"type": "output_item.added", **at, "item": item | empty})
        if reply.calls:
            events.append(
                {"type": "function_call_arguments.delta", **at, "delta": item["arguments"]}
            )
        else:
            at |= {"content_index": 0, "logprobs": []}
            events.append({"type": "content_part.added", **at, "part": text | {"text": ""}})
            events += [{"type": "output_text.delta", **at, "delta": w} for w in reply.words]
        events.append({"type": "output_item.done", **at, "item": item})
    events.append({"type": "completed", "response": whole})
    named = [
        {**e, "type": f"response.{e['type']}", "sequence_number": n} for n, e in enumerate(events)
    ]
    return whole, named, 4


def embeddings(reply, body):
    data = [{"index": 0, "embedding": [0.5, 1.0]}]
    return {"data": data, "usage": {"prompt_tokens": INPUT}}, [], 0


def messages(reply, body):
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, **reply.usage}
    head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": body["model"]}
    content = [
        {"type": "tool_use", "id": new_id("toolu"), "name": name, "input": given}
        for name, given in reply.calls
    ] or [{"type": "text", "text": "".join(reply.words)}]
    start = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": start}]
    for index, block in enumerate(content):
        empty = {"input": {}} if reply.calls else {"text": ""}
        deltas = [{"type": "text_delta", "text": word} for word in reply.words]
        if reply.calls:
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"stop_reason": "tool_use" if reply.calls else "end_turn"}
    events += [
        {
            "type": "message_delta",
            "delta": ending,
            "usage": {"output_tokens": usage["output_tokens"]},
        },
        {"type": "message_stop"},
    ]
    return {**head, "content": content, **ending, "usage": usage}, events, 3


ENDPOINTS = {
    "completions": chat,
    "responses": responses,
    "embeddings": embeddings,
    "messages": messages,
    "count_tokens": lambda *_: ({"input_tokens": INPUT}, [], 0),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        reply = self.server.script.pop(0) if self.server.script else Reply()
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        whole, events, opening = ENDPOINTS[endpoint](reply, body)
        if reply.status != 200:
            key = self.headers["x-api-key"] or self.headers["authorization"]
            whole = {"type": "error", "error": {"type": "refused", "message": f"No, {key}"}}
        streams = body.get("stream") and reply.status == 200
        self.send_response(reply.status)
        fixed = {"transfer-encoding": "chunked", "connection": "close", "x-request-id": "req-1"}
        fixed["content-type"] = "text/event-stream" if streams else "application/json"
        for name, value in {**fixed, "set-cookie": f"login={KEY}", **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if streams:
            self.stream(reply, events[:opening], events[opening:])
        else:
            self.chunk(json.dumps(whole))
        if reply.cut != "broken":
            self.chunk("")

    def stream(self, reply, opening, rest):
        self.events(opening)
        if reply.cut:
            return
        self.events(rest[:-2])
        if reply.hold:
            reply.hold.wait(30)
        self.events(rest[-2:])

    def events(self, events):
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.chunk(f"{name}data: {data}\n\n")

    def chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.headers = [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_):
        """Clients hang up in mid-stream on purpose."""

    def openai(self, cls=openai.AsyncOpenAI, *, prices=None, api_key=KEY, **options):
        client = cls(base_url=f"{self.url}/v1", api_key=api_key, **options)
        return governed_openai.govern(client, prices=prices)

    def anthropic(self, cls=anthropic.AsyncAnthropic, *, prices=None, api_key=KEY, **options):
        client = cls(base_url=self.url, api_key=api_key, **options)
        return governed_anthropic.govern(client, prices=prices)


@contextmanager
def serving():
    with Provider() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
