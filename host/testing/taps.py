"""Tapping the two places where a runtime touches the world: its commits, and its write tools.

The taps are put in at first use, and pass through for every runtime that nobody watches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from affidavit.actors.executors.calls.binding import Bound
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.vocabulary import Effect
from affidavit.testing.killing import Killer

_killer: ContextVar[Killer | None] = ContextVar("affidavit_killer", default=None)


@contextmanager
def watched_by(killer: Killer) -> Iterator[None]:
    """Runtimes opened in this block, and no others, are the killer's."""
    _install()
    token = _killer.set(killer)
    try:
        yield
    finally:
        _killer.reset(token)


@cache
def _install() -> None:
    # Not at the top: pytest imports this package at every start, and the store brings DuckDB.
    from affidavit.storage.store import Store

    write, is_quick, invocation = Store.write, Store.is_quick, Bound.invocation

    def watched_write(store: Store, entries: Sequence[Entry], *args: Any, **kwargs: Any) -> None:
        commit = partial(write, store, entries, *args, **kwargs)
        killer = _killer.get()
        return commit() if killer is None else killer.commit(entries, commit)

    def watched_is_quick(store: Store, *args: Any) -> bool:
        # A crash waits for the writes in flight, so it must not come on the event loop.
        return _killer.get() is None and is_quick(store, *args)

    def watched_invocation(bound: Bound, context: object) -> Callable[[], Any]:
        invoke, killer = invocation(bound, context), _killer.get()
        if killer is None or bound.tool.spec.effect is not Effect.WRITE:
            return invoke
        return partial(killer.writes.execute, bound.tool, invoke)

    Store.write = watched_write  # type: ignore[method-assign, assignment]
    Store.is_quick = watched_is_quick  # type: ignore[method-assign, assignment]
    Bound.invocation = watched_invocation  # type: ignore[method-assign, assignment]
