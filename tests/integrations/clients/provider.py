"""A loopback stand-in for both providers, which answers from a script and then with `Reply()`."""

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


@dataclass
class Reply:
    words: tuple = ("Hi", " thére")
    status: int = 200
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})
    usage: dict = field(default_factory=dict)
    cut: str | None = None
    """How a stream ends after its first word: "broken", or "clean" as if it were whole."""
    hold: threading.Event | None = None
    """A stream waits for it before its last two events."""


def chat(reply, body):
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, **reply.usage}
    head = {"id": "c1", "created": 1, "model": body["model"]}
    message = {"role": "assistant", "content": "".join(reply.words)}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    deltas = [{"delta": {"role": "assistant"}}, *({"delta": {"content": w}} for w in reply.words)]
    deltas.append({"delta": {}, "finish_reason": "stop"})
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [{"index": 0, **delta}]} for delta in deltas]
    if body.get("stream_options", {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": usage})
    return {**head, "choices": [choice], "usage": usage}, [*events, "[DONE]"], 2


def responses(reply, body):
    content = [{"type": "output_text", "text": "".join(reply.words), "annotations": []}]
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, **reply.usage}
    whole = {"id": "r1", "output": [{"type": "message", "content": content}], "usage": usage}
    events = [{"type": "response.output_text.delta", "delta": word} for word in reply.words]
    return whole, [*events, {"type": "response.completed", "response": whole}], 1


def embeddings(reply, body):
    data = [{"index": 0, "embedding": [0.5, 1.0]}]
    return {"data": data, "usage": {"prompt_tokens": INPUT}}, [], 0


def messages(reply, body):
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, **reply.usage}
    head = {"id": "m1", "type": "message", "role": "assistant", "model": body["model"]}
    start = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}}
            for w in reply.words
        ),
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": OUTPUT},
        },
        {"type": "message_stop"},
    ]
    content = [{"type": "text", "text": "".join(reply.words)}]
    return {**head, "content": content, "usage": usage}, events, 3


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
        whole, events, opening = ENDPOINTS[self.path.rpartition("/")[2]](reply, body)
        if reply.status != 200:
            key = self.headers["x-api-key"] or self.headers["authorization"]
            whole = {"type": "error", "error": {"type": "refused", "message": f"No, {key}"}}
        streams = body.get("stream") and reply.status == 200
        self.send_response(reply.status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        fixed = {"transfer-encoding": "chunked", "connection": "close", "x-request-id": "req-1"}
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
