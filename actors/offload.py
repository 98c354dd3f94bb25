"""Keeping work on a large value off the host's event loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import anyio

from affidavit.contracts.values.codec import LARGE_BYTES

T = TypeVar("T")


async def offload(large: bool, work: Callable[[], T]) -> T:
    """Call `work`: if `large`, in a thread of its own, and otherwise here, without yielding."""
    if large:
        return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
    return work()


def are_large(payloads: Iterable[bytes]) -> bool:
    return sum(map(len, payloads)) > LARGE_BYTES
