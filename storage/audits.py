"""What audits of stores and of archives share: the list of problems, and anchors."""

import re
from collections.abc import Hashable
from typing import NamedTuple, Self

from affidavit.contracts.refusals import Refusal

MOST_PROBLEMS = 50


class TooMany(Exception):
    """Ends an audit that has found as many problems as a report can list."""


class AuditProblems:
    """With a tenant as `viewer`, other tenants' problems are reported without their details."""

    def __init__(self, viewer: str | None) -> None:
        self._viewer = viewer
        self._texts: dict[Hashable, str] = {}
        self._hidden: set[Hashable] = set()

    def __bool__(self) -> bool:
        return bool(self._texts or self._hidden)

    def __contains__(self, subject: Hashable) -> bool:
        return subject in self._texts or subject in self._hidden

    def sees(self, tenant: str | None) -> bool:
        return tenant is None or self._viewer in (None, tenant)

    def add(self, tenant: str | None, text: str, subject: Hashable = None) -> None:
        """Only the first problem of each `subject` is kept. With no tenant, it is the store's."""
        if self.sees(tenant):
            where = f" (tenant {tenant})" if tenant is not None and self._viewer is None else ""
            self._texts.setdefault(subject or text, text + where)
        else:
            self._hidden.add(subject or text)
        if len(self._texts) >= MOST_PROBLEMS or len(self._hidden) >= 1000 * MOST_PROBLEMS:
            raise TooMany

    def extend(self, subject: Hashable, more: str) -> None:
        if subject in self._texts:
            self._texts[subject] += more

    def listed(self) -> list[str]:
        # A changed row can hold anything, terminal escapes included.
        texts = [text if text.isprintable() else ascii(text)[1:-1] for text in self._texts.values()]
        return texts + ["another tenant's rows were changed"] * bool(self._hidden)


ANCHOR = re.compile(r"([0-9a-f]{32}):([0-9]{1,18}):([0-9a-f]{64}|\1)")


class Anchor(NamedTuple):
    """A commit or batch, named by its hash. Kept elsewhere, it shows any later rewriting."""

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
