"""Finding runs, and counting them."""

from datetime import datetime

from affidavit.contracts.limits import checked_count
from affidavit.contracts.names import CHILD_MARK
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Run
from affidavit.contracts.summaries.listings import Activity, Selection
from affidavit.contracts.vocabulary import Mode
from affidavit.runtime.interface.base import RuntimeBase
from affidavit.runtime.selection import Statuses, selection


class Listing(RuntimeBase):
    async def runs(
        self,
        *,
        status: Statuses = None,
        flow: str | None = None,
        mode: Mode | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        before: str | None = None,
        tenant: str | None = None,
    ) -> list[Run]:
        """Newest first. `before` is the last id of the previous page. Replays need their mode.

        `since` and `until` bound when a run started, and `until` itself is left out.
        """
        if limit is not None:
            checked_count("limit", limit, least=0)
        reader, wanted = self._reader(tenant), selection(status, flow, mode, since, until)
        run_ids = await reader.ids(wanted, before=before and reader.checked(before), limit=limit)
        return await reader.runs(run_ids)

    async def activity(
        self,
        *,
        status: Statuses = None,
        flow: str | None = None,
        mode: Mode | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        tenant: str | None = None,
    ) -> Activity:
        """How many runs were sealed in each period, and what they spent.

        It reads each run's last event and verifies nothing: `get` and `audit` do that.
        """
        return await self._reader(tenant).activity(selection(status, flow, mode, since, until))

    async def find(self, text: str, *, tenant: str | None = None) -> str:
        """The id that `text` stands for: itself, the only one that it begins, or `last`."""
        reader = self._reader(tenant)
        if CHILD_MARK in reader.checked(text):
            return text
        if (stored := (await reader.stored([text]))[0]).entries or stored.dropped:
            return text
        if text == "last":
            matches = await reader.ids(Selection(), limit=1)
        else:
            begun = Selection(prefix=text, modes=tuple(mode.value for mode in Mode))
            matches = await reader.ids(begun, limit=6) if text else ()
        if not matches:
            missing = "no runs yet" if text == "last" else f"no run whose id begins with {text!r}"
            raise Refusal("run.unknown", f"Tenant {reader.tenant!r} has {missing}.")
        if len(matches) > 1:
            listed = ", ".join(matches[:5]) + (" and more" if len(matches) > 5 else "")
            raise Refusal(
                "run.ambiguous", f"{text!r} begins several ids: {listed}. Give more of it."
            )
        return matches[0]
