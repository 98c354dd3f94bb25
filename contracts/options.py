"""Checking the counts and times that a host gives as options."""

from datetime import UTC, datetime, timedelta

from affidavit.contracts.refusals import Refusal

_EPOCH = datetime.fromtimestamp(0, UTC)


def checked_count(option: str, count: object, least: int = 1, most: int = 2**63 - 1) -> int:
    if type(count) is not int or not least <= count <= most:
        raise Refusal(
            "option.invalid",
            f"{option}={count!r:.80} is not valid. Give a whole number from {least:,} to {most:,}.",
        )
    return count


def microseconds(option: str, moment: object) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise Refusal(
            "option.invalid",
            f"{option}={moment!r:.80} is not valid. Give a datetime with a time zone.",
        )
    return (moment - _EPOCH) // timedelta(microseconds=1)
