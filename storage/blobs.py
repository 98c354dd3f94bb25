"""Payloads as blobs: cut into pieces where others are likely to have the same, each stored once.

A large payload is a recipe: a prefix of itself, then the pieces after that. The prefix of the
first n pieces is a blob too, when n is a multiple of four, and builds on the prefix that is
shorter by the largest power of four that divides n. So a transcript that grows reuses its
prefixes, and the chain under any of them has a length logarithmic in n.

Any cuts give the right bytes back. These depend on little but what precedes them, so a list that
has grown is cut as it was before.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from affidavit.contracts.payloads import Payload, Ref, ref_of

_SCHEME = "sha256:"
_DIGEST_BYTES = 32

LARGEST_INLINE_BYTES = 16 << 10
"""DuckDB reads 2,048 rows at a time, and several such batches must fit in its memory limit."""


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


_LONG_STRING = re.compile(rb'"[^"]{1024,}+"')
_ITEM_END = re.compile(rb'\}(?:,\{|\])|","|\],\[')
_SMALLEST_PIECE_BYTES = 256


def cuts(data: bytes) -> list[int]:
    """Where to cut it into pieces: rising offsets, from 0 to `len(data)`."""
    unescaped = data.replace(b'\\"', b"__")
    found = [0]
    for string in _LONG_STRING.finditer(unescaped):
        found += _item_ends(unescaped, found[-1], string.start())
        found += string.span()
    found += _item_ends(unescaped, found[-1], len(data))
    return list(dict.fromkeys([*found, len(data)]))


def _item_ends(data: bytes, start: int, end: int) -> Iterator[int]:
    # Pieces grow with the offset, or a long list of tiny items would cost more cut than whole.
    while item := _ITEM_END.search(data, start + max(_SMALLEST_PIECE_BYTES, start >> 12), end):
        start = item.start()
        yield start


SMALLEST_SHARED_BYTES = 2048
LARGEST_SHARED_BYTES = 16 << 20
"""Searching for cuts holds the interpreter's lock, so anything larger is kept whole."""

_RADIX = 4
_REMEMBERED_BLOBS = 1 << 15


class Deduplicator:
    """Remembers recent blobs. One that it forgot is journalled again, but gets no second row."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[str, Ref], None] = OrderedDict()

    def new_blobs(self, tenant: str, payload: Payload) -> list[Blob]:
        """The payload's blobs that weren't seen before, parts first. All must be stored."""
        ref, data = payload.ref, payload.data
        if not self._is_new(tenant, ref):
            return []
        shared = SMALLEST_SHARED_BYTES <= len(data) <= LARGEST_SHARED_BYTES
        if shared and len(offsets := cuts(data)) > 2:
            return list(self._chain(tenant, payload, offsets))
        return [Blob(tenant, ref, len(data), Form.INLINE, data)]

    def _chain(self, tenant: str, payload: Payload, offsets: list[int]) -> Iterator[Blob]:
        data = payload.data
        prefixes = _prefix_refs(data, offsets)
        end = len(offsets) - 1
        prefixes[end] = payload.ref
        start = (end - 1) // _RADIX * _RADIX
        links = [(start, end)]
        while start and self._is_new(tenant, prefixes[start]):
            start, end = _base(start), start
            links.append((start, end))
        for start, end in reversed(links):
            parts = [prefixes[start]] if start else []
            for index in range(start, end):
                piece = data[offsets[index] : offsets[index + 1]]
                parts.append(ref_of(piece))
                if self._is_new(tenant, parts[-1]):
                    yield Blob(tenant, parts[-1], len(piece), Form.INLINE, piece)
            digests = b"".join(map(digest_of, parts))
            yield Blob(tenant, prefixes[end], offsets[end], Form.RECIPE, digests)

    def _is_new(self, tenant: str, ref: Ref) -> bool:
        """Whether it wasn't seen before. Asking counts as seeing it."""
        key = tenant, ref
        if key in self._recent:
            self._recent.move_to_end(key)
            return False
        self._recent[key] = None
        if len(self._recent) > _REMEMBERED_BLOBS:
            self._recent.popitem(last=False)
        return True


def _prefix_refs(data: bytes, offsets: list[int]) -> dict[int, Ref]:
    """The reference of each prefix that may be a blob, by its number of pieces."""
    hasher, view, refs = sha256(), memoryview(data), {}
    for count in range(_RADIX, len(offsets) - 1, _RADIX):
        hasher.update(view[offsets[count - _RADIX] : offsets[count]])
        refs[count] = ref_from(hasher.digest())
    return refs


def _base(count: int) -> int:
    """The length of the prefix that the prefix of `count` pieces builds on."""
    step = _RADIX
    while count % (step * _RADIX) == 0:
        step *= _RADIX
    return count - step


def with_parts(
    refs: Iterable[Ref], find: Callable[[set[Ref]], Mapping[Ref, Blob]]
) -> dict[Ref, Blob]:
    """These blobs and all that they are made from. `find` is called once for each level."""
    blobs: dict[Ref, Blob] = {}
    wanted = set(refs)
    while wanted:
        level = find(wanted)
        blobs.update(level)
        wanted = {part for blob in level.values() for part in blob.parts if part not in blobs}
    return blobs


def assemble(ref: Ref, blobs: Mapping[Ref, Blob]) -> bytes | None:
    """A payload's bytes, unchecked. `None` if a part is missing or the recipes don't add up."""
    pieces, stack = [], [ref]
    while stack:
        blob = blobs.get(stack.pop())
        if blob is None or (blob.form is Form.RECIPE and not _adds_up(blob, blobs)):
            return None
        if blob.form is Form.RECIPE:
            stack += reversed(blob.parts)
        else:
            pieces.append(blob.content)
    return b"".join(pieces)


def _adds_up(recipe: Blob, blobs: Mapping[Ref, Blob]) -> bool:
    """Parts that are each smaller than the whole can't lead round in a circle."""
    sizes = [blobs[part].size if part in blobs else 0 for part in recipe.parts]
    return len(sizes) > 1 and min(sizes) > 0 and sum(sizes) == recipe.size <= LARGEST_SHARED_BYTES
