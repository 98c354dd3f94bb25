"""The sizes past which a runtime refuses, and checks on the counts and times that a host sets."""

from datetime import UTC, datetime, timedelta
from typing import Any

from attrs import Attribute, field, frozen

from affidavit.contracts.refusals import Refusal

_EPOCH = datetime.fromtimestamp(0, UTC)
_LAST_US = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1)
DEEPEST_NESTING = 200
"""Levels of JSON, tags included. orjson stops at 254, which leaves room for what encloses it."""
TRIAL_SECONDS = 60.0
"""How much longer than a run has been active an upgrade may take to try it."""
MAX_ITEMS = 10_000_000
"""Items in all of a value's containers. A shared part counts each time that it is reached."""
MAX_LABELS = 32
"""On one run."""
MAX_APPENDED_ITEMS = 10_000
"""In one append to a session."""
MAX_KEY_DEPTH = 16
KEY_WAIT_SECONDS = 30.0
"""How long a call waits in its step for the write that holds its key, before its run is parked."""
MAX_SESSION_SIGNALS = 1_000
"""That a session has been sent and no run has received. Each of its runs loads them all."""
MAX_QUOTAS = 1_000
"""In one tenant."""
MAX_QUOTA_USD = 10**11
MAX_TIMEOUT_SECONDS = 36_525 * 86_400
MAX_UNRECEIVED_SIGNALS = 10_000
NOTIFY_SECONDS = 60.0
"""A call of `notify` that takes longer has failed."""


def checked_count(option: str, count: object, least: int = 1, most: int = 2**63 - 1) -> int:
    if type(count) is not int or not least <= count <= most:
        raise Refusal(
            "option.invalid",
            f"{option}={count!r:.80} is not valid. Give a whole number from {least:,} to {most:,}.",
        )
    return count


def microseconds(option: str, when: object) -> int:
    """A host's `datetime` as events give times: in microseconds since the epoch."""
    if not isinstance(when, datetime) or when.utcoffset() is None:
        raise Refusal(
            "option.invalid",
            f"{option}={when!r:.80} is not valid. Give a datetime with a time zone.",
        )
    return (when - _EPOCH) // timedelta(microseconds=1)


def wake_time_us(when: object) -> int:
    """Kept to the times that can be written in UTC. All those in the past mean the same."""
    return min(max(0, microseconds("when", when)), _LAST_US)


def moment(at_us: int) -> datetime:
    """The time that an event gives as microseconds since the epoch."""
    return _EPOCH + timedelta(microseconds=at_us)


def _within(least: int, most: int) -> Any:
    def check(_: object, limit: "Attribute[int]", value: object) -> None:
        checked_count(limit.name, value, least, most)

    return check


@frozen(kw_only=True)
class Limits:
    """What a runtime takes in. What a store already holds is read whatever these are."""

    max_payload_bytes: int = field(default=256 << 20, validator=_within(1 << 10, (1 << 31) - 1))
    max_nesting: int = field(default=DEEPEST_NESTING, validator=_within(16, DEEPEST_NESTING))
    max_plan_steps: int = field(default=100_000, validator=_within(1, 1 << 31))
    max_run_events: int = field(default=1_000_000, validator=_within(16, 1 << 31))
    max_import_bytes: int = field(default=128 << 20, validator=_within(1, 1 << 40))
    max_message_bytes: int = field(default=1 << 30, validator=_within(1 << 20, (1 << 32) - 1))

    def __attrs_post_init__(self) -> None:
        if self.max_message_bytes < 2 * self.max_payload_bytes:
            raise Refusal(
                "option.invalid",
                f"max_message_bytes ({self.max_message_bytes:,}) must be at least twice "
                f"max_payload_bytes ({self.max_payload_bytes:,}), since a payload travels between "
                "processes in one message. Change either.",
            )

    def check_payload(self, what: str, size_bytes: int) -> None:
        if size_bytes > self.max_payload_bytes:
            raise Refusal("value.limit", f"{what} can't be stored: {self.past_payload()}.")

    def past_payload(self) -> str:
        return (
            f"it takes the payload past the limit of {self.max_payload_bytes:,} bytes. Keep bulk "
            f"data elsewhere, and pass its name. {how_to_raise('max_payload_bytes')[:-1]}"
        )

    def check_plan(self, flow: str, steps: int) -> None:
        if steps > self.max_plan_steps:
            raise Refusal(
                "plan.limit",
                f"Flow {flow!r} has {steps:,} steps, past the limit of {self.max_plan_steps:,}. "
                f"Use ctx.map for work that repeats. {how_to_raise('max_plan_steps')}",
            )

    def past_events(self) -> str:
        return (
            f"The run is past the limit of {self.max_run_events:,} events. Cancel it if it is in "
            f"a loop. {how_to_raise('max_run_events')}"
        )


def checked_limits(limits: object) -> Limits:
    if not isinstance(limits, Limits | None):
        raise Refusal("option.invalid", f"limits={limits!r:.80} is not valid. Give an af.Limits.")
    return limits or Limits()


def how_to_raise(name: str) -> str:
    """The last sentence of every refusal that comes from one of these limits."""
    return (
        f"If you expect that, raise af.Limits({name}=...), "
        f"or AFFIDAVIT_{name.upper()} on the command line."
    )
