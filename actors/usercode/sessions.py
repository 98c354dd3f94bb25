"""`ctx.session` as a step's code sees it, on the host or on a worker."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from affidavit.actors.offload import are_large, offload
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import checked_last, rebuilt


class Session:
    """The append-only list that the runs of one session share."""

    def __init__(
        self,
        id: str | None,
        read: Callable[[int | None], Awaitable[list[bytes]]],
        append: Callable[[tuple[object, ...], bool], Awaitable[None]],
    ) -> None:
        self.id = id
        """`None` if the run was given no session, and then its methods refuse."""
        self._read, self._append = read, append

    async def items(self, type: Any = None, *, last: int | None = None) -> list[Any]:
        """The list, oldest first: as plain data, or with each item rebuilt as `type`.

        `last` takes only that many from the end, or more where that would split an append.
        A pass that comes this way again gets the same items, however the list has grown.
        """
        items = await self._read(checked_last(last))
        return await offload(are_large(items), partial(rebuilt, items, type))

    async def append(self, *items: object, replace: bool = False) -> None:
        """Add all of the items or none, once. With `replace`, later reads start at these.

        As with a write, a pass that comes this way again must append the same. If the caller is
        cancelled once they are on their way, the step is entered again, and finds them appended.
        """
        if type(replace) is not bool:
            raise Refusal("option.invalid", f"replace={replace!r:.80} is not valid. Give a bool.")
        await self._append(items, replace)
