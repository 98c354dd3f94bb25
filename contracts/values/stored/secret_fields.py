"""pydantic's secret types. The record has a mask for each, which comes back as a stand-in."""

import sys
from functools import cache
from typing import Any

from affidavit.contracts.refusals import Refusal

LABEL = "secret-field"
MASK = f"[redacted:{LABEL}]"


def take_apart(secret: Any) -> tuple[Any, None]:
    """The value in the clear, if it is still known."""
    return MASK if isinstance(secret, _StandIn) else secret.get_secret_value(), None


def masked(value: Any) -> Any:
    """An empty one gives nothing away, and code may ask whether it was set."""
    return value if type(value) in (str, bytes) and not value else MASK


def put_together(cls: Any, value: Any, _: Any) -> Any:
    return object.__new__(_stand_in(cls)) if type(value) is str and value == MASK else cls(value)


def stands_for(kind: Any) -> Any:
    return kind.__bases__[1] if isinstance(kind, type) and _StandIn in kind.__bases__ else kind


class _StandIn:
    def get_secret_value(self) -> str:
        # To write a model as JSON, pydantic asks for the value only to see whether it is empty.
        if sys._getframe(1).f_code.co_name == "_serialize_secret_field":
            return MASK
        raise Refusal(
            "value.unrebuildable",
            f"The value of this {type(self).__name__} was kept out of the record, so this copy "
            "doesn't have it. Pass af.Secret(name) to the tool that needs it, or have that tool "
            "fetch it.",
        )

    _secret_value = property(get_secret_value)

    def __bool__(self) -> bool:
        return True

    def _display(self) -> str:
        return "**********"


@cache
def _stand_in(cls: type) -> type:
    return type(cls.__name__, (_StandIn, cls), {})
