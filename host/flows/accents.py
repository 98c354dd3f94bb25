"""An accented letter has two spellings in Unicode, which look alike, and editors write either."""

import os
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any


def composed(data: Any, *, but: Collection[str] = ()) -> Any:
    """Text or plain data, with accents as Python reads them in a name, except under `but`."""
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


def as_on_disk(folder: Path, name: str) -> str:
    """`name`, in the spelling that a file under `folder` has. macOS finds either, and Linux one."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((one for one in spellings if os.path.lexists(folder / one)), name)
