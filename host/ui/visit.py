"""Who is looking at a page, and what they asked for."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.contracts.names import checked_name
from affidavit.contracts.summaries.listings import PERSONS_KINDS
from affidavit.ui.templating import render


@frozen
class Operator:
    """A person who has signed in to the viewer. They see one tenant, and answer under `name`."""

    name: str
    tenant: str
    can_answer: bool

    def __attrs_post_init__(self) -> None:
        checked_name("an operator's name", self.name)
        checked_name("an operator's tenant", self.tenant)
        if not isinstance(self.can_answer, bool):
            message = f"can_answer={self.can_answer!r:.80} is not valid. Give True or False."
            raise af.Refusal("option.invalid", message)


@frozen
class Visit:
    runtime: af.Runtime
    """Its tenant is the operator's. No page names another."""
    operator: Operator
    query: Mapping[str, str]
    labels: Sequence[str]
    """Each `label=KEY=VALUE` of the address, the one name that may come twice."""
    asks_name: bool
    """No one has signed in, so a form asks who answers, and offers the operator's name."""

    def text(self, name: str) -> str:
        return self.query.get(name, "").strip()

    def number(self, name: str, least: int = 0) -> int:
        text = self.text(name)
        return max(least, int(text)) if text.isdecimal() and len(text) < 10 else least

    def time(self, name: str) -> datetime | None:
        if not (text := self.text(name)):
            return None
        try:
            at = datetime.fromisoformat(text)
            return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            message = f"{text!r:.80} is not a time. Write it as 2025-01-31T09:00."
            raise af.Refusal("option.invalid", message) from None

    async def run_id(self, name: str = "id") -> str:
        return await self.runtime.find(self.text(name))

    async def render(self, template: str, **values: Any) -> str:
        waiting = await self.runtime.request_count(kind=PERSONS_KINDS)
        return await render(template, visit=self, inbox_count=waiting, **values)
