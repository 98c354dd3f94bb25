"""Getting denials and refusals past the SDK, which wraps errors or turns them into text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agents import AgentsException, RunContextWrapper

from affidavit.actors.executors.step_api import unwrap_group
from affidavit.contracts.calls import Denied
from affidavit.contracts.refusals import Refusal


def ours_in(error: BaseException | None) -> Denied | Refusal | None:
    """The denial or refusal that `error` is, or that the SDK made it from."""
    while isinstance(error, AgentsException):
        error = error.__cause__
    error = error and unwrap_group(error)
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(ours_in, error.exceptions)), None)
    return error if isinstance(error, Denied | Refusal) else None


@contextmanager
def unwrapped() -> Iterator[None]:
    try:
        yield
    except AgentsException as error:
        if (ours := ours_in(error)) is None:
            raise
        raise ours from ours.__cause__


def sparing_ours(handler: Callable[..., Any]) -> Callable[..., Any]:
    def spare(context: RunContextWrapper[Any], error: Exception) -> Any:
        if ours_in(error):
            raise error
        return handler(context, error)

    return spare
