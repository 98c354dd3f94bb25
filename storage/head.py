"""The head file: how far the database had come at its last checkpoint."""

import json
from typing import Self

from attrs import asdict, field, frozen
from attrs.validators import instance_of


@frozen
class Head:
    store: str = field(validator=instance_of(str))
    commit: int = field(validator=instance_of(int))
    hash: str = field(validator=instance_of(str))
    """That commit's hash, or the store's id before the first."""
    payloads: int = field(validator=instance_of(int))
    """The position of the last row of `payloads`."""
    journal: bool = field(validator=instance_of(bool))
    """Whether a journal may hold later commits."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        try:
            return cls(**json.loads(data))
        except (ValueError, TypeError, RecursionError):
            return None
