"""A copy of an HTTP error has its response, and no credentials."""

import gzip
import http.server
import json
import threading
import urllib.error
import urllib.request

import aiohttp
import anthropic
import anyio
import httpx
import httpx2
import openai
import pytest
import requests

from affidavit.actors.usercode.errors.payloads import record_error
from tests.actors.usercode.errors import not_kept, raised_by, raising

pytestmark = pytest.mark.anyio

KEY, COOKIE, USER = "key-of-the-client", "cookie-of-the-server", "token-as-user"


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.compress(json.dumps({"error": {"code": "slow_down", "said": "é"}}).encode())
        self.send_response(429, "Slow Down")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "3")
        self.send_header("Set-Cookie", f"id={COOKIE}")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def get_with(library):
    return lambda at: library.get(
        f"http://{USER}@{at}/a", headers={"X-Own": KEY}
    ).raise_for_status()


def list_models_with(client):
    return lambda at: client(base_url=f"http://{at}", api_key=KEY, max_retries=0).models.list()


CLIENTS = {
    httpx.HTTPStatusError: get_with(httpx),
    httpx2.HTTPStatusError: get_with(httpx2),
    requests.HTTPError: get_with(requests),
    openai.RateLimitError: list_models_with(openai.OpenAI),
    anthropic.RateLimitError: list_models_with(anthropic.Anthropic),
}


@pytest.mark.parametrize("cls", CLIENTS, ids=lambda cls: cls.__module__)
async def test_an_http_error_keeps_its_response_and_no_credentials(copies, address, cls):
    for copy in await copies(lambda: CLIENTS[cls](address)):
        response = copy.response
        assert isinstance(copy, cls)
        assert (response.status_code, response.headers["retry-after"]) == (429, "3")
        assert response.json() == {"error": {"code": "slow_down", "said": "é"}}
        assert response.request.method == "GET"
        assert str(response.url).startswith(f"http://{address}/")
        with not_kept("cookies"):
            _ = response.cookies
    stored = record_error(raised_by(CLIENTS[cls], address)).decode()
    assert [word for word in (KEY, COOKIE, USER) if word in stored] == []


@pytest.mark.parametrize("library", [httpx, requests])
async def test_a_body_that_was_not_read_says_that_it_was_not_kept(copies, address, library):
    def fail():
        url = f"http://{address}/"
        with httpx.stream("GET", url) if library is httpx else requests.get(url, stream=True) as r:
            r.raise_for_status()

    for copy in await copies(fail):
        assert copy.response.status_code == 429
        with not_kept("text"):
            _ = copy.response.text


async def test_a_body_is_redacted_and_never_quotes_the_requests_key(copies):
    request = httpx.Request("GET", "http://127.0.0.1/", headers={"Authorization": f"Bearer {KEY}"})
    response = httpx.Response(401, text=f"{KEY} at db://me:hunter22@db", request=request)
    for copy in await copies(response.raise_for_status):
        assert copy.response.text.startswith("*** at db://me:")
        assert "hunter22" not in copy.response.text


async def test_headers_in_plain_values_lose_their_credentials(copies):
    error = Exception()
    error.reply = {"meta": [{"HTTPHeaders": {"set-cookie": COOKIE, "etag": "1"}}], "token": "next"}
    error.headers = [("Authorization", KEY), ("Accept", "*")]
    for copy in await copies(raising(error)):
        assert copy.reply == {"meta": [{"HTTPHeaders": {"etag": "1"}}], "token": "next"}
        assert copy.headers == [("Accept", "*")]


async def test_urllibs_error_keeps_its_status_and_headers(copies, address):
    for copy in await copies(lambda: urllib.request.urlopen(f"http://{address}/")):
        assert isinstance(copy, urllib.error.HTTPError)
        assert (copy.code, copy.reason, copy.headers["retry-after"]) == (429, "Slow Down", "3")
        with not_kept("read"):
            copy.read()


async def test_aiohttps_error_keeps_its_status_and_headers(copies, address):
    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(f"http://{address}/", headers={"X-Own": KEY})

    for copy in await copies(lambda: anyio.run(get)):
        assert isinstance(copy, aiohttp.ClientResponseError) and str(copy).startswith("429")
        assert (copy.status, copy.headers["retry-after"]) == (429, "3")
        assert "set-cookie" not in copy.headers
