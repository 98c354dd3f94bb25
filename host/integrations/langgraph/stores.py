"""A graph's `store=`, which only a recorded call may write to, since nodes run on every pass."""

from collections.abc import Iterable
from typing import Any

from langgraph.store.base import BaseStore, Op, PutOp, Result

from affidavit.actors.executors.access import Step, refused


class GuardedStore(BaseStore):
    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self.supports_ttl, self.ttl_config = store.supports_ttl, store.ttl_config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_store"), name)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return self._store.batch(_checked(list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._store.abatch(_checked(list(ops)))


def _checked(ops: list[Op]) -> list[Op]:
    step = Step.here()
    if step is None or step.in_call or (step.has_format_1_calls and not step.is_replay):
        return ops
    if any(isinstance(op, PutOp) for op in ops):
        raise refused(
            "a store",
            "call.ungoverned",
            "A node's own code can't write to the graph's store, since each resume and replay "
            "would write again. Put or delete inside a write tool.",
        )
    return ops
