"""Splits payloads into the blobs that are not yet stored.

A large payload is a recipe: a prefix of itself, then the pieces after that. The prefix of the
first n pieces is a blob too, when n is a multiple of four, and builds on the prefix that is
shorter by the largest power of four that divides n. So a transcript that grows reuses its
prefixes, and the chain under any of them has a length logarithmic in n.
"""

from collections import OrderedDict
from collections.abc import Iterator
from hashlib import sha256

from affidavit.contracts.payloads import Payload, Ref, ref_of
from affidavit.storage.payloads.blobs import Blob, Form, digest_of, ref_from
from affidavit.storage.payloads.cutting import cuts

SMALLEST_SHARED_BYTES = 2048
LARGEST_SHARED_BYTES = 16 << 20
"""Searching for cuts holds the interpreter's lock, so anything larger is kept whole."""

_RADIX = 4
_REMEMBERED_BLOBS = 1 << 15


class Sharing:
    """Remembers recent blobs. One that it forgot is journalled again, and dropped by the fold."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[str, Ref], None] = OrderedDict()

    def new_blobs(self, tenant: str, payload: Payload) -> list[Blob]:
        """Each comes after its parts. The caller must store them all."""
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
        """From now on it isn't."""
        key = tenant, ref
        if key in self._recent:
            self._recent.move_to_end(key)
            return False
        self._recent[key] = None
        if len(self._recent) > _REMEMBERED_BLOBS:
            self._recent.popitem(last=False)
        return True


def _prefix_refs(data: bytes, offsets: list[int]) -> dict[int, Ref]:
    """By their number of pieces."""
    hasher, view, refs = sha256(), memoryview(data), {}
    for count in range(_RADIX, len(offsets) - 1, _RADIX):
        hasher.update(view[offsets[count - _RADIX] : offsets[count]])
        refs[count] = ref_from(hasher.digest())
    return refs


def _base(count: int) -> int:
    step = _RADIX
    while count % (step * _RADIX) == 0:
        step *= _RADIX
    return count - step
