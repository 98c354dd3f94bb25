"""A loopback stand-in for OpenAI's two APIs, which draws new ids for each reply."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

INPUT, OUTPUT = 20, 5


def asks(name, **arguments):
    """A turn that asks for a tool. Add turns together for parallel calls."""
    return [(name, json.dumps(arguments))]


def _id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:8]}"


def response(turn, model):
    if isinstance(turn, str):
        text = {"type": "output_text", "text": turn, "annotations": []}
        message = {"type": "message", "role": "assistant", "status": "completed"}
        output = [{**message, "id": _id("msg"), "content": [text]}]
    else:
        output = [
            {"type": "function_call", "id": _id("fc"), "call_id": _id("call")}
            | {"name": name, "arguments": arguments}
            for name, arguments in turn
        ]
    usage = {
        "input_tokens": INPUT,
        "output_tokens": OUTPUT,
        "total_tokens": INPUT + OUTPUT,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = {"id": _id("resp"), "object": "response", "model": model, "status": "completed"}
    whole |= {"output": output, "usage": usage}
    words = turn.split() if isinstance(turn, str) else []
    events = [{"type": "response.output_text.delta", "delta": word} for word in words]
    events.append({"type": "response.completed", "response": whole})
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def completion(turn, model):
    message = {"role": "assistant", "content": turn}
    if not isinstance(turn, str):
        functions = [{"name": name, "arguments": arguments} for name, arguments in turn]
        calls = [
            {"index": n, "id": _id("call"), "type": "function", "function": function}
            for n, function in enumerate(functions)
        ]
        message = {"role": "assistant", "tool_calls": calls}
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    head = {"id": _id("chat"), "created": 1, "model": model, "usage": usage}
    choice = {"index": 0, "finish_reason": "stop"}
    chunk = {**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
    whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]}
    return whole, [chunk, "[DONE]"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        turn = self.server.script.pop(0) if self.server.script else "Done"
        status = turn if isinstance(turn, int) else 200
        reply = response if self.path.endswith("/responses") else completion
        whole, events = reply(turn, body["model"]) if status == 200 else ({"error": {}}, None)
        text, kind = json.dumps(whole), "application/json"
        if events and body.get("stream"):
            lines = (event if event == "[DONE]" else json.dumps(event) for event in events)
            text, kind = "".join(f"data: {line}\n\n" for line in lines), "text/event-stream"
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests = [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def client(self, **options):
        return openai.AsyncOpenAI(base_url=self.url, api_key="not-a-key", **options)

    @property
    def told(self):
        """The tools' results in the last request."""
        return [item["output"] for item in self.requests[-1]["input"] if "output" in item]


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
