"""A shape in words, for the person who must enter it."""

import json

from affidavit.contracts.answers.choices import labels
from affidavit.contracts.answers.shapes import Shape
from affidavit.contracts.reading.wording import exact, listed, shortened
from affidavit.contracts.values.codec import decode_plain

_WORDS = {
    "None": "nothing",
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "Decimal": "a number",
    "bool": "yes or no",
    "bytes": "bytes in base64",
    "UUID": "a UUID",
    "Path": "a path",
    "date": "a date such as 2025-01-31",
    "datetime": "a time such as 2025-01-31T09:00Z",
    "time": "a time of day such as 09:00",
    "timedelta": "a number of seconds",
    "dict": "a JSON object",
    "list": "a JSON list",
}
_BOUNDS = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "min_length": "at least {} long",
    "max_length": "at most {} long",
    "multiple_of": "a multiple of {}",
    "decimal_places": "with at most {} decimal places",
    "pattern": "matching {}",
}
_LONGEST = 600


def in_words(shape: Shape) -> str:
    match shape:
        case {"one_of": choices}:
            return f"one of {listed(labels(choices), most=20)}"
        case {"union": members}:
            return " or ".join(dict.fromkeys(map(in_words, filter(_can_be_entered, members))))
        case {"bounded": inner, "bounds": bounds}:
            limits = (_BOUNDS[name].format(limit) for name, limit in bounds.items())
            return f"{in_words(inner)}, {' and '.join(limits)}"
        case {"pydantic": name}:
            return f"a valid {name}"
        case dict():
            return f"JSON like {shortened(_outline(shape), _LONGEST)}"
    return _WORDS.get(shape, "any value")


def _can_be_entered(shape: Shape) -> bool:
    return not (isinstance(shape, dict) and shape.get("fields", ()) is None)


def _outline(shape: Shape) -> str:
    match shape:
        case {"one_of": choices}:
            return " | ".join(exact(decode_plain(choice)) for choice in choices)
        case {"union": members}:
            return " | ".join(map(_outline, filter(_can_be_entered, members)))
        case {"bounded": inner}:
            return _outline(inner)
        case {"pydantic": name}:
            return str(name)
        case {"each": each}:
            return f"[{_outline(each)}, ...]"
        case {"items": items}:
            return f"[{', '.join(map(_outline, items))}]"
        case {"keys": keys, "values": values}:
            return f"{{{_outline(keys)}: {_outline(values)}, ...}}"
        case {"fields": list(fields)}:
            parts = (
                f"{json.dumps(key, ensure_ascii=False)}{'' if required else '?'}: {_outline(part)}"
                for key, part, required in fields
            )
            return f"{{{', '.join(parts)}}}"
    return "null" if shape == "None" else str(shape or "...")
