"""The record of the erasures in one batch, each of which replaces its file of payloads.

An amendment is claimed before the file is replaced, and entered afterwards. So at any moment the
file is one that the record allows, and an older one can't be put back unnoticed.
"""

import re
from typing import Self

from attrs import frozen

from affidavit.contracts.values.annotations.converter import unstructure
from affidavit.contracts.values.jsontext import dumps
from affidavit.storage.archive.ledger import Batch, Ledger, damaged, tenant_folder

_NAME = re.compile(r".*/([0-9]{10})\.(json|claim)")


@frozen(kw_only=True)
class Amendment:
    format: int
    by: str | None
    """`None` for runs that the store had erased before it archived them."""
    at_us: int
    runs: tuple[str, ...]
    """With those of the amendments before it."""
    payloads: str
    """The hash of the new file."""


@frozen
class Amendments:
    """Those of one batch, as they were when this was made. They are numbered from 1."""

    ledger: Ledger
    batch: Batch
    claimed: int
    entered: int
    """The highest numbers. An earlier claim that was never entered has been overtaken."""

    @classmethod
    def of(cls, ledger: Ledger, batch: Batch) -> Self:
        names = ledger.bucket.names(_folder(ledger, batch))
        found = [(int(match[1]), match[2]) for match in map(_NAME.fullmatch, names) if match]
        claimed = max((number for number, _ in found), default=0)
        entered = max((number for number, suffix in found if suffix == "json"), default=0)
        return cls(ledger, batch, claimed, entered)

    def runs(self, number: int) -> set[str]:
        return set(self._read(number).runs) if number else set()

    def allow(self, payloads_hash: str) -> bool:
        """Whether the file may be this one, at any time since they were listed."""
        if not self.entered and payloads_hash == self.batch.files.get("payloads"):
            return True
        numbers = range(self.entered or 1, self.of(self.ledger, self.batch).claimed + 1)
        return any(self._read(number).payloads == payloads_hash for number in numbers)

    def check(self) -> None:
        for number in range(1, self.claimed + 1):
            self._read(number)

    def claim_next(self, amendment: Amendment) -> bool:
        return self._create_next("claim", amendment)

    def enter_next(self, amendment: Amendment) -> None:
        self._create_next("json", amendment)

    def _create_next(self, suffix: str, amendment: Amendment) -> bool:
        name = self._name(self.claimed + 1, suffix)
        return self.ledger.bucket.create(name, dumps(unstructure(amendment)))

    def _read(self, number: int) -> Amendment:
        claim, entry = self._name(number, "claim"), self._name(number, "json")
        amendment: Amendment | None = self.ledger.read(claim, Amendment)
        if amendment is None:
            raise damaged(f"{claim} is missing")
        if self.ledger.read(entry, Amendment) not in (None, amendment):
            raise damaged(f"{entry} doesn't match its claim")
        return amendment

    def _name(self, number: int, suffix: str) -> str:
        return f"{_folder(self.ledger, self.batch)}/{number:010}.{suffix}"


def _folder(ledger: Ledger, batch: Batch) -> str:
    return f"{tenant_folder(ledger.tenant)}/erasures/{ledger.store}/{batch.number:010}"
