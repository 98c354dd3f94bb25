"""Keeping work on a large value off the host's event loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio

from affidavit.contracts.values.codec import LARGE_BYTES

T = TypeVar("T")


async def offload(large: bool, work: Callable[[], T]) -> T:
    """If `large`, in a thread that doesn't queue behind the host's. Otherwise this never yields."""
    if large:
        return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
    return work()


def are_large(payloads: Iterable[bytes]) -> bool:
    return sum(map(len, payloads)) > LARGE_BYTES
