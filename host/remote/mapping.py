"""`ctx.map` on a worker. The host says when each item starts, and on which path."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from attrs import evolve

from affidavit.actors.executors.context import current_proxy, with_context
from affidavit.actors.executors.maps import item_identity
from affidavit.actors.usercode.containment import Error, Leash, Value
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.declaring.sources import source_digest
from affidavit.declaring.tools import granted
from affidavit.remote.line import answer_in

if TYPE_CHECKING:
    from affidavit.remote.context import Session, Spot


async def map_items(
    spot: "Spot", fn: Callable[..., Any], items: Sequence[Any], limit: int
) -> list[Any]:
    session, function = spot.session, with_context(fn)
    jobs = _jobs(session, fn, items)
    given = [getattr(function, "__name__", ""), list(map(item_identity, items)), limit, jobs]
    is_async = inspect.iscoroutinefunction(function)
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    async def run(index: int, place: int, path: str) -> None:
        current_proxy.set(evolve(spot, number=place, path=path))
        work = partial(function, items[index])
        match await session.containment.run(work, Leash(), is_async=is_async, depth=2):
            case Value(value):
                results[index] = value
            case Error(error):
                errors[index] = error
        session.line.send_after_draws("item", place, index in errors)

    with session.line.request(spot.number, "map", given) as (number, inbox):
        try:
            async with anyio.create_task_group() as tasks:
                while (message := await inbox.take())[0] == "item":
                    tasks.start_soon(run, *message[2:])
                tasks.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():
            session.line.send("withdraw", number)
            raise
    spread: list[Any] = session.result(answer_in(message))
    if errors:
        raise errors[min(errors)]
    return results if jobs is None else spread


def _jobs(session: "Session", fn: Callable[..., Any], items: Sequence[Any]) -> Json | None:
    """One for each item, if other workers can find the function and be sent the items."""
    if not (session.spreads and inspect.isfunction(fn)) or granted(fn):
        return None
    name = session.crossing.name(fn.__module__, fn.__qualname__)
    if session.crossing.named(name) is not fn:
        return None
    function = {"name": name, "source": source_digest(fn)}
    try:
        return [{"function": function, "item": session.crossing.pack(i, "item")} for i in items]
    except Refusal:
        return None
