"""The tagged forms of values that hold no other values."""

import re
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Context, Decimal
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from attrs import frozen

from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.values.locations import Fault, Unfit

SURROGATE = re.compile("([\ud800-\udfff])")

# `str(Decimal)` follows the thread's context, which a host can change.
_DECIMALS = Context(capitals=1)


@frozen
class Form:
    tag: str
    kind: type
    write: Callable[[Any], Json]
    read: Callable[[Json], Any]


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can carry it, which it can't if it holds a surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _write_text(value: object) -> Json:
    """The runs between surrogates stay text, so that redaction can read them."""
    text = str(value)
    if is_unicode(text):
        return text
    parts = SURROGATE.split(text)
    return [ord(part) if index % 2 else part for index, part in enumerate(parts) if part]


def _read_text(body: Json) -> str:
    if type(body) is str:
        return body
    return "".join(chr(part) if type(part) is int else part for part in body)


def _write_bytes(data: bytes) -> str:
    return b64encode(data).decode("ascii")


def _write_clock(moment: datetime | time) -> Json:
    zone = moment.tzinfo
    details: dict[str, Json] = {}
    if type(zone) is ZoneInfo:
        details["zone"] = _zone_key(zone)
        moment = moment.replace(tzinfo=None)
    elif zone is not None:
        details |= _fixed_offset(zone)
    if moment.fold:
        details["fold"] = 1
    return {"at": moment.isoformat(), **details} if details else moment.isoformat()


def _zone_key(zone: ZoneInfo) -> str:
    try:
        return ZoneInfo(zone.key).key
    except (TypeError, ValueError, OSError, ZoneInfoNotFoundError):
        raise Fault("its ZoneInfo has no key to load it by. Use ZoneInfo(key)") from None


def _fixed_offset(zone: Any) -> dict[str, Json]:
    # pydantic parses offsets into a class of its own, which equals the same `timezone`.
    parsed = getattr(sys.modules.get("pydantic_core"), "TzInfo", None)
    if type(zone) not in (timezone, parsed):
        raise Fault(
            f"its time zone is of type {type(zone).__name__}. Use ZoneInfo or datetime.timezone"
        )
    if zone.utcoffset(None).microseconds:
        raise Fault("its offset from UTC has a fraction of a second. Use whole seconds")
    named = () if type(zone) is parsed else zone.__getinitargs__()[1:]
    return {"name": _write_text(named[0])} if named else {}


def _read_clock(kind: type[datetime] | type[time], body: Json) -> datetime | time:
    if type(body) is str:
        return kind.fromisoformat(body)
    moment: Any = kind.fromisoformat(body["at"])
    zone = moment.tzinfo
    if "zone" in body:
        try:
            zone = ZoneInfo(body["zone"])
        except ZoneInfoNotFoundError:
            raise Unfit(
                f"the time zone {body['zone']!r:.60} is not known here. Install tzdata"
            ) from None
    elif "name" in body:
        zone = timezone(moment.utcoffset(), _read_text(body["name"]))
    rebuilt: datetime | time = moment.replace(tzinfo=zone, fold=body.get("fold", 0))
    return rebuilt


def _write_path(path: PurePath) -> Json:
    """Joining can make a Windows path whose text reads as another, as `./c:a` does on 3.11."""
    parsed = type(path)(str(path))
    if (parsed.parts, str(parsed)) != (path.parts, str(path)):
        raise Fault("it would come back as another path. Store its parts, or its text")
    return _write_text(path)


def _path(tag: str, kind: type) -> Form:
    return Form(tag, kind, _write_path, lambda body: kind(_read_text(body)))


FORMS = (
    Form("$float", float, repr, float),
    # Hexadecimal takes linear time, and Python puts no limit on its length.
    Form("$int", int, hex, lambda body: int(body, 16)),
    Form("$str", str, _write_text, _read_text),
    Form("$bytes", bytes, _write_bytes, b64decode),
    Form("$bytearray", bytearray, _write_bytes, lambda body: bytearray(b64decode(body))),
    Form("$decimal", Decimal, _DECIMALS.to_sci_string, Decimal),
    Form("$uuid", UUID, str, UUID),
    Form("$date", date, date.isoformat, date.fromisoformat),
    Form("$time", time, _write_clock, lambda body: _read_clock(time, body)),
    Form("$datetime", datetime, _write_clock, lambda body: _read_clock(datetime, body)),
    Form(
        "$timedelta",
        timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda body: timedelta(*body),
    ),
    _path("$path", PosixPath),
    _path("$posixpath", PurePosixPath),
    _path("$windowspath", PureWindowsPath),
)
BY_TYPE = {form.kind: form for form in FORMS}
BY_TAG = {form.tag: form for form in FORMS}


def read(form: Form, body: Json) -> Any:
    """Python's parsers forgive a lot, so only the very spelling that we write is accepted."""
    try:
        value = form.read(body)
        if form.write(value) == body:
            return value
    except Unfit:
        raise
    except Exception:  # Each parser has its own errors, and they quote the value.
        pass
    raise Fault(f"it is not a valid {form.tag}")
