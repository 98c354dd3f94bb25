"""Keeping up with what the other hosts have done."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from affidavit.contracts.names import RunKey
from affidavit.contracts.quotas.rules import Standing, standing_from
from affidavit.contracts.record import events as e
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.storage.failures import moved
from affidavit.storage.fleet import Letter, News, Roster, Running
from affidavit.storage.local.folder import Head
from affidavit.storage.postgres import failures
from affidavit.storage.postgres.link import Link
from affidavit.storage.postgres.owned import OwnedRuns
from affidavit.storage.postgres.schema import MIGRATIONS

_PAGE_EVENTS = 50_000
_BARE_KINDS = [e.RunStarted.kind, e.RunResumed.kind, e.RunSealed.kind]
"""Followers need only know that they happened."""
_NEWS = "SELECT affidavit.news($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)::text"
_FORGET = """
    DELETE FROM affidavit.letters USING unnest($2::bigint[], $3::bigint[]) AS read(host, last)
    WHERE recipient = $1 AND sender = host AND number <= last
"""


def folder_head(row: Mapping[str, Any]) -> Head:
    """That of a closed folder, from a row of `head`."""
    tip = row["store"], row["number"], row["hash"], row["payloads"]
    return Head(*tip, False, row["backup"], row["confirmed_by"] or None, row["backup_id"])


class View(NamedTuple):
    """While the database has the same, there is no news."""

    commit: int = -1
    roster: str | None = None
    fence: str | None = None


class Follower:
    def __init__(self, link: Link, host: int, owned: OwnedRuns) -> None:
        self.host = host
        self.kinds: frozenset[str] = frozenset()
        self.watched: Collection[RunKey] = ()
        self.seen: tuple[int | None, str | None] = None, None
        """The number and hash of the last commit that this host knows of."""
        self.position: int | None = None
        """Up to which it has followed."""
        self.view = View()
        self.was_nudged = False
        self.head: dict[str, Any] = {}
        """That table's row."""
        self.quotas: list[tuple[str, Standing]] = []
        """Each with its tenant. Like `head["sweeping"]`, they change only with the fence."""
        self.problem: Refusal | None = None
        """Why nothing may be written any more."""
        self._link, self._owned = link, owned
        self._news: News | None = None
        self._last_letters: dict[int, int] = {}

    @property
    def news(self) -> News:
        if self._news is None:
            self._news = News()
        return self._news

    def take_news(self) -> News | None:
        news, self._news = self._news, None
        return news

    def follow(self) -> None:
        self.was_nudged, watched = False, [run_id for _, run_id in self.watched]
        while True:
            # A roster must be as of the last of the entries that come with it.
            roster = None if self._news and self._news.roster else self.view.roster
            known = self.host, *self.seen, self.position, _PAGE_EVENTS, roster, self.view.fence
            told = loads(self._link.value(_NEWS, *known, [*self.kinds], _BARE_KINDS, watched))
            self.problem = self.problem or self._problem_in(told)
            self.position = told["last"]
            if rows := told.pop("entries", None):
                self.news.entries += [(host, Entry(*row)) for host, *row in rows]
            if changed := told.pop("changed", None):
                self.news.changed.update(changed)
            if told["last"] >= told["position"]:
                return self._take(told)

    def note_own(self, entries: Sequence[Entry], answer: bytes) -> int:
        """Gives the position before the commit. It needn't be read if none came in between."""
        number, own_hash, position, quota_changes = answer.decode().split()
        self.seen, base = (int(number), own_hash), int(position) - len(entries)
        if int(number) == self.view.commit + 1 and not (self._news and self._news.roster):
            self.position, self.head["quota_changes"] = int(position), int(quota_changes)
            self.view = View(int(number), self.view.roster, self.view.fence)
            if noted := [(self.host, entry) for entry in entries if entry.kind in self.kinds]:
                self.news.entries += noted
        return base

    def _problem_in(self, told: dict[str, Any]) -> Refusal | None:
        address = self._link.address
        if told["version"] > len(MIGRATIONS):
            return failures.newer(address, told["version"], len(MIGRATIONS))
        if told["moved_to"] is not None:
            return moved(address, told["moved_to"])
        if told["behind"] is not None or not told["has_seen"]:
            what = told["behind"] or f"it no longer has commit {self.seen[0]}"
            return failures.behind(address, what)
        return None

    def _take(self, told: dict[str, Any]) -> None:
        if told["has_seen"]:
            self.seen = told["number"], told["hash"]
        if "hosts" in told:
            running = [Running((t, r), *rest) for t, r, *rest in told.pop("running") or ()]
            self.news.roster = Roster(dict(told.pop("hosts") or ()), running)
        if "leases" in told:
            self.quotas = [(tenant, standing_from(*row)) for tenant, *row in told["quotas"] or ()]
            if lost := self._owned.check_against({(t, r) for t, r in told.pop("leases") or ()}):
                self.news.lost |= lost
        if letters := told.pop("letters"):
            self._read(letters)
        before, self.head = self.head or told, told
        if before["quota_changes"] != told["quota_changes"] or self._has_other_quotas(told):
            self.news.quotas_changed = True
        if before["erasures"] != told["erasures"]:
            self.news.was_erased = True
        self.view = View(told["number"], told["roster"], told["fence"])

    def _has_other_quotas(self, told: dict[str, Any]) -> bool:
        """This host's own change to them was counted when it was made."""
        return "quotas" in told and told["fence"] != self.view.fence

    def _read(self, letters: Sequence[tuple[int, int, str]]) -> None:
        """One that was posted twice, because an answer was lost, has the same number."""
        last = self._last_letters
        for sender, number, text in letters:
            if number > last.get(sender, 0):
                last[sender] = number
                self.news.letters += [Letter(sender, text)] if text else []
        senders = list({letter[0] for letter in letters})
        self._link.rows(_FORGET, self.host, senders, [last[sender] for sender in senders])
