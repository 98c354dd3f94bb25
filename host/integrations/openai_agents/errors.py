"""Which errors the SDK may wrap or turn into text for the model.

Denials and refusals it may not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agents import AgentsException, RunContextWrapper
from attrs import define, field

from affidavit.actors.executors.step_api import unwrap_group
from affidavit.contracts.calls import Denied
from affidavit.contracts.refusals import Refusal

_KEPT = "_affidavit_request"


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


def passing_ours_on(handler: Callable[..., Any]) -> Callable[..., Any]:
    def spare(context: RunContextWrapper[Any], error: Exception) -> Any:
        if ours_in(error):
            raise error
        return handler(context, error)

    return spare


@define(eq=False)
class RequestErrors:
    """Kept on the SDK's context for one request of the model's, which it also identifies."""

    may_reach_model: bool = True
    """Whether an error may become text for the model, which would invite it to ask again."""
    notes: list[str] = field(factory=list)
    """What follows that text, if the call was edited or its result reused."""

    @staticmethod
    def of(context: object) -> "RequestErrors":
        request: RequestErrors = vars(context).setdefault(_KEPT, RequestErrors())
        return request

    @staticmethod
    def kept_on(context: object) -> "RequestErrors | None":
        return getattr(context, _KEPT, None)

    @contextmanager
    def calling(self, *, writes: bool) -> Iterator[None]:
        """Around the request's call. Once a write may have happened, no error reaches the model.

        An error that the call itself raises says that nothing happened, and so may.
        """
        self.may_reach_model = not writes
        try:
            yield
        except BaseException as error:
            self.may_reach_model = isinstance(error, Exception)
            raise


def may_reach_model(context: object) -> bool:
    request = RequestErrors.kept_on(context)
    return request is None or request.may_reach_model
