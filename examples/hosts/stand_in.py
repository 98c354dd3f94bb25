"""A scripted model on loopback, so that the agent examples run with no key and no network.

It speaks both providers' protocols: it asks for the tool `stock`, and then repeats its result.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

ARGUMENTS = {"item": "kettle"}


def as_openai(last: dict) -> dict:
    if last["role"] == "tool":
        message = {"role": "assistant", "content": f"We have {last['content']} kettles."}
    else:
        function = {"name": "stock", "arguments": json.dumps(ARGUMENTS)}
        call = {"id": "call-1", "type": "function", "function": function}
        message = {"role": "assistant", "tool_calls": [call]}
    usage = {"prompt_tokens": 60, "completion_tokens": 12}
    return {"choices": [{"index": 0, "message": message}], "usage": usage}


def as_anthropic(last: dict) -> dict:
    if isinstance(last["content"], list):
        block = {"type": "text", "text": f"We have {last['content'][0]['content']} kettles."}
    else:
        block = {"type": "tool_use", "id": "call-1", "name": "stock", "input": ARGUMENTS}
    usage = {"input_tokens": 60, "output_tokens": 12}
    return {"role": "assistant", "content": [block], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = as_anthropic if self.path.endswith("/messages") else as_openai
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer(body["messages"][-1])).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def stand_in() -> Iterator[str]:
    """Serves while the block runs, and gives its address."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
