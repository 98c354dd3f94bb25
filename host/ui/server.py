"""The viewer as a web server on loopback, for whoever has its token."""

from affidavit.extras import needs

needs("starlette", "ui")
needs("hypercorn", "ui")

import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any, cast
from urllib.parse import parse_qsl, urlencode

from hypercorn.config import Config
from hypercorn.trio import serve as hypercorn_serve
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import affidavit as af
from affidavit.contracts.phrases import harmless
from affidavit.ui.pages import Answers, Pages, Query
from affidavit.ui.templating import render, static

MAX_FORM_BYTES = 2**20
_SCRIPTS = ("requests.js", "app.js")

# Any port, so that it works through a forwarded one.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Viewer:
    """The token is the first part of every path. A cookie would go to other local ports too."""

    def __init__(self, runtime: af.Runtime, *, by: str, port: int) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            message = f"Can't listen on port {port}: {error.strerror}. Choose another --port."
            raise af.Refusal("option.invalid", message) from None
        self._token = secrets.token_urlsafe(24)
        self._app = _application(runtime, by, self._token)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/{self._token}/"

    async def serve(self) -> None:
        """Until cancelled. It needs trio."""
        config = Config()
        config.bind = [f"fd://{self._listener.detach()}"]
        config.loglevel = "WARNING"
        config.include_server_header = False
        await hypercorn_serve(cast(Any, self._guarded), config)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                if message["status"] >= 400:
                    # The body may be unread, and hypercorn then closes without saying so.
                    MutableHeaders(scope=message)["Connection"] = "close"
            await send(message)

        app: ASGIApp = self._app
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "http" and (objection := self._objection(scope)):
            app = PlainTextResponse(objection, 403)
        await app(scope, receive, send_with_headers)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return "The viewer answers only as 127.0.0.1 or localhost."
        reads = scope["method"] in ("GET", "HEAD")
        if headers.get("origin", f"http://{host}" if reads else None) != f"http://{host}":
            return "The viewer takes no requests from other sites."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            return "Open the whole address that `affidavit ui` printed. It changes at each start."
        return None


def _application(runtime: af.Runtime, by: str, token: str) -> Starlette:
    pages, answers = Pages(runtime, by), Answers(runtime)

    async def answer(request: Request) -> Response:
        """The page's script stays where it is. Without it, the next page has nothing to press."""
        form = await _form(request)
        which = {name: form.get(name, "") for name in ("run", "request")}
        if request.headers.get("accept") != "application/json":
            await answers.give(form)
            return RedirectResponse(f"./answered?{urlencode(which)}", 303)
        try:
            await answers.give(form)
        except af.Refusal as refusal:
            state = "closed" if refusal.code in ("request.answered", "run.sealed") else "open"
            return JSONResponse({"state": state, "words": harmless(refusal.message, keep="\n")})
        return JSONResponse({"state": "recorded", "words": harmless(await pages.receipt(which))})

    shown = (pages.run, pages.activity, pages.artifact, pages.inbox, pages.diff, pages.answered)
    routes = [
        Route("/", _page(pages.runs)),
        *(Route(f"/{page.__name__}", _page(page)) for page in shown),
        Route("/answer", answer, methods=["POST"]),
        Route("/style.css", Response(static("style.css"), media_type="text/css")),
        *(Route(f"/{js}", Response(static(js), media_type="text/javascript")) for js in _SCRIPTS),
    ]
    return Starlette(
        routes=[Mount(f"/{token}", routes=routes)], exception_handlers={af.Refusal: _refused}
    )


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            message = f"An answer can take at most {MAX_FORM_BYTES:,} bytes here."
            raise af.Refusal("answer.invalid", message)
    return dict(parse_qsl(body.decode(errors="replace")))


def _page(page: Callable[[Query], Awaitable[str]]) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        return HTMLResponse(await page(request.query_params))

    return respond


async def _refused(_: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, af.Refusal)
    status = 404 if refusal.code in ("run.unknown", "artifact.unknown") else 400
    return HTMLResponse(await render("refusal", refusal=refusal), status)
