"""A person's edit of a call's arguments: what can be edited, and what an edit has changed."""

from collections.abc import Iterable, Mapping
from typing import Any

from affidavit.contracts.answers.expectations import Expected
from affidavit.contracts.answers.shapes import Shape, shape_of
from affidavit.contracts.limits import Limits
from affidavit.contracts.payloads import Ref, read_object, withheld_for
from affidavit.contracts.phrases import listed
from affidavit.contracts.record.events import RequestOpened, RunStarted
from affidavit.contracts.record.state import RequestState
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.results import Editable
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import holds, holds_mask
from affidavit.contracts.values.codec import decode_plain
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.values.stored import library
from affidavit.contracts.vocabulary import RequestKind


def is_secret(tree: Json) -> bool:
    """Whether a stored value has a secret's name or mask anywhere in it."""
    data = dumps(tree)
    return holds(data, b'$secret"') or holds(data, library.MASK.encode()) or holds_mask(data)


def stored_types(annotations: Mapping[str, Any]) -> bytes:
    """The payload of `RequestOpened.editable`."""
    return dumps({name: shape_of(hint, with_aliases=True) for name, hint in annotations.items()})


def _shapes(request: RequestOpened, payloads: Mapping[Ref, bytes]) -> dict[str, Shape]:
    assert request.call is not None
    stored = read_object(payloads[request.editable or request.call.arguments])
    if withheld_for(stored):
        return {}
    if request.editable:
        return stored
    # The record has no types, so only the flow can judge the values.
    return {name: Expected().shape for name, tree in stored.items() if not is_secret(tree)}


def editable_of(request: RequestOpened, payloads: Mapping[Ref, bytes]) -> tuple[Editable, ...]:
    if request.request_kind not in (RequestKind.APPROVAL, RequestKind.REPEAT):
        return ()
    each = ((name, Expected(None, shape)) for name, shape in _shapes(request, payloads).items())
    return tuple(Editable(name=name, hint=of.hint, options=of.options) for name, of in each)


def edited_arguments(
    request: RequestOpened,
    changes: Mapping[str, object],
    payloads: Mapping[Ref, bytes],
    redactor: Redactor,
    limits: Limits,
) -> bytes | None:
    """All the call's arguments, with `changes` made. `None` if they change nothing."""
    assert request.call is not None
    asked = read_object(payloads[request.call.arguments])
    if withheld_for(asked):
        raise _refusal(f"The arguments of {request.call.tool} were erased, and can't be edited.")
    shapes = _shapes(request, payloads)
    edited = dict(asked)
    for name, value in changes.items():
        if name not in shapes:
            raise _refusal(
                f"{name!r:.80} is no argument of {request.call.tool} that can be edited."
                f"{suggestion(str(name), shapes)} Bound, unrecorded and secret arguments can't "
                f"be. These can: {listed(shapes, most=20) if shapes else 'none'}."
            )
        expected, old = Expected(None, shapes[name]), decode_plain(asked.get(name))
        tree = edited[name] = expected.accept(value, f"argument {name}", limits, old)
        if is_secret(tree) or redactor.pack(dumps({name: tree})).redactions:
            raise _refusal(f"The argument {name} holds a secret, which an edit can't give a tool.")
    return dumps(edited) if changed(asked, edited) else None


def changed(asked: Mapping[str, Json], edited: Mapping[str, Json]) -> dict[str, Json]:
    """The members of `edited` that differ. They are compared as JSON, where 1 is not `true`."""
    return {
        name: tree
        for name, tree in edited.items()
        if name not in asked or dumps(tree) != dumps(asked[name])
    }


def edited_calls(
    started: RunStarted, requests: Iterable[RequestState]
) -> tuple[tuple[str, str], ...]:
    """The value of `RunStarted.edited` for code that takes over after these requests."""
    calls = (state.request.call for state in requests if state.answer and state.answer.edited)
    return tuple(sorted({*started.edited, *((call.tool, call.digest) for call in calls if call)}))


def _refusal(message: str) -> Refusal:
    return Refusal("answer.invalid", f"{message} The request is still open.")
