"""What a call expects from a person: how that is recorded, and how an answer is held to it."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum, auto
from typing import Any, Self

from attrs import frozen

from affidavit.contracts.answers import shapes
from affidavit.contracts.answers.conversion import fitted, from_json, from_text, retyped
from affidavit.contracts.answers.shapes import ANY, PLAIN, UNKNOWN, Shape, in_words, shape_of
from affidavit.contracts.limits import Limits
from affidavit.contracts.payloads import Ref, read_object
from affidavit.contracts.record.calls import ASK
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.jsontext import Json, dumps
from affidavit.contracts.values.locations import Fault
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.values.strict_json import parse_json


class Notation(Enum):
    TEXT = auto()
    """Read by the type. With none, it is the text itself."""
    JSON = auto()
    COMMAND_LINE = auto()
    """JSON if that fits the type, and otherwise as `TEXT`."""


@frozen
class Written:
    """An answer as a person typed it."""

    text: str
    notation: Notation = Notation.TEXT


@frozen
class Expected:
    name: str | None = None
    shape: Shape = UNKNOWN
    required: bool = False
    """An empty field is refused, although `None` fits: for a question with no type."""

    @classmethod
    def of(cls, annotation: Any) -> Self:
        return cls(describe(annotation), shape_of(annotation))

    def stored(self) -> str | bytes:
        """A name for `Call.returns`, or else the payload that it is to refer to."""
        if isinstance(self.shape, str):
            return self.shape
        return dumps({"name": self.name, "shape": self.shape})

    @property
    def hint(self) -> str | None:
        return None if self.shape in (ANY, UNKNOWN) else in_words(self.shape)

    @property
    def options(self) -> tuple[str, ...]:
        if self.shape == "bool":
            return "yes", "no"
        return tuple(shapes.labels(self._choices or ()))

    def accept(self, given: object, what: str, limits: Limits, replaces: object = None) -> Json:
        """The stored form of a value or a `Written`. Refuses one that doesn't fit."""
        try:
            if self._choices is not None:
                return self._chosen(given, self._choices)
            if not isinstance(given, Written):
                value = fitted(given, self.shape)
            else:
                value = retyped(self._read(given), replaces)
                if replaces is not None and not isinstance(value, str):
                    _check_no_digit_is_lost(given.text)
        except Fault as fault:
            where = "" if fault.path() == "$" else f" at {fault.path()}"
            message = f"The {what} doesn't fit{where}: {fault.reason}. The request is still open."
            raise Refusal("answer.invalid", message) from None
        return encode(value, own_type(value), path=what, limits=limits)

    @property
    def _choices(self) -> list[Json] | None:
        return self.shape.get("one_of") if isinstance(self.shape, dict) else None

    def _chosen(self, given: object, offered: list[Json]) -> Json:
        if isinstance(given, Written):
            index, given = shapes.index_written(given.text, offered), given.text
        else:
            index = shapes.index_of(given, offered)
        if index is None:
            raise Fault(f"{given!r:.80} is not {self.hint}")
        return offered[index]

    def _read(self, written: Written) -> Any:
        text, shape = written.text, self.shape
        if written.notation is not Notation.COMMAND_LINE and not text.strip():
            # An empty field is no value, and never empty text.
            if self.required:
                raise Fault("nothing was entered")
            return fitted(None, shape)
        if written.notation is Notation.JSON:
            return from_json(text, shape)
        if written.notation is Notation.COMMAND_LINE:
            if self.hint is None:
                return _json_or_text(text)
            with suppress(Fault):
                return from_json(text, shape)
        return from_text(text, shape)


def _check_no_digit_is_lost(text: str) -> None:
    """A number in an object is read as a float, though its class may make a `Decimal` of it."""
    numbers: list[str] = []
    try:
        value = parse_json(text, numbers.append)
    except ValueError:
        return
    rounded = [number for number in numbers if Decimal(number) != Decimal(repr(float(number)))]
    if rounded and isinstance(value, dict | list):
        raise Fault(f"{rounded[0]:.40} would be rounded. Put it in quotes")


def _json_or_text(text: str) -> Any:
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


def refs_of_expected(call: Call) -> set[Ref]:
    refs = {call.arguments} if call.tool == ASK else set()
    return refs if call.returns in (UNKNOWN, *PLAIN) else refs | {call.returns}


def expected_of(call: Call, payloads: Mapping[Ref, bytes]) -> Expected:
    if call.returns in (UNKNOWN, ANY):
        expected = Expected(None, call.returns)
    elif call.returns in PLAIN:
        expected = Expected(call.returns, call.returns)
    else:
        fields = read_object(payloads[call.returns])
        expected = Expected(fields.get("name"), fields.get("shape", UNKNOWN))
    if call.tool != ASK:
        return expected
    if (offered := read_object(payloads[call.arguments]).get("choices")) is not None:
        return Expected(expected.name, {"one_of": offered})
    return expected if expected.name else Expected(None, ANY, required=True)
