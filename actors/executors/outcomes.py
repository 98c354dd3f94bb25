"""A call's outcome as the record has it, which is all that a step ever gets, and its type."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import GenericAlias

from affidavit.actors.offload import are_large, offload
from affidavit.actors.store_access import StoreAccess
from affidavit.actors.usercode.containment import Error, Value
from affidavit.actors.usercode.errors.payloads import rebuild_error
from affidavit.contracts.answers.expectations import Expected
from affidavit.contracts.calls import Denied
from affidavit.contracts.matching.history import History
from affidavit.contracts.names import RunKey
from affidavit.contracts.payloads import Payload, Ref, read_detail
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.arguments import read_result
from affidavit.contracts.record.events import CallState
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.vocabulary import CallStatus, Visibility

_BATCH_BYTES = 2**20
_MOST_IN_A_BATCH = 2048


class RecordedPayloads:
    """Fetches outcomes ahead, since one look-up in the store costs as much as a thousand."""

    def __init__(self, store: StoreAccess, key: RunKey, history: History) -> None:
        self._store = store
        self._key = key
        states = (*(inherited_call.state for inherited_call in history.inherited), *history.calls)
        ordered = sorted(states, key=lambda state: state.closed)
        self._ahead = deque({ref: None for s in ordered for ref in (s.result, s.error) if ref})
        self._fetched: set[Ref | None] = {None}
        self._batch = 8

    async def fetch(self, state: CallState) -> Mapping[Ref, bytes]:
        refs = state.result, state.error
        if self._ahead and not self._fetched.issuperset(refs):
            batch = [self._ahead.popleft() for _ in range(min(self._batch, len(self._ahead)))]
            self._fetched.update(batch)
            # One that is lost matters only to the call that needs it.
            with suppress(Refusal):
                size = sum(map(len, (await self._store.fetch(self._key, batch)).values()))
                fitting = _BATCH_BYTES * len(batch) // max(size, 1)
                self._batch = max(1, min(fitting, 16 * len(batch), _MOST_IN_A_BATCH))
        return await self._store.fetch(self._key, refs)


async def read_outcome(
    state: CallState, payloads: Mapping[Ref, bytes], tool: Tool | None
) -> Value | Error:
    """A copy made from the stored bytes, on the first pass as on any other."""
    if state.status is CallStatus.RETURNED and state.result is not None:
        result = partial(read_result, payloads[state.result], tool, by_person=bool(state.by))
        return Value(await offload(are_large(payloads.values()), result))
    if state.status is CallStatus.DENIED:
        reason, name = read_detail(payloads, state.error, Visibility.OPERATOR), state.call.tool
        message = f"{state.by!r} denied the call to {name}" + (f": {reason}" if reason else "")
        return Error(Denied(message, tool=name, by=state.by or "", reason=reason))
    if state.status is CallStatus.FAILED and state.error is not None:
        return Error(rebuild_error(payloads[state.error], tool))
    return Value(None)


@lru_cache(maxsize=1024)
def result_type(tool: Tool) -> str | bytes:
    """The type that a write records, in case a person has to supply its result.

    For a stream it is the list of its chunks, or `None` for no chunks.
    """
    returns = tool.function.returns
    return Expected.of(GenericAlias(list, returns) | None if tool.streams else returns).stored()


def stored_type(stored: str | bytes, redactor: Redactor) -> tuple[str, tuple[Payload, ...]]:
    """What goes in `Call.returns`, and any payload that it refers to."""
    if isinstance(stored, str):
        return stored, ()
    payload = redactor.pack(stored)
    return payload.ref, (payload,)
