"""An S3 server in a thread, whose conditional puts go wrong in the ways that S3 documents."""

import threading
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

ROW = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"  # noqa: E501


class Handler(BaseHTTPRequestHandler):
    @property
    def key(self):
        return unquote(urlparse(self.path).path).removeprefix("/bucket/")

    def do_PUT(self):
        server, data = self.server, self.rfile.read(int(self.headers["content-length"]))
        if server.fault == "busy" and (self.key, data) not in server.seen:
            server.seen.add((self.key, data))
            return self.reply(409)
        _, found = server.objects.get(self.key, (None, {}))
        if found and self.headers["if-none-match"]:
            return self.reply(412)
        if self.headers["if-match"] not in (None, found.get("etag")):
            return self.reply(412)
        kept = {k: v for k, v in self.headers.items() if k.startswith("x-amz-meta-")}
        headers = {"etag": f'"{sha256(data).hexdigest()}"', **(kept if server.metadata else {})}
        server.objects[self.key] = data, headers
        return self.reply(500 if server.fault == "lost" else 200, b"", headers)

    def do_GET(self):
        objects = self.server.objects
        if prefix := parse_qs(urlparse(self.path).query).get("prefix"):
            rows = "".join(ROW.format(key) for key in objects if key.startswith(prefix[0]))
            return self.reply(200, f"<ListBucketResult>{rows}</ListBucketResult>".encode())
        return self.reply(200, *objects[self.key]) if self.key in objects else self.reply(404)

    def reply(self, status, data=b"", headers=()):
        self.send_response(status)
        always = {"content-length": len(data), "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        for header in (always | dict(headers)).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def flaky_s3(fault=None, *, metadata=True):
    """Gives the environment for `s3://bucket`.

    With `fault="lost"` each put lands and is answered with an error. With `"busy"` each is first
    turned down, as if another were under way.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.seen, server.fault, server.metadata = {}, set(), fault, metadata
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield {
                "AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": "tester",
                "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            }
        finally:
            server.shutdown()
            thread.join()
