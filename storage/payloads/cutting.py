"""Where to cut a payload so that others are likely to have the same pieces.

Any cuts give the right bytes back. These depend on little but what precedes them, so a list that
has grown is cut as it was before.
"""

import re
from collections.abc import Iterator

_LONG_STRING = re.compile(rb'"[^"]{1024,}+"')
_ITEM_END = re.compile(rb'\}(?:,\{|\])|","|\],\[')
_SMALLEST_PIECE_BYTES = 256


def cuts(data: bytes) -> list[int]:
    """Rising offsets, from 0 to `len(data)`."""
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
