"""Calling a tool whose code is a closure that the framework supplies with each call."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from functools import partial
from typing import Any

from affidavit.actors.executors import entry
from affidavit.actors.executors.context import site_or_refusal
from affidavit.integrations.own_tools import tool_of

SEND = "_affidavit_send"
"""The unrecorded parameter that takes the closure."""
_POLL_SECONDS = 0.1

Relay = Callable[..., Any]
"""A plain `def` tool that returns what its closure does. The runtime awaits a coroutine."""


def on_runtime_loop() -> bool:
    return site_or_refusal("A governed model or tool").step_pass.services.on_loop()


async def call_in_thread(relay: Relay, send: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """`send` gets one of the runtime's threads, so the runtime knows for how long it runs."""
    return await entry.call_async(tool_of(relay), (send,), arguments)


async def call_awaited(
    relay: Relay, send: Callable[[], Coroutine[Any, Any, Any]], arguments: dict[str, Any]
) -> Any:
    """`send` runs on the caller's loop, which in a `def` step is not the runtime's."""
    if on_runtime_loop():
        return await call_in_thread(relay, send, arguments)
    return await call_in_thread(
        relay, partial(_run_on, asyncio.get_running_loop(), send), arguments
    )


def _run_on(loop: asyncio.AbstractEventLoop, send: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    future = asyncio.run_coroutine_threadsafe(send(), loop)
    while not wait([future], _POLL_SECONDS).done:
        if not loop.is_running() and future.cancel():
            raise RuntimeError("The step's own event loop stopped during the call.")
    return future.result()
