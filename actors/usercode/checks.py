"""What checks and guards are given, and how what they return or raise becomes a finding."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import WeakSet

from attrs import evolve

from affidavit.actors.offload import offload
from affidavit.actors.store_access import StoreAccess
from affidavit.actors.usercode.containment import Cancelled, Error, Outcome, Value
from affidavit.actors.usercode.errors.payloads import describe_error
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.contracts.calls import Call, Calls, identified, lazy_call, lazy_calls
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, Ref, read_detail, read_object, shared_length
from affidavit.contracts.plans.program import GrantedTool
from affidavit.contracts.record import events as e
from affidavit.contracts.record.arguments import holds_tag, read_arguments, read_result
from affidavit.contracts.record.calls import arguments_of
from affidavit.contracts.record.events import CallState, Found
from affidavit.contracts.results import Finding
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.values.codec import LARGE_BYTES
from affidavit.contracts.vocabulary import CallStatus, Result, Visibility

_BLOCK_BYTES = 4096
_LARGEST_LAST_BYTES = 4 << 20
_REFS_PER_FETCH = 32
_OPENED = attrgetter("opened")


async def seen_calls(
    store: StoreAccess, key: RunKey, states: Sequence[CallState], tools: Mapping[str, GrantedTool]
) -> Calls:
    """The `af.Calls` of `states`, in the order first sent. Refuses if a payload can't be read."""
    history = CallHistory(tools)
    history.update(states)
    await history.fetch(store, key)
    return history.calls()


async def proposed_call(
    call: e.Call, data: bytes, tools: Mapping[str, GrantedTool], edited: bytes | None = None
) -> Call:
    """A call as it was before it was sent. Refuses if `data`, its arguments, can't be read."""
    if edited is not None:
        asked, sent = (
            await proposed_call(call, data, tools),
            await proposed_call(call, edited, tools),
        )
        return identified(call.id, evolve(sent, requested_arguments=asked.arguments))
    if len(data) <= LARGE_BYTES and not holds_tag(data):
        # Reading it can't fail, and a guard of a model call seldom looks at the transcript.
        return lazy_call(
            call.id, call.tool, call.effect, CallStatus.REQUESTED, _read_proposed, data
        )
    granted = tools.get(call.tool)
    read = partial(read_arguments, data, granted.tool if granted else None)
    arguments = await offload(len(data) > LARGE_BYTES, read)
    return identified(call.id, Call(tool=call.tool, effect=call.effect, arguments=arguments))


def _read_proposed(data: bytes, name: str) -> Any:
    if name == "reused":
        return False
    return read_object(data) if name.endswith("arguments") else None


class CallHistory:
    """A step's sent calls with their stored bytes, kept from one guard to the next.

    The bytes are fetched ahead, once each, because an `async` guard can't wait for the store in
    the middle of reading an attribute.
    """

    def __init__(self, tools: Mapping[str, GrantedTool]) -> None:
        self._tools = tools
        self._states: list[CallState] = []
        self._opened: dict[str, int] = {}
        self._payloads = _SharedBlocks()
        self._unfetched: dict[str, CallState] = {}
        self._offered: dict[Ref, bytes] = {}
        self._readers: WeakSet[_Reader] = WeakSet()

    def update(self, changed: Iterable[CallState], removed: Iterable[str] = ()) -> None:
        """What `calls` has already given stays as it was."""
        if self._readers:
            self._states, self._readers = list(self._states), WeakSet()
        for call_id in removed:
            self._remove(call_id)
        for state in changed:
            call_id = state.call.id
            if self._opened.get(call_id) == state.opened:
                self._states[self._count_before(state.opened)] = state
            else:
                self._remove(call_id)
                insort(self._states, state, key=_OPENED)
                self._opened[call_id] = state.opened
            self._unfetched[call_id] = state

    def offer(self, payloads: Iterable[Payload]) -> None:
        """Take what the updates need of these. The rest wait one round, as a guarded call's do."""
        offered = {payload.ref: payload.data for payload in payloads}
        for state in self._unfetched.values():
            for ref in self._missing(state):
                if data := offered.pop(ref, None) or self._offered.get(ref):
                    self._payloads.add(ref, data)
        self._offered = offered

    async def fetch(self, store: StoreAccess, key: RunKey) -> None:
        """Get the bytes that the updates need. What this doesn't get, the next try asks for."""
        wanted = (ref for state in list(self._unfetched.values()) for ref in self._missing(state))
        while some := list(islice(wanted, _REFS_PER_FETCH)):
            for ref, data in (await store.fetch(key, some)).items():
                await offload(len(data) > LARGE_BYTES, partial(self._payloads.add, ref, data))
        self._unfetched = {i: s for i, s in self._unfetched.items() if self._missing(s)}

    def calls(self, *, as_of: int | None = None) -> Calls:
        """Fresh copies of the calls as they stand, or as they stood at a sequence number."""
        reader = _Reader(self._states, self._tools, self._payloads, as_of)
        self._readers.add(reader)
        length = len(self._states) if as_of is None else self._count_before(as_of)
        return lazy_calls(length, reader.call_at)

    def has(self, call_id: str) -> bool:
        return call_id in self._opened

    def _missing(self, state: CallState) -> list[Ref]:
        refs = state.call.arguments, state.edited, state.result, state.error
        return [ref for ref in refs if ref and ref not in self._payloads]

    def _count_before(self, seq: int) -> int:
        return bisect_left(self._states, seq, key=_OPENED)

    def _remove(self, call_id: str) -> None:
        if call_id in self._opened:
            del self._states[self._count_before(self._opened.pop(call_id))]
            self._unfetched.pop(call_id, None)


