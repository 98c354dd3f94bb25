"""Labels: the names that a host puts on a run, to find it, total its spending and limit it."""

from collections.abc import Mapping
from typing import TypeAlias

from affidavit.contracts.limits import MAX_LABELS
from affidavit.contracts.names import checked_name
from affidavit.contracts.refusals import Refusal

Labels: TypeAlias = tuple[tuple[str, str], ...]
"""Keys and values, in the order of the keys."""


def checked_key(key: object) -> str:
    name = checked_name("a label's key", key, forbidden="=")
    if name != name.strip():  # As in `--where "plan = free"`, which would bind no run.
        raise Refusal(
            "name.invalid", f"The label key {name!r} has a space at one end. Use {name.strip()!r}."
        )
    return name


def checked_labels(labels: object, option: str = "labels") -> Labels:
    """A host's dict, or `None`, as an event holds it."""
    if labels is None:
        return ()
    if not isinstance(labels, Mapping):
        raise Refusal(
            "option.invalid",
            f"{option} is a {type(labels).__name__}. Give a dict, such as {{'customer': '42'}}.",
        )
    if len(labels) > MAX_LABELS:
        raise Refusal(
            "option.invalid",
            f"{option} has {len(labels):,} keys, past the limit of {MAX_LABELS}. Use fewer.",
        )
    return tuple(sorted(_checked_pair(key, value) for key, value in labels.items()))


def _checked_pair(key: object, value: object) -> tuple[str, str]:
    name = checked_key(key)
    if not isinstance(value, str):
        raise Refusal(
            "name.invalid",
            f"The value of label {name!r} is of type {type(value).__name__}. Give a str.",
        )
    return name, checked_name(f"the value of label {name!r}", value)
