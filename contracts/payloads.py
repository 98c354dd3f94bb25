"""Content-addressed bytes. Events refer to users' values only through these references."""

import re
from hashlib import sha256
from typing import Self, TypeAlias

from attrs import field, frozen

Ref: TypeAlias = str
"""`sha256:` and the hex digest of a payload's bytes."""

REF_PATTERN = "sha256:[0-9a-f]{64}"
"""In an event's body, a JSON string that matches this whole is a reference and nothing else."""

_REF_IN_BODY = re.compile(f'[:,[]"({REF_PATTERN})"')


def ref_of(data: bytes) -> Ref:
    return "sha256:" + sha256(data).hexdigest()


def refs_in(body: str) -> list[Ref]:
    """The payloads that a stored event refers to."""
    return _REF_IN_BODY.findall(body)


@frozen
class Payload:
    ref: Ref
    data: bytes = field(repr=False)
    redactions: tuple[str, ...] = field(default=(), eq=False)
    """The rules that masked something in it."""

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(ref_of(data), data)
