"""The viewer as an ASGI app: who may ask, from where, and which page answers."""

from affidavit.extras import needs

needs("starlette", "ui")

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias
from urllib.parse import parse_qsl

import anyio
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
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import affidavit as af
from affidavit.contracts.phrases import harmless
from affidavit.ui.addresses import link
from affidavit.ui.answers import Answers, receipt, standing
from affidavit.ui.routes import PAGES
from affidavit.ui.templating import compile_templates, render, script, style
from affidavit.ui.visit import Operator, Visit

Authenticate: TypeAlias = Callable[[Request], Operator | Awaitable[Operator | None] | None]
_Handler: TypeAlias = Callable[[Request, Visit], Awaitable[Response]]

MAX_FORM_BYTES = 2**20
_NOT_FOUND = ("run.unknown", "artifact.unknown")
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


class App:
    def __init__(self, runtime: af.Runtime, authenticate: Authenticate, *, asks_name: bool) -> None:
        self._runtime, self._authenticate, self._asks_name = runtime, authenticate, asks_name
        self._answers = Answers()
        compile_templates()
        handlers: dict[str, _Handler] = {
            **{name: partial(_page, page) for name, page in PAGES.items()},
            "standing": _standing,
            "style.css": partial(_file, style(), "text/css"),
            "script.js": partial(_file, script(), "text/javascript"),
        }
        routes = [Route(f"/{name}", partial(self._serve, each)) for name, each in handlers.items()]
        routes.append(Route("/answer", partial(self._serve, self._answer), methods=["POST"]))
        self._routed = Starlette(routes=routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app: ASGIApp = self._routed
        if scope["type"] == "http" and _is_from_elsewhere(scope):
            app = PlainTextResponse("The viewer takes no requests from other sites.", 403)
        await app(scope, receive, send_with_headers)

    async def _serve(self, handler: _Handler, request: Request) -> Response:
        if (operator := await self._operator(request)) is None:
            return PlainTextResponse("Sign in first.", 403)
        visit = None
        try:
            runtime = self._runtime.for_tenant(operator.tenant)
            query = request.query_params
            visit = Visit(runtime, operator, query, query.getlist("label"), self._asks_name)
            return await handler(request, visit)
        except af.Refusal as refusal:
            page = await render("refusal", visit=visit, refusal=refusal)
            return HTMLResponse(page, 404 if refusal.code in _NOT_FOUND else 400)

    async def _operator(self, request: Request) -> Operator | None:
        """A plain function may block, so it gets a thread."""
        if inspect.iscoroutinefunction(self._authenticate):
            found: object = self._authenticate(request)
        else:
            found = await anyio.to_thread.run_sync(self._authenticate, request)
        found = await found if inspect.isawaitable(found) else found
        if found is None or isinstance(found, Operator):
            return found
        raise TypeError(f"authenticate gave a {type(found).__name__}, not an af.Operator or None.")

    async def _answer(self, request: Request, visit: Visit) -> Response:
        """The page's script stays where it is. Without it, the next page has nothing to press."""
        if not visit.operator.can_answer:
            return PlainTextResponse("You may read runs, but not answer them.", 403)
        form = await _form(request)
        which = {name: form.get(name, "") for name in ("run", "request")}
        if request.headers.get("accept") != "application/json":
            await self._answers.give(visit, form)
            return RedirectResponse(link("answered", **which), 303)
        try:
            await self._answers.give(visit, form)
        except af.Refusal as refusal:
            state = "closed" if refusal.code in ("request.answered", "run.sealed") else "open"
            return _said(state, refusal.message)
        return _said("recorded", await receipt(visit.runtime, which))


def _is_from_elsewhere(scope: Scope) -> bool:
    """Another site may link to a page. It may not fetch one, or send a form.

    `Sec-Fetch-Site` holds behind a proxy that changes `Host`, but plain HTTP has only `Origin`.
    """
    headers, reads = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
    if (site := headers.get("sec-fetch-site")) is not None:
        return site != "same-origin" and not (reads and headers.get("sec-fetch-mode") == "navigate")
    if (origin := headers.get("origin")) is None:
        return not reads
    return origin.partition("://")[2] != headers.get("host")


async def _page(page: Callable[[Visit], Awaitable[str]], _: Request, visit: Visit) -> Response:
    return HTMLResponse(await page(visit))


async def _standing(_: Request, visit: Visit) -> Response:
    return _said(*await standing(visit.runtime, visit.query))


def _said(state: str, words: str) -> Response:
    return JSONResponse({"state": state, "words": harmless(words, keep="\n")})


async def _file(text: str, media_type: str, *_: object) -> Response:
    return Response(text, media_type=media_type)


async def _form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            message = f"An answer can take at most {MAX_FORM_BYTES:,} bytes here."
            raise af.Refusal("answer.invalid", message)
    fields = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
    # A browser may send each line break as two characters.
    return {name: text.replace("\r\n", "\n") for name, text in fields}
