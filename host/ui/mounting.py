"""`af.viewer`. Naming it needs no extra, and calling it does."""

from typing import TYPE_CHECKING

import affidavit as af

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from affidavit.ui.app import Authenticate


def viewer(runtime: af.Runtime, *, authenticate: "Authenticate") -> "ASGIApp":
    """The viewer, to mount under any path of a host that serves on the runtime's event loop.

    `authenticate` is given each Starlette `Request`, and returns an `Operator`, or `None` to refuse
    it. It may be `async`, and may raise Starlette's `HTTPException`, as for a redirect to sign in.
    """
    from affidavit.ui.app import App

    if not isinstance(runtime, af.Runtime):
        raise af.Refusal(
            "option.invalid",
            f"The viewer can't be served from a {type(runtime).__name__}. Give it the runtime of "
            "`async with af.open_runtime(...)`, opened on the server's own event loop.",
        )
    if not callable(authenticate):
        raise af.Refusal(
            "option.invalid",
            f"authenticate={authenticate!r:.80} is not valid. Give a function from a request to "
            "an af.Operator or None.",
        )
    return App(runtime, authenticate, asks_name=False)
