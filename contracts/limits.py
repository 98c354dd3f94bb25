"""The sizes past which a runtime refuses, so that a mistake costs a message and not the machine."""

from typing import Any

from attrs import Attribute, field, frozen

from affidavit.contracts.refusals import Refusal

# The stored form can't go deeper: its readers recurse, and so do those of other tools.
DEEPEST_NESTING = 200


def _within(least: int, most: int) -> Any:
    def check(_: object, limit: "Attribute[int]", value: object) -> None:
        if type(value) is not int or not least <= value <= most:
            raise Refusal(
                "option.invalid",
                f"{limit.name}={value!r:.80} is not valid. "
                f"Give a whole number from {least:,} to {most:,}.",
            )

    return check


@frozen(kw_only=True)
class Limits:
    """What a runtime takes in. What a store already holds is read whatever these are."""

    max_payload_bytes: int = field(default=256 << 20, validator=_within(1 << 10, 2 << 30))
    max_nesting: int = field(default=DEEPEST_NESTING, validator=_within(16, DEEPEST_NESTING))
    max_plan_steps: int = field(default=100_000, validator=_within(1, 1 << 31))
    max_run_events: int = field(default=2_000_000, validator=_within(16, 1 << 31))
    max_import_bytes: int = field(default=128 << 20, validator=_within(1, 1 << 40))
    max_message_bytes: int = field(default=1 << 30, validator=_within(1 << 16, (1 << 32) - 1))


def how_to_raise(name: str) -> str:
    """The last sentence of every refusal that comes from one of these limits."""
    return (
        f"If you expect that, raise af.Limits({name}=...), "
        f"or AFFIDAVIT_{name.upper()} on the command line."
    )
