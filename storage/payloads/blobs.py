"""What is stored under a reference."""

from enum import IntEnum
from typing import NamedTuple

from affidavit.contracts.payloads import Ref

_SCHEME = "sha256:"
_DIGEST_BYTES = 32


class Form(IntEnum):
    """The numbers are part of the journal's format."""

    INLINE = 0
    RECIPE = 1
    """A concatenation of two or more other blobs."""
    EXTERNAL = 2
    """In the `PayloadStore`."""


class Blob(NamedTuple):
    tenant: str
    ref: Ref
    size: int
    form: Form
    content: bytes
    """Its bytes, the digests of a recipe's parts, or nothing if it is external."""

    @property
    def parts(self) -> list[Ref]:
        if self.form is not Form.RECIPE:
            return []
        starts = range(0, len(self.content), _DIGEST_BYTES)
        return [ref_from(self.content[start : start + _DIGEST_BYTES]) for start in starts]


def digest_of(ref: Ref) -> bytes:
    return bytes.fromhex(ref[len(_SCHEME) :])


def ref_from(digest: bytes) -> Ref:
    return _SCHEME + digest.hex()
