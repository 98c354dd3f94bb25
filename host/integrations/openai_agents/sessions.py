"""A `Session` that outlives the step: one recorded read of it, and one recorded write to it."""

import asyncio
import copy
import json
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import agents
from agents import OpenAIConversationsSession, RunContextWrapper, Session
from agents.memory import session as protocol

from affidavit.actors.executors.step_api import refused
from affidavit.contracts.calls import Happened, NotHappened
from affidavit.contracts.values.generated_fields import steady
from affidavit.flows.tools import tool
from affidavit.integrations.frameworks.calls import WrappedCall, as_json, as_saved, run_on
from affidavit.integrations.own_tools import outside_the_plan

_ALL = 2**31 - 1
"""As a limit. With none, a session may apply its own."""
_ENDINGS = (
    agents.InputGuardrailTripwireTriggered,
    agents.MaxTurnsExceeded,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
)


class SessionCalls:
    """The two tools that read and save a session."""

    def __init__(self, name: str) -> None:
        def read(send: Callable[..., Any], session: str, limit: int | None) -> Any:
            return send({})

        def save(send: Callable[..., Any], session: str, items: Any, draft: Any) -> Any:
            return send({})

        def reconcile(draft: Any) -> Any:
            return run_on(draft.loop, draft.reconcile)

        self.read = tool(
            effect="read",
            name=f"{name}.read_session",
            unrecorded="send",
            simulate=lambda: _held([], []),
        )(read)
        self.save = tool(
            effect="write",
            name=f"{name}.save_session",
            unrecorded=("send", "draft"),
            reconcile=reconcile,
            simulate=lambda: None,
            repeatable=True,
        )(save)
        self.tools = outside_the_plan(self.read), outside_the_plan(self.save)


class BufferedSession:
    """Stands for the user's session, and keeps what is added until the agent is done."""

    def __init__(self, session: Session, calls: SessionCalls) -> None:
        uses_provider = protocol.is_openai_responses_compaction_aware_session(session)
        if uses_provider or isinstance(session, OpenAIConversationsSession):
            raise refused(
                "a session",
                "call.ungoverned",
                f"{type(session).__name__} makes requests of the provider that can't be recorded, "
                "so the agent was not run. Give it a session that only stores items.",
            )
        self.session_id = session.session_id
        self.session_settings = getattr(session, "session_settings", None)
        self.loop = asyncio.get_running_loop()
        self._session, self._calls = session, calls
        self._wrapper: RunContextWrapper[Any] | None = None
        self._held: dict[str, Any] | None = None
        self._added: list[Any] = []

    async def get_items(self, limit: int | None = None, *, wrapper: Any = None) -> list[Any]:
        items = [*(await self._read(limit, wrapper))["items"], *self._added]
        return copy.deepcopy(items if limit is None or limit < 0 else items[::-1][:limit][::-1])

    async def add_items(self, items: list[Any], *, wrapper: Any = None) -> None:
        await self._read(None, wrapper)
        self._added += copy.deepcopy(items)

    async def pop_item(self, *, wrapper: Any = None) -> Any:
        """The runner takes back what it added for a request that it tries again."""
        if not self._added:
            await self.clear_session()
        return self._added.pop()

    async def clear_session(self, *, wrapper: Any = None) -> None:
        raise refused(
            "a session",
            "call.unsupported",
            "A governed run can only add to its session. Remove items in a tool of your own.",
        )

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Save when the agent returns, or ends in one of the SDK's own ways.

        Any other error saves nothing: a later pass may get further, and must save the same.
        """
        try:
            yield
        except _ENDINGS:
            await self._save()
            raise
        await self._save()

    async def reconcile(self) -> Happened | NotHappened | None:
        since, count = await self._since_read(), len(self._added)
        if since is None:
            return None
        if any(_same(since[at : at + count], self._added) for at in range(len(since))):
            return Happened()
        is_mixed = any(_same(one, ours) for one in since for ours in self._added)
        return NotHappened() if self._is_begun(since) or not is_mixed else None

    async def _read(self, limit: int | None, wrapper: Any) -> dict[str, Any]:
        async def send() -> dict[str, Any]:
            items = await self._ask("get_items", **({} if limit is None else {"limit": limit}))
            return _held(items, await self._ask("get_items", limit=_ALL))

        if self._held is None:
            self._wrapper = protocol._get_session_wrapper(self._session, wrapper)
            arguments = {"session": self.session_id, "limit": limit}
            self._held = await WrappedCall(self._calls.read, arguments).awaited(send)
        return self._held

    async def _save(self) -> None:
        async def send() -> None:
            since = await self._since_read() or []
            await self._ask("add_items", self._added[len(since) if self._is_begun(since) else 0 :])

        if self._added:
            items = as_saved(as_json(self._added))
            arguments = {"session": self.session_id, "items": items, "draft": self}
            await WrappedCall(self._calls.save, arguments).awaited(send)

    async def _since_read(self) -> list[Any] | None:
        """What the session has gained, or None if it has lost or changed what it held."""
        assert self._held is not None
        items, length = await self._ask("get_items", limit=_ALL), self._held["length"]
        return items[length:] if _checksum(items[:length]) == self._held["checksum"] else None

    def _is_begun(self, since: list[Any]) -> bool:
        """A session that adds one item at a time may have been cut short."""
        return len(since) < len(self._added) and _same(since, self._added[: len(since)])

    async def _ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        call = partial(protocol._call_session_method, getattr(self._session, method))
        return await call(*args, wrapper=self._wrapper, **kwargs)


def _held(items: list[Any], everything: list[Any]) -> dict[str, Any]:
    return {"items": items, "length": len(everything), "checksum": _checksum(everything)}


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(json.dumps(as_json(items), sort_keys=True).encode())


def _same(one: Any, other: Any) -> bool:
    return bool(steady(as_json(one)) == steady(as_json(other)))
