"""Bounding the record of an error, as `error_writing.py` makes it, or that of a bare message."""

from affidavit.contracts.reading.cutting import MOST_CHARACTERS, cut
from affidavit.contracts.values.jsontext import Json, dumps, loads

_ROOM_BYTES = 8 * 2**20
"""For all of one record. It has to hold the largest HTTP body that is kept, in base64."""
_SMALL = 2_000
"""What each text may still have in characters, and each part in bytes, once the room is used up."""
_TEXTS = ("message", "traceback", "text", "title")


def bounded(data: bytes) -> bytes:
    """`data` must have been redacted."""
    return data if len(data) <= MOST_CHARACTERS else dumps(_Room().error(loads(data)))


class _Room:
    def __init__(self) -> None:
        self._left = _ROOM_BYTES

    @property
    def _most_characters(self) -> int:
        return MOST_CHARACTERS if self._left > 0 else _SMALL

    def error(self, fields: Json) -> Json:
        most = self._most_characters
        for key in filter(fields.get, _TEXTS):
            fields[key] = cut(fields[key], most)
            self._left -= len(fields[key])
        match fields.get("args"):
            case {"value": [{"$tuple": items}, *_]}:  # Most errors make their text from these.
                items[:] = [cut(item, most) if isinstance(item, str) else item for item in items]
        self._fit(fields, "args")
        self._fit_all(fields.get("attributes", {}))
        for line in fields.get("lines", ()):
            self._fit_all(line.get("ctx", {}))
            self._fit(line, *(key for key in line if key != "ctx"))
        self._fit(fields, "cause")
        for member in fields.get("members", ()):
            self.error(member)
        return fields

    def _fit_all(self, parts: Json) -> None:
        self._fit(parts, *parts)

    def _fit(self, parts: Json, *keys: str) -> None:
        for key in filter(parts.get, keys):
            parts[key] = self._part(parts[key])

    def _part(self, part: Json) -> Json:
        """Whole if there is room. Otherwise a string is cut, and any other value is not kept."""
        if "error" in part:
            return {"error": self.error(part["error"])}
        if (size := len(dumps(part))) <= max(self._left, _SMALL):
            self._left -= size
            return part
        match part:
            case {"value": [str(text)]}:
                text = cut(text, self._most_characters)
                self._left -= len(text)
                return {"value": [text]}
        return None
