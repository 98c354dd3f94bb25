"""The payloads that hold a message or an error, and cutting them to size once redacted."""

from hashlib import sha256

from affidavit.contracts.payloads import storable
from affidavit.contracts.secrets.rules import MASK
from affidavit.contracts.values.jsontext import Json, dumps, loads

MOST_CHARACTERS = 50_000
_MASK_REACH = 300
_MOST_BYTES = 8 * 2**20
"""For all of one record. It has to hold the largest HTTP body that is kept, in base64."""
_SMALL = 2_000
"""What each text may still have in characters, and each part in bytes, once the room is used up."""
_TEXTS = ("message", "traceback", "text", "title")


class Detail(bytes):
    """The JSON of a message or an error, whole. `Redactor.pack` redacts it, and then cuts it."""


def detail_of(message: str) -> Detail:
    return Detail(dumps({"message": storable(message)}))


def cut(text: str, most: int = MOST_CHARACTERS) -> str:
    """`text` without its middle, if it is too long. Redact it first: no rule knows half a secret.

    It leaves room, so that an error which quotes this one isn't cut again. The hash lets a replay
    tell apart two texts that differ only in what was cut.
    """
    if len(text) <= most:
        return text
    start, end = _outside_masks(text, most * 3 // 5), _outside_masks(text, len(text) - most // 5)
    fingerprint = sha256(text[start:end].encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{text[:start]}[{end - start:,} characters cut here, hash {fingerprint}]{text[end:]}"


def _outside_masks(text: str, at: int) -> int:
    masks = MASK.finditer(text, max(at - _MASK_REACH, 0), at + _MASK_REACH)
    return next((mask.start() for mask in masks if mask.start() < at < mask.end()), at)


def bounded(data: bytes) -> bytes:
    """Cut a record down to the size limit. Redact it first, or a cut could split a secret."""
    return data if len(data) <= MOST_CHARACTERS else dumps(_SizeLimit().error(loads(data)))


class _SizeLimit:
    def __init__(self) -> None:
        self._left = _MOST_BYTES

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
