"""What may be a name, and how names join into paths.

A path says where in a run something happened. The root flow's is empty, a step's is its id under
its flow's, and each map item, child flow and call adds a segment under the path that made it.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from affidavit.contracts.refusals import Refusal

RunKey: TypeAlias = tuple[str, str]
"""A tenant and a run id. Each tenant has ids of its own."""

MAX_NAME_LENGTH = 256
ROOT = ""
MAP_SEGMENT = "map:"
CALL_SEGMENT = "call:"
CHILD_SEGMENT = "flow:"
JUDGE_SEGMENT = "check:"
UNDO_SEGMENT = "undo:"
RECONCILE_SEGMENT = CALL_SEGMENT + "reconcile"
RESERVED = (MAP_SEGMENT, CALL_SEGMENT, CHILD_SEGMENT, JUDGE_SEGMENT, UNDO_SEGMENT)
"""How the runtime's own segments begin, and no step's id may."""
CHILD_MARK = "~"
"""No run id holds it. It joins one to a child flow's digest or an artifact's path."""
REF_PATTERN = "sha256:[0-9a-f]{64}"
"""A reference to a payload. In an event's body nothing else matches it whole, so no name may."""
_REF = re.compile(REF_PATTERN)


def checked_name(what: str, name: object, *, forbidden: str = "") -> str:
    """`name`, if it can stand in an event: short, printable, and not a payload reference.

    A member of a `(str, Enum)` gives the text that it equals.
    """
    if (
        not isinstance(name, str)
        or not name.strip()
        or len(name) > MAX_NAME_LENGTH
        or not name.isprintable()
        or _REF.fullmatch(name)
        or any(character in name for character in forbidden)
    ):
        without = f", without {' or '.join(map(repr, forbidden))}" if forbidden else ""
        advice = f"Use 1 to {MAX_NAME_LENGTH} printable characters{without}"
        if isinstance(name, str) and _REF.fullmatch(name):
            advice = "It has the form of a 'sha256:' reference, which no name may"
        raise Refusal("name.invalid", f"{name!r:.80} can't be {what}. {advice}.")
    return str.__str__(name)


def as_printed(name: object) -> object:
    """A member of a `(str, Enum)` as `Class.MEMBER`, for the names that format 1 stored that way.

    Its records are found by their tenant, and matched by what their flow declares and makes.
    """
    return str(name) if isinstance(name, str) else name


def composed(data: Any, *, but: Collection[str] = ()) -> Any:
    """Text or plain data with its accents composed (NFC), except under the keys in `but`.

    Editors write an accented letter in either of two ways, and Python reads a parameter's name in
    this one. So a step's id must be spelled this way for a parameter to name it.
    """
    if isinstance(data, str):
        return unicodedata.normalize("NFC", data)
    if isinstance(data, list):
        return [composed(item, but=but) for item in data]
    if isinstance(data, dict):
        keys = list(map(composed, data))
        # Keys that differ only in that way are left, for whatever reads them to refuse.
        keys = keys if len(set(keys)) == len(keys) else list(data)
        return {
            key: value if key in but else composed(value, but=but)
            for key, value in zip(keys, data.values(), strict=True)
        }
    return data


def join(path: str, segment: str) -> str:
    return f"{path}/{segment}" if path else segment


def branch_path(path: str, kind: str, digest: str, number: int) -> str:
    """That of a child flow, a map or a map's item. `number` tells identical ones apart."""
    return join(path, f"{kind}{digest}#{number}")


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def last_segment(path: str) -> str:
    return path.rpartition("/")[2]


def step_name(path: str) -> str:
    """A step's path as people say it: the steps that lead to it, without the digests between."""
    between = (MAP_SEGMENT, CALL_SEGMENT, CHILD_SEGMENT)
    named = (part for part in path.split("/") if not part.startswith(between))
    return "/".join("undo" if part.startswith(UNDO_SEGMENT) else part for part in named)


def lineage(path: str) -> Iterator[str]:
    """`path`, then each path that encloses it, ending with the root."""
    while path:
        yield path
        path = parent(path)
    yield ROOT


def within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or lies under it."""
    return not outer or path == outer or path.startswith(outer + "/")
