"""Following a run: its stored entries as `RunEvent`s, with the chunks of its streaming tools."""

from collections.abc import AsyncGenerator
from typing import Any

from attrs import define, evolve

from affidavit.actors.system import System
from affidavit.contracts.limits import checked_count, moment
from affidavit.contracts.payloads import shown
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.results import RunEvent
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.jsontext import loads
from affidavit.contracts.vocabulary import Visibility
from affidavit.runtime.reader import Reader

CHUNK = "stream.chunk"
REPLACED = "stream.replaced"


@define
class _Call:
    step: str
    tool: str
    attempt: int = 0
    streams: bool = False
    given: int = 0
    """How many chunks of this attempt the follower has had."""
    complete: bool = False


async def follow(
    system: System, reader: Reader, run_id: str, after: int
) -> AsyncGenerator[RunEvent, None]:
    checked_count("after", after, least=0)
    follower, stored, seq = _Follower(reader), await reader.stored_run(run_id), 0
    while True:
        for entry in stored.entries:
            seq = entry.seq
            for event in await follower.read(entry):
                if seq > after:
                    yield event
        goes_on = stored.live
        if not goes_on:
            if system.wake is None:
                return
            goes_on = await system.wake((reader.tenant, run_id))
        stored = await reader.watch(run_id, seq)
        if not (goes_on or stored.entries):
            return


def _call_in(fields: Any) -> dict[str, Any] | None:
    """Some kinds of event have only a call's id as their `call`, or a word as their `state`."""
    call = fields.get("call") if isinstance(fields, dict) else None
    return call if isinstance(call, dict) else None


class _Follower:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._calls: dict[str, _Call] = {}
        self._streams: dict[str, list[str]] = {}
        """By step, the ids of the calls that have given chunks since it last started."""
        self._visibility: dict[str, str] = {}

    async def read(self, entry: Entry) -> list[RunEvent]:
        body = loads(entry.body)
        if named := _call_in(body) or _call_in(body.get("state")):
            self._calls.setdefault(named["id"], _Call(named["step"], named["tool"]))
        call_id = named["id"] if named else body.get("id")
        call = self._calls.get(call_id)
        event = RunEvent(
            seq=entry.seq,
            at=moment(entry.at_us),
            kind=entry.kind,
            step=call.step if call else body.get("step"),
            tool=call.tool if call else None,
            body=body,
        )
        if entry.kind == e.StepStarted.kind:
            self._visibility[body["step"]] = body.get("visibility", Visibility.OPERATOR)
            cut = dict.fromkeys(self._streams.pop(body["step"], ()))
            return [*(n for i in cut for n in self._replace(event, i)), event]
        if call is None:
            return [event]
        if entry.kind == e.CallIntent.kind:
            notices = self._replace(event, call_id)
            call.attempt, call.streams = call.attempt + 1, body.get("streams", False)
            return [*notices, event]
        ref = body.get("chunks") or (body.get("result") if call.streams else None)
        call.complete |= entry.kind == e.CallReceipt.kind
        chunks = await self._chunks(event, call_id, ref, body.get("position", 0)) if ref else []
        return chunks if entry.kind == e.CallChunks.kind else [*chunks, event]

    def _replace(self, cause: RunEvent, call_id: str) -> list[RunEvent]:
        """Take back the chunks of an attempt that didn't finish."""
        call = self._calls[call_id]
        if call.complete or not call.given:
            return []
        call.given = 0
        return [
            evolve(
                cause, kind=REPLACED, tool=call.tool, body={"id": call_id, "attempt": call.attempt}
            )
        ]

    async def _chunks(self, cause: RunEvent, call_id: str, ref: str, first: int) -> list[RunEvent]:
        call = self._calls[call_id]
        payloads = await self._reader.payloads([ref])
        chunks: Any = decode_plain(loads(shown(payloads, ref, self._visibility[call.step])))
        if not isinstance(chunks, list):
            return []
        new = list(enumerate(chunks, first))[max(0, call.given - first) :]
        if not call.given:
            self._streams.setdefault(call.step, []).append(call_id)
        call.given = max(call.given, first + len(chunks))
        label = {"id": call_id, "attempt": call.attempt}
        return [
            evolve(cause, kind=CHUNK, body={**label, "position": n, "chunk": c}) for n, c in new
        ]
