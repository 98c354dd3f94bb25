"""A fixed set of answers, each given in its stored form."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from affidavit.contracts.reading.wording import exact
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.annotations.owntype import own_type
from affidavit.contracts.values.codec import decode_plain, encode
from affidavit.contracts.values.handwritten import parse_json
from affidavit.contracts.values.jsontext import Json, digest
from affidavit.contracts.values.stored.decoding import tag_of


def labels(choices: Sequence[Json]) -> list[str]:
    """What a person sees and types for each. No two are alike, so `1` and `"1"` differ."""
    for label in (_short, _full):
        if len(set(found := [label(choice) for choice in choices])) == len(choices):
            return found
    counts = Counter(found)
    return [text if counts[text] == 1 else f"{text} #{n}" for n, text in enumerate(found, 1)]


def index_of(value: object, choices: Sequence[Json]) -> int | None:
    """The choice that is `value`, or else the only one that is so without its class."""
    wanted = digest(encode(value, own_type(value), path="answer"))
    digests = [digest(choice) for choice in choices]
    if wanted in digests:
        return digests.index(wanted)
    return _only(choices, lambda choice: digest(encode(decode_plain(choice))) == wanted)


def index_written(text: str, choices: Sequence[Json]) -> int | None:
    """The choice with that label, or else the only one that `text` names or spells in JSON."""
    if text in (shown := labels(choices)):
        return shown.index(text)
    if (named := _only(choices, lambda choice: _member_name(choice) == text)) is not None:
        return named
    with suppress(ValueError, Refusal):
        return index_of(parse_json(text), choices)
    return None


def _only(choices: Sequence[Json], is_meant: Callable[[Json], bool]) -> int | None:
    meant = [index for index, choice in enumerate(choices) if is_meant(choice)]
    return meant[0] if len(meant) == 1 else None


def _member_name(choice: Json) -> Any:
    return choice["$enum"]["name"] if tag_of(choice) == "$enum" else None


def _short(choice: Json) -> str:
    plain = decode_plain(choice)
    if isinstance(plain, str):
        return plain if plain.strip() else exact(plain)
    return _member_name(choice) or exact(plain).strip('"')


def _full(choice: Json) -> str:
    name = _member_name(choice)
    return f"{choice['$enum']['class']}.{name}" if name else exact(decode_plain(choice))
