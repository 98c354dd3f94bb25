"""What steps, tools, checks and guards say to the runtime about calls, and hear from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from attrs import field, frozen

from affidavit.contracts.added_fields import ADDED
from affidavit.contracts.lazy_fields import LazyFields
from affidavit.contracts.vocabulary import CallStatus, Effect

T = TypeVar("T")


class ToolError(Exception):
    """Raised by a tool to say that nothing happened.

    It also stands in for a recorded error of which no class is loaded.
    """


class Denied(Exception):
    """A person or a guard refused a call. It is the one stop that a step may catch."""

    def __init__(
        self, message: str, *, tool: str = "", by: str = "", reason: str | None = None
    ) -> None:
        super().__init__(message)
        self.tool = tool
        self.by = by
        self.reason = reason
        """What the person or guard said, if anything."""


class WorkerLost(Exception):
    """The worker that ran a step or tool died, or can no longer be reached."""


@frozen
class Happened:
    """From `reconcile`: the write took effect, and this is its result."""

    result: Any = None


@frozen
class NotHappened:
    """From `reconcile`: the write took no effect and never will, so it may be sent again."""


class _Deferred(LazyFields):
    """Lets a call leave fields unset until they are read. These slots are no fields of its own."""

    __slots__ = ("_id", "_read")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in ("arguments", "requested_arguments", "result", "error", "reused"):
                raise AttributeError(f"'Call' object has no attribute {name!r}", name=name)
            value = self._read(self._source, name)
            object.__setattr__(self, name, value)
            return value


@frozen(kw_only=True)
class Call(_Deferred):
    """A call as a check or guard sees it. `result` is `None` unless it returned."""

    tool: str
    effect: Effect
    arguments: Mapping[str, Any]
    result: Any = None
    status: CallStatus = CallStatus.REQUESTED
    error: str | None = None
    requested_arguments: Mapping[str, Any] = field(repr=False, metadata=ADDED)
    """What the step asked for. They are `arguments`, unless a person approved an edit."""
    reused: bool = field(default=False, metadata=ADDED)
    """It wasn't sent, and has the result of the first write with its `once_per` key."""

    @requested_arguments.default
    def _unedited(self) -> Mapping[str, Any]:
        return self.arguments

    @property
    def id(self) -> str:
        """As in the trace. It is no part of the call's value, and empty in one made by hand."""
        return getattr(self, "_id", "")


class Calls(Sequence[Call]):
    """The calls that a step has sent, in the order in which it first sent them.

    It is read as a tuple is, and equals the tuple of the same calls.
    """

    __slots__ = ("_call_at", "_length")

    def __init__(self, calls: Iterable[Call] = (), /) -> None:
        given = tuple(calls)
        self._length = len(given)
        self._call_at: Callable[[int], Call] = given.__getitem__

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Call, ...]: ...
    def __getitem__(self, index: int | slice) -> Call | tuple[Call, ...]:
        if isinstance(index, slice):
            return tuple(map(self._call_at, range(self._length)[index]))
        if not -self._length <= index < self._length:
            raise IndexError(f"there is no call at index {index}, among {self._length}")
        return self._call_at(range(self._length)[index])

    def __iter__(self) -> Iterator[Call]:
        return map(self._call_at, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Calls | tuple):
            return NotImplemented
        return len(self) == len(other) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: "Calls | tuple[Call, ...]") -> tuple[Call, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[Call, ...]) -> tuple[Call, ...]:
        return (*other, *self)

    def __reduce__(self) -> tuple[type["Calls"], tuple[tuple[Call, ...]]]:
        return Calls, (tuple(self),)

    def __repr__(self) -> str:
        return repr(tuple(self))


# A guard may go through hundreds of calls, and these are the quickest way into a frozen one.
_set_id, _set_tool, _set_effect, _set_status, _set_read, _set_source = (
    getattr(Call, name).__set__ for name in ("_id", "tool", "effect", "status", "_read", "_source")
)


def identified(call_id: str, call: Call) -> Call:
    _set_id(call, call_id)
    return call


def lazy_call(
    call_id: str,
    tool: str,
    effect: Effect,
    status: CallStatus,
    read: Callable[[T, str], Any],
    source: T,
) -> Call:
    """A call whose arguments, `result` and `error` are each read from `source` on first use."""
    call = object.__new__(Call)
    _set_id(call, call_id)
    _set_tool(call, tool)
    _set_effect(call, effect)
    _set_status(call, status)
    _set_read(call, read)
    _set_source(call, source)
    return call


def lazy_calls(length: int, make: Callable[[int], Call]) -> Calls:
    """Calls that are each made from their index when first used."""
    made: dict[int, Call] = {}
    calls = Calls()
    calls._length = length
    calls._call_at = lambda index: made.get(index) or made.setdefault(index, make(index))
    return calls
