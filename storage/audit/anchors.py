"""An anchor names one link of a hash chain: a store's commit, or an archive's batch."""

import re
from typing import NamedTuple, Self

from affidavit.contracts.refusals import Refusal

ANCHOR = re.compile(r"([0-9a-f]{32}):([0-9]{1,18}):([0-9a-f]{64}|\1)")


class Anchor(NamedTuple):
    store: str
    number: int
    hash: str
    """The store's id, before its first commit."""

    def __str__(self) -> str:
        return f"{self.store}:{self.number}:{self.hash}"

    @classmethod
    def parse(cls, text: object) -> Self:
        parsed = ANCHOR.fullmatch(text.strip()) if isinstance(text, str) else None
        if parsed is None:
            raise Refusal(
                "option.invalid",
                f"{text!r:.160} is not an anchor. Give the whole `head` of an earlier audit, which "
                "has the form STORE_ID:COMMIT_NUMBER:HASH.",
            )
        return cls(parsed[1], int(parsed[2]), parsed[3])
