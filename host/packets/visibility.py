"""Which of a record's payloads an operator may see."""

from collections.abc import Iterator

from attrs import fields, has

from affidavit.contracts.payloads import Ref, refs_in
from affidavit.contracts.record import events as e
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import RequestKind, Visibility
from affidavit.packets.dossier import Chain


def visible_refs(chain: Chain) -> set[Ref]:
    """Those that some place which is open to operators refers to."""
    places = _Places(chain.record)
    return {
        ref
        for entry, (event, _) in zip(chain.entries, chain.events, strict=True)
        if (refs := refs_in(entry.body))
        for ref in set(places.open_text(event, shown=True)).intersection(refs)
    }


class _Places:
    """Goes by the shape of an event and not its kind, so a new one is as hidden as its step."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._steps = {state.request.id: state.request.step for state in record.requests}
        self._steps |= {call_id: state.call.step for call_id, state in record.calls.items()}

    def open_text(self, part: object, *, shown: bool) -> Iterator[str]:
        match part:
            case str() if shown:
                yield part
            case tuple():
                for item in part:
                    yield from self.open_text(item, shown=shown)
            case e.CallInherited():
                return  # Its visibility is in the record of the run that was forked.
            case e.Admission():
                yield part.plan
            case e.RequestOpened(request_kind=RequestKind.QUESTION, call=e.Call() as call):
                yield call.arguments
        if has(kind := type(part)):
            shown = self._is_shown(part, shown)
            for field in fields(kind):
                yield from self.open_text(getattr(part, field.name), shown=shown)

    def _is_shown(self, part: object, inherited: bool) -> bool:
        if (own := getattr(part, "visibility", None)) is not None:
            return bool(own == Visibility.OPERATOR)
        path = getattr(getattr(part, "call", part), "step", None)
        path = path or self._steps.get(getattr(part, "id", ""))
        if not path:
            return inherited
        step = self._record.steps.get(path)
        return step is not None and step.started.visibility == Visibility.OPERATOR
