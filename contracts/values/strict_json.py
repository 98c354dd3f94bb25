"""JSON as a person types it."""

import json
from collections import Counter
from typing import Any, NoReturn

from affidavit.contracts.refusals import Refusal


def json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        # An answer can't be taken back, so a slip in an object is not recorded as text.
        if text.lstrip().startswith(("{", "[")):
            raise Refusal(
                "answer.invalid",
                f"{text!r:.80} is not valid JSON: {error}. If it is text, put it in JSON quotes.",
            ) from None
        return text


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError` for a repeated key and for NaN, which `json` alone lets through."""
    try:
        return json.loads(
            text, object_pairs_hook=_unique, parse_constant=_not_finite, parse_float=_finite
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return found


def _finite(text: str) -> float:
    number = float(text)
    return number if abs(number) < float("inf") else _not_finite(text)


def _not_finite(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a finite number")
