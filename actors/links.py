"""What the runtime needs of a cluster: a way to start a job, and to talk with it."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from affidavit.contracts.budgets import Retry
from affidavit.contracts.plans.manifest import Remote

TRIES = 3
"""How often work is given to a worker before its loss counts as its failure."""


class WorkerLost(Exception):
    """The worker that ran a step or tool died, or can no longer be reached."""


def after_loss(retry: Retry | None) -> Retry:
    return retry if retry is not None and retry.attempts >= TRIES else Retry(TRIES)


class Link(Protocol):
    """Its methods don't block, and any thread may call them."""

    def send(self, message: bytes) -> None: ...

    def kill(self) -> None: ...


@runtime_checkable
class Executor(Protocol):
    lease_seconds: float

    def start(self, order: bytes, needs: Remote, deliver: Callable[[bytes | str], None]) -> Link:
        """Have a worker serve `order`, without blocking.

        `deliver` gets the worker's messages in order, from any thread, and last a text that says
        how the job ended.
        """
