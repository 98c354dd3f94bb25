"""What stands in for a value that must not be stored, or must not be shown."""

from typing import Literal, NoReturn, TypeAlias, get_args

from attrs import frozen

from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import dumps

Reason: TypeAlias = Literal["erased", "flow", "secret"]

REASONS: tuple[Reason, ...] = get_args(Reason)


@frozen(repr=False)
class Secret:
    """A secret, by name. Pass it as a tool's argument, and the tool alone gets its value."""

    name: str

    def __attrs_post_init__(self) -> None:
        if type(self.name) is not str or not self.name or not self.name.isprintable():
            raise Refusal(
                "name.invalid",
                f"This {type(self.name).__name__} can't name a secret. Give the secret's name as "
                "one line of text, such as af.Secret('API_KEY'), and never its value.",
            )

    def __repr__(self) -> str:
        return f"Secret({self.name!r})"

    def __format__(self, spec: str) -> NoReturn:
        raise TypeError(
            f"{self!r} can't be put into a string, because only a tool gets its value. Pass it "
            "to the tool as an argument of its own, and build the string there."
        )


@frozen
class Withheld:
    """What a reader gets in place of a value that was erased, or that it may not see."""

    reason: Reason

    def __attrs_post_init__(self) -> None:
        if self.reason not in REASONS:
            raise ValueError(f"{self.reason!r} is no reason to withhold. Use one of {REASONS}.")


def withheld_bytes(reason: Reason) -> bytes:
    """A payload that decodes to `Withheld(reason)` under any annotation."""
    return dumps({"$withheld": Withheld(reason).reason})
