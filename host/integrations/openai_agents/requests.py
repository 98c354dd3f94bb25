"""One request of the model's for a tool, which the SDK gives a context of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from attrs import define

_KEPT = "_affidavit_request"


@define(eq=False)
class ToolRequest:
    may_be_told: bool = True
    """Whether an error may become text for the model, which would invite it to ask again."""

    @staticmethod
    def of(context: object) -> "ToolRequest":
        request: ToolRequest = vars(context).setdefault(_KEPT, ToolRequest())
        return request

    @contextmanager
    def calling(self, *, writes: bool) -> Iterator[None]:
        """Around its call. An error that a write's caller gets says that nothing happened."""
        self.may_be_told = not writes
        try:
            yield
        except BaseException as error:
            self.may_be_told = isinstance(error, Exception)
            raise


def may_be_told(context: object) -> bool:
    request: ToolRequest | None = getattr(context, _KEPT, None)
    return request is None or request.may_be_told
