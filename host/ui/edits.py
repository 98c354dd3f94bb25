"""The fields in which an approver changes a call's arguments, and reading them back.

A field's name says how its text is read, and has a hash of the text that it was given. So only what
the person has changed is an edit, and an argument that the page shows inexactly is left as it is.
"""

import json
from collections.abc import Iterator, Mapping
from hashlib import sha256

from attrs import frozen

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.phrases import exact, harmless
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.strict_json import parse_json

_PREFIX = "edit "
_LONGEST = 20_000


@frozen
class EditField:
    argument: str
    name: str
    text: str
    hint: str
    options: tuple[str, ...]
    """If there are any, `text` is empty, and each is sent in JSON quotes."""


def edit_fields(request: af.Request) -> Iterator[EditField]:
    if is_withheld(request):
        return
    for editable in request.editable:
        text, notation = _spelled(request.arguments.get(editable.name), editable)
        hint = editable.hint or ("text" if notation is Notation.TEXT else "JSON")
        if editable.options:
            text, how = "", "OPTION"
        else:
            how = notation.name
            is_quoted = text.startswith('"') and notation is not Notation.TEXT
            hint += ", in JSON quotes" * is_quoted
        name = _PREFIX + json.dumps([editable.name, how, _hash(text)])
        if len(text) <= _LONGEST:
            yield EditField(editable.name, name, text, hint, editable.options)


def is_withheld(request: af.Request) -> bool:
    return any(isinstance(value, af.Withheld) for value in request.arguments.values())


def _spelled(value: object, editable: af.Editable) -> tuple[str, Notation]:
    shown = readable(value)
    if isinstance(shown, str) and shown and harmless(shown, keep="\n\t") == shown:
        return shown, Notation.TEXT
    # With no type to go by, a slip in a number must not turn it into text.
    notation = Notation.COMMAND_LINE if editable.hint else Notation.JSON
    return harmless(exact(value, indent=2), keep="\n"), notation


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def edits_in(form: Mapping[str, str]) -> dict[str, Written]:
    edits = {}
    for field, text in form.items():
        if not field.startswith(_PREFIX):
            continue
        try:
            argument, how, given = map(str, parse_json(field.removeprefix(_PREFIX)))
            if _hash(text) != given:
                edits[argument] = option(text) if how == "OPTION" else Written(text, Notation[how])
        except (ValueError, TypeError, KeyError):
            raise af.Refusal("answer.invalid", "That is no field of this form.") from None
    return edits


def option(quoted: str) -> Written:
    try:
        return Written(str(parse_json(quoted)))
    except ValueError:
        raise af.Refusal("answer.invalid", "That is not one of the options.") from None
