"""The files that `--junit` and `--html` name."""

import os
from pathlib import Path
from typing import Self

from attrs import frozen

from affidavit.contracts.refusals import Refusal

_SUFFIXES = {"--junit": (".xml",), "--html": (".html", ".htm")}


@frozen
class ReportFile:
    option: str
    name: str

    @classmethod
    def emptied(cls, option: str, name: str) -> Self:
        """Call it before the work: it fails early, and leaves no earlier results behind."""
        file = cls(option, name)
        file.write("")
        return file

    def write(self, text: str) -> None:
        path, suffixes = Path(os.path.expanduser(self.name)), _SUFFIXES[self.option]
        try:
            # A slip such as `--junit flow.py` must not cost the user that file.
            if path.is_file() and path.stat().st_size and path.suffix.lower() not in suffixes:
                raise OSError(f"it exists, and isn't an {suffixes[0]} file")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except (OSError, ValueError) as error:
            raise Refusal(
                "option.invalid",
                f"{self.option} can't write {self.name!r}: {error}. Give another path.",
            ) from None
