"""What steps, tools, checks and guards say to the runtime about calls, and hear from it."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from affidavit.contracts.vocabulary import CallStatus, Effect


class ToolError(Exception):
    """Raised by a tool to say that nothing happened.

    It also stands in for a recorded error whose own class isn't loaded.
    """


class Denied(Exception):
    """A person or a guard refused a call. It is the one stop that a step may catch."""

    def __init__(self, message: str, *, tool: str = "", by: str = "") -> None:
        super().__init__(message)
        self.tool = tool
        self.by = by


@frozen
class Happened:
    """From `reconcile`: the write took effect, and this is its result."""

    result: Any = None


@frozen
class NotHappened:
    """From `reconcile`: the write took no effect and never will, so it may be sent again."""


@frozen(kw_only=True)
class Call:
    """A call as a check or guard sees it. `result` is `None` unless it returned."""

    tool: str
    effect: Effect
    arguments: Mapping[str, Any]
    result: Any = None
    status: CallStatus = CallStatus.REQUESTED
    error: str | None = None


class Calls(tuple[Call, ...]):
    """The calls that a step has sent, in the order in which it first sent them."""

    __slots__ = ()
