"""The head file: how far the database had come at its last checkpoint."""

import json
from collections.abc import Mapping
from typing import Self

from attrs import asdict, field, frozen, validators

from affidavit.storage.failures import NewerFormat

FORMAT = 1


def _is_count(_head: object, _field: object, value: int) -> None:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")


@frozen
class Head:
    format: int = field(default=FORMAT, validator=validators.in_([FORMAT]), kw_only=True)
    store: str = field(validator=validators.instance_of(str))
    commit: int = field(validator=_is_count)
    hash: str = field(validator=validators.instance_of(str))
    """That commit's hash, or the store's id before the first."""
    payloads: int = field(validator=_is_count)
    """The position of the last row of `payloads`."""
    journal: bool = field(validator=validators.instance_of(bool))
    """Whether a journal may hold later commits."""
    backup: int | None = field(default=None, validator=validators.optional(_is_count))
    """In a backup, the position of the last event that it was made with."""
    confirmed_by: Mapping[str, str] | None = field(
        default=None, validator=validators.optional(validators.instance_of(dict))
    )
    """By tenant, who said that its runs did nothing after that. "" stands for all."""
    backup_id: str | None = field(
        default=None, validator=validators.optional(validators.matches_re("[0-9a-f]{32}"))
    )
    """Names a backup's part of a payload store, since it has the id of the store that it copies."""

    def is_in_doubt(self, tenant: str) -> bool:
        return self.backup is not None and not {"", tenant} & (self.confirmed_by or {}).keys()

    def encode(self) -> bytes:
        fields = asdict(self, filter=lambda _, value: value is not None)
        return json.dumps(fields).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """`None` if it is unreadable. Raises `NewerFormat`."""
        try:
            match fields := json.loads(data):
                case {"format": int(found)} if found > FORMAT:
                    raise NewerFormat("head", found, FORMAT)
            return cls(**fields)
        except (ValueError, TypeError, RecursionError):
            return None
