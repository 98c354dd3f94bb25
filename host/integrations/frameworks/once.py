"""One request of the model's for a write sends it once, whatever middleware tries it again."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from attrs import define

from affidavit.actors.executors.access import Step, refused
from affidavit.contracts.calls import Denied


@define
class Request:
    arguments: Any
    wrote: bool = False
    is_answered: bool = False
    result: Any = None
    error: Exception | None = None


class _Requests(dict[Hashable, Request]):
    pass


@contextmanager
def once(
    key: Hashable, name: str, arguments: Any, *, is_write: bool, context: object = None
) -> Iterator[Request]:
    """Unless the request `is_answered`, run the tool and set its `result`.

    `key` tells this request from all others of the step, though a model may use an id twice.
    `is_write`: the tool is itself one write, so an error from it means that nothing happened.
    `context` is the user's object that the tool is given, such as the customer whom it serves.
    """
    step = Step.required(f"Tool {name!r}")
    requests = step.local(_Requests)
    request = requests.get(key) or Request(arguments)
    if request.error is not None:
        raise request.error
    if request.wrote and (request.arguments != arguments or not (request.is_answered or is_write)):
        raise refused(
            name,
            "call.repeated",
            f"Tool {name!r} was run again for one request of the model's, after it had begun a "
            "write. Retry a write with the tool's own retry=.",
        )

    def before_write(_: str) -> None:
        request.wrote, requests[key] = True, request

    try:
        with step.watching_writes(before_write), Step.required(name).on_behalf_of(context):
            yield request
    except Exception as error:
        if is_write and not isinstance(error, Denied):  # A person is not asked twice.
            requests.pop(key, None)
        else:
            request.error = error
        raise
    request.is_answered = True
