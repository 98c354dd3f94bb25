"""The actors' task groups behave alike on both event loops."""

import asyncio
import sys

import anyio
import pytest

from affidavit.actors.mail import loop


@pytest.mark.anyio
async def test_an_error_that_is_no_exception_ends_the_group_too():
    class Fatal(BaseException):
        pass

    async def fail():
        raise Fatal

    with anyio.fail_after(5), pytest.raises((Fatal, BaseExceptionGroup)):
        async with loop.open_task_group() as tasks:
            tasks.start_soon(fail)
            await anyio.sleep_forever()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Eager tasks came with Python 3.12")
def test_a_task_starts_later_even_if_the_hosts_own_start_eagerly():
    order = []

    async def work():
        order.append("task")

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with loop.open_task_group() as tasks:
            tasks.start_soon(work)
            order.append("caller")
            await asyncio.sleep(0)

    asyncio.run(main())
    assert order == ["caller", "task"]
