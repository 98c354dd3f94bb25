"""Who holds each `once_per` key.

A claim's effect depends on other hosts' earlier ones, which its own host can't know as it commits.
So the events are kept by key, and whoever reads one folds them, and saves the result now and then.
"""

import json
from collections.abc import Collection
from contextlib import suppress

from attrs import astuple

from affidavit.contracts.once.table import Holder, key_after, reusers_of
from affidavit.contracts.record.chain import Entry, read_event
from affidavit.contracts.record.events import KeyChanged, KeyClaimed
from affidavit.contracts.refusals import Refusal
from affidavit.storage.postgres.follower import Follower
from affidavit.storage.postgres.link import Link

CARRIED = "carried"
"""The kind of a row that a move made from a folder's row, and which has only a holder."""
_MOST_FOLDED = 16
_SINCE_SAVED = """
    SELECT found.* FROM unnest($1::text[], $2::text[]) AS wanted(tenant, key), LATERAL (
        SELECT * FROM affidavit.key_events
        WHERE (tenant, key) = (wanted.tenant, wanted.key) AND position <= $3
            AND position >= coalesce((
                SELECT position FROM affidavit.key_events
                WHERE (tenant, key) = (wanted.tenant, wanted.key) AND position <= $3
                    AND holder IS NOT NULL
                ORDER BY position DESC LIMIT 1
            ), 0)
        ORDER BY position
    ) AS found
"""
_SAVE = "UPDATE affidavit.key_events SET holder = $4 WHERE (tenant, key, position) = ($1, $2, $3)"


def holder_text(holder: Holder) -> str:
    return json.dumps(astuple(holder))


def holder_after(holder: Holder, run_id: str, kind: str, body: str, saved: str | None) -> Holder:
    """After a row of `key_events`."""
    if saved is not None:
        return Holder(*json.loads(saved))
    with suppress(Refusal):  # A malformed one must not stop the store.
        event = read_event(Entry("", run_id, 0, 0, kind, body, ""))
        assert isinstance(event, KeyClaimed | KeyChanged)
        return key_after(holder, run_id, event)
    return holder


class KeyQueries:
    _link: Link
    _follower: Follower

    def holders(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Holder]:
        """As of the last `follow`, like what is known of who is running."""
        found, folded = dict.fromkeys(keys, Holder()), dict.fromkeys(keys, (0, 0))
        wanted = [key[0] for key in found], [key[1] for key in found], self._follower.position
        for tenant, name, position, *row in self._link.rows(_SINCE_SAVED, *wanted) if keys else ():
            found[tenant, name] = holder_after(found[tenant, name], *row)
            folded[tenant, name] = folded[tenant, name][0] + 1, position
        for key, (count, position) in folded.items():
            if count > _MOST_FOLDED:
                self._link.rows(_SAVE, *key, position, holder_text(found[key]))
        return found

    def reusers(self, tenant: str, key: str) -> tuple[str, ...]:
        query = """
            SELECT run_id, kind, body FROM affidavit.key_events
            WHERE tenant = $1 AND key = $2 AND body <> '' ORDER BY position
        """
        rows = self._link.rows(query, tenant, key)
        entries = (Entry(tenant, run_id, 0, 0, kind, body, "") for run_id, kind, body in rows)
        return reusers_of((entry.run_id, read_event(entry)) for entry in entries)

    def is_erased(self, tenant: str, run_id: str) -> bool:
        query = "SELECT 1 FROM affidavit.erased_runs WHERE tenant = $1 AND run_id = $2"
        return bool(self._link.rows(query, tenant, run_id))