class _SharedBlocks:
    """Payloads with equal blocks held once, so that a growing transcript takes the room of one."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, bytes] = {}
        self._payloads: dict[Ref, tuple[bytes, ...]] = {}
        self._last: tuple[bytes, tuple[bytes, ...]] = b"", ()
        """The latest of several blocks, which the next is likely to go on from."""

    def __contains__(self, ref: Ref) -> bool:
        return ref in self._payloads

    def __getitem__(self, ref: Ref) -> bytes:
        return b"".join(self._payloads[ref])

    def add(self, ref: Ref, data: bytes) -> None:
        if len(data) <= _BLOCK_BYTES:
            self._payloads[ref] = (data,)
            return
        last, its_blocks = self._last
        shared = its_blocks[: shared_length(data, last) // _BLOCK_BYTES]
        starts = range(len(shared) * _BLOCK_BYTES, len(data), _BLOCK_BYTES)
        new = (data[at : at + _BLOCK_BYTES] for at in starts)
        blocks = self._payloads[ref] = (*shared, *(self._blocks.setdefault(b, b) for b in new))
        if len(data) <= _LARGEST_LAST_BYTES:
            self._last = data, blocks


class _Reader:
    """Makes the calls of one `af.Calls`. While it lives, its list of states is left unchanged."""

    def __init__(
        self,
        states: Sequence[CallState],
        tools: Mapping[str, GrantedTool],
        payloads: _SharedBlocks,
        as_of: int | None,
    ) -> None:
        self._states = states
        self._read = partial(_read_field, tools, payloads)
        self._as_of = as_of

    def call_at(self, index: int) -> Call:
        state = self._states[index]
        if self._as_of is not None and state.tries and not 0 < state.closed < self._as_of:
            state = evolve(state, status=CallStatus.SENT, result=None, error=None)
        call = state.call
        return lazy_call(call.id, call.tool, call.effect, state.status, self._read, state)


def _read_field(
    tools: Mapping[str, GrantedTool], payloads: _SharedBlocks, state: CallState, name: str
) -> Any:
    if name == "reused":
        return bool(state.reused_from)
    granted = tools.get(state.call.tool)
    tool = granted.tool if granted else None
    if name == "arguments":
        return read_arguments(payloads[arguments_of(state)], tool)
    if name == "requested_arguments":
        return read_arguments(payloads[state.call.arguments], tool)
    if name == "result" and state.result is not None:
        return read_result(payloads[state.result], tool, by_person=state.by is not None)
    if name == "error" and state.error is not None:
        return read_detail({state.error: payloads[state.error]}, state.error, Visibility.OPERATOR)
    return None


Verdicts: TypeAlias = list[tuple[Found, bytes | None]]
"""Findings, each with its reason before that is redacted and stored."""


def among(calls: Iterable[tuple[str, Sequence[CallState]]]) -> Callable[[str], bool]:
    """For `read_verdict`, given the calls of each step. Few findings name any, so it is lazy."""
    ids = cache(lambda: {state.call.id for _, states in calls for state in states})
    return lambda call_id: call_id in ids()


def read_verdict(blank: Found, outcome: Outcome, was_given: Callable[[str], bool]) -> Verdicts:
    """`blank` with its result, or nothing if the rule was stopped. Only an explicit yes passes.

    It names the calls that `blank` does, and then those that the rule named.
    """
    reason, calls = None, blank.calls
    match outcome:
        case Cancelled():
            return []
        case Error(error):
            result, reason = Result.ERROR, describe_error(error)
        case Value(value) if type(value) is bool:
            result = Result.PASSED if value else Result.FAILED
        case Value(value) if type(value) is Finding and _is_coherent(value):
            if strange := [each for each in value.calls if not (each in calls or was_given(each))]:
                result, reason = Result.ERROR, detail_of(_not_given(strange[0]))
            else:
                result, calls = Result(value.result), tuple(dict.fromkeys((*calls, *value.calls)))
                reason = None if value.reason is None else detail_of(safe_text(value.reason))
        case Value(value):
            kind = (
                "a Finding at odds with itself" if type(value) is Finding else type(value).__name__
            )
            result = Result.ERROR
            reason = detail_of(f"it returned {kind}, not a bool or an af.Finding(bool, reason)")
    return [(evolve(blank, result=result, calls=calls), reason)]


def _not_given(call_id: str) -> str:
    what = f"the call {safe_text(call_id)!r}" if call_id else "an af.Call that it made or copied"
    return (
        f"its finding names {what}, which is not among the calls that it was given. Take the "
        "step's calls with a parameter annotated af.Calls, and give some of those in calls="
    )


def _is_coherent(finding: Finding) -> bool:
    known = isinstance(finding.result, str) and finding.result in tuple(Result)
    return known and finding.passed is (finding.result == Result.PASSED)
