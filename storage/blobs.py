"""Payloads as blobs: cut into pieces where others are likely to have the same, each stored once.

A large payload is a recipe: a prefix of itself, then the pieces after that. The prefix of the
first n pieces is a blob too, when n is a multiple of four, and builds on the prefix that is
shorter by the largest power of four that divides n. So a transcript that grows reuses its
prefixes, and the chain under any of them has a length logarithmic in n.

Any cuts give the right bytes back. These depend on little but what precedes them, so a list that
has grown is cut as it was before.
"""

import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple

from affidavit.contracts.payloads import Payload, Ref, ref_of, shared_length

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


_LOOKAHEAD_BYTES = 1100
"""How far past a cut the bytes can be that decide it: enough to tell whether a string is long."""


def cuts(data: bytes, start: int = 0) -> list[int]:
    """Where to cut it into pieces: rising offsets, from `start`, which is one, to `len(data)`."""
    rest = data[start:].replace(b'\\"', b"__")
    found = [0]
    for string in _LONG_STRING.finditer(rest):
        found += _item_ends(rest, found[-1], string.start(), start)
        found += string.span()
    found += _item_ends(rest, found[-1], len(rest), start)
    return [start + at for at in dict.fromkeys([*found, len(rest)])]


def _item_ends(data: bytes, at: int, end: int, before: int) -> Iterator[int]:
    # Pieces grow with the offset, or a long list of tiny items would cost more cut than whole.
    while item := _ITEM_END.search(data, at + max(_SMALLEST_PIECE_BYTES, (before + at) >> 12), end):
        at = item.start()
        yield at


SMALLEST_SHARED_BYTES = 2048
LARGEST_SHARED_BYTES = 16 << 20
"""Searching for cuts holds the interpreter's lock, so anything larger is kept whole."""

_RADIX = 4
_REMEMBERED_BLOBS = 1 << 15
_SMALLEST_KEPT_BYTES = 8 << 10
_KEPT_PAYLOADS, _KEPT_BYTES = 256, 32 << 20


class _Cut(NamedTuple):
    """A payload in pieces."""

    tenant: str
    data: bytes
    offsets: list[int]
    hashes: list[Any]
    """The state of SHA-256 after each multiple of four pieces, from none, short of the whole."""
    half: memoryview
    """A payload that starts with this is taken to go on from it."""

    def prefix_ref(self, pieces: int) -> Ref:
        return ref_from(self.hashes[pieces // _RADIX].digest())


def _cut(tenant: str, data: bytes, earlier: _Cut | None) -> _Cut:
    """What it shares with `earlier` is neither searched nor hashed again."""
    offsets, hashes, view = [0], [sha256()], memoryview(data)
    if earlier:
        settled = bisect_right(
            earlier.offsets, shared_length(data, earlier.data) - _LOOKAHEAD_BYTES
        )
        offsets = earlier.offsets[:settled]
        hashes = earlier.hashes[: (settled - 1) // _RADIX + 1]
    offsets[-1:] = cuts(data, offsets[-1])
    for count in range(len(hashes) * _RADIX, len(offsets) - 1, _RADIX):
        hashes.append(hashes[-1].copy())
        hashes[-1].update(view[offsets[count - _RADIX] : offsets[count]])
    return _Cut(tenant, data, offsets, hashes, view[: len(data) // 2])


class Deduplicator:
    """Remembers recent blobs. One that it forgot is journalled again, but gets no second row."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[str, Ref], None] = OrderedDict()
        self._kept: list[_Cut] = []
        """The last large payloads, oldest first, each until one goes on from it."""
        self._kept_bytes = 0

    def new_blobs(self, tenant: str, payload: Payload) -> list[Blob]:
        """The payload's blobs that weren't seen before, parts first. All must be stored."""
        ref, data = payload.ref, payload.data
        if not self._is_new(tenant, ref):
            return []
        shared = SMALLEST_SHARED_BYTES <= len(data) <= LARGEST_SHARED_BYTES
        if shared and len((cut := self._cut(tenant, data)).offsets) > 2:
            return list(self._chain(cut, ref))
        return [Blob(tenant, ref, len(data), Form.INLINE, data)]

    def pieces_to_store(self, tenant: str, payload: Payload, within_bytes: int) -> list[int] | None:
        """The sizes of all the pieces that `new_blobs` could give, if that is quickly told.

        It is for a payload that differs from a recent one only `within_bytes` of its end.
        """
        data = payload.data
        index = self._earlier(tenant, data) if len(data) <= LARGEST_SHARED_BYTES else None
        if index is None or not self._kept[index].data.startswith(memoryview(data)[:-within_bytes]):
            return None
        cut = self._cut(tenant, data)
        start = (len(cut.offsets) - 2) // _RADIX * _RADIX
        while start and (prefix := (tenant, cut.prefix_ref(start))) not in self._recent:
            start = _base(start)
        if start:
            self._recent.move_to_end(prefix)  # So that it isn't forgotten in the meantime.
        return [end - at for at, end in pairwise(cut.offsets[start:])]

    def _earlier(self, tenant: str, data: bytes) -> int | None:
        for index in reversed(range(len(self._kept))):
            if data.startswith(self._kept[index].half) and self._kept[index].tenant == tenant:
                return index
        return None

    def _cut(self, tenant: str, data: bytes) -> _Cut:
        if len(data) < _SMALLEST_KEPT_BYTES:
            return _cut(tenant, data, None)
        index = self._earlier(tenant, data)
        if index is not None and self._kept[index].data is data:
            return self._kept[index]
        earlier = None if index is None else self._forget(index)
        self._kept.append(cut := _cut(tenant, data, earlier))
        self._kept_bytes += len(data)
        while len(self._kept) > _KEPT_PAYLOADS or self._kept_bytes > _KEPT_BYTES:
            self._forget(0)
        return cut

    def _forget(self, index: int) -> _Cut:
        self._kept_bytes -= len(self._kept[index].data)
        return self._kept.pop(index)

    def _chain(self, cut: _Cut, ref: Ref) -> Iterator[Blob]:
        tenant, data, offsets = cut.tenant, cut.data, cut.offsets
        end = len(offsets) - 1
        start = (end - 1) // _RADIX * _RADIX
        links = [(start, end, ref)]
        while start and self._is_new(tenant, prefix := cut.prefix_ref(start)):
            start, end = _base(start), start
            links.append((start, end, prefix))
        for start, end, whole in reversed(links):
            parts = [cut.prefix_ref(start)] if start else []
            for index in range(start, end):
                piece = data[offsets[index] : offsets[index + 1]]
                parts.append(ref_of(piece))
                if self._is_new(tenant, parts[-1]):
                    yield Blob(tenant, parts[-1], len(piece), Form.INLINE, piece)
            digests = b"".join(map(digest_of, parts))
            yield Blob(tenant, whole, offsets[end], Form.RECIPE, digests)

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


def _base(count: int) -> int:
    """The length of the prefix that the prefix of `count` pieces builds on."""
    step = _RADIX
    while count % (step * _RADIX) == 0:
        step *= _RADIX
    return count - step


_BATCH_BLOBS, _BATCH_BYTES = 1024, 64 << 20


def in_batches(blobs: Iterable[Blob]) -> Iterator[list[Blob]]:
    """As many at a time as can be fetched from a payload store together."""
    batch: list[Blob] = []
    size = 0
    for blob in blobs:
        if batch and (len(batch) == _BATCH_BLOBS or size + blob.size > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(blob)
        size += blob.size
    if batch:
        yield batch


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
