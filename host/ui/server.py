"""The viewer as a web server on loopback, for whoever has its token."""

from affidavit.extras import needs

needs("starlette", "ui")
needs("hypercorn", "ui")

import re
import secrets
import socket
from typing import Any, cast

from hypercorn.config import Config
from hypercorn.trio import serve as hypercorn_serve
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import affidavit as af
from affidavit.ui.app import App
from affidavit.ui.visit import Operator

# Any port, so that it works through a forwarded one.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")


class Viewer:
    """The token is the first part of every path. A cookie would go to other local ports too."""

    def __init__(self, runtime: af.Runtime, *, by: str, tenant: str, port: int) -> None:
        operator = Operator(by, tenant, can_answer=True)

        async def whoever_has_the_token(_: Request) -> Operator:
            return operator

        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            message = f"Can't listen on port {port}: {error.strerror}. Choose another --port."
            raise af.Refusal("option.invalid", message) from None
        self._token = secrets.token_urlsafe(24)
        app = App(runtime, whoever_has_the_token, asks_name=True)
        self._app = Router([Mount(f"/{self._token}", app)])
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/{self._token}/"

    async def serve(self) -> None:
        """Until cancelled. It needs trio."""
        config = Config()
        config.bind = [f"fd://{self._listener.detach()}"]
        config.loglevel = "WARNING"
        config.include_server_header = False
        await hypercorn_serve(cast(Any, self._guarded), config)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_closing(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                # The body may be unread, and hypercorn then closes without saying so.
                MutableHeaders(scope=message)["Connection"] = "close"
            await send(message)

        app: ASGIApp = self._app
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "http" and (objection := self._objection(scope)):
            app = PlainTextResponse(objection, 403)
        await app(scope, receive, send_closing)

    def _objection(self, scope: Scope) -> str | None:
        if not _OWN_HOST.fullmatch(Headers(scope=scope).get("host", "")):
            return "The viewer answers only as 127.0.0.1 or localhost."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            return "Open the whole address that `affidavit ui` printed. It changes at each start."
        return None
