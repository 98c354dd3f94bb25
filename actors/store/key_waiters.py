"""The calls that wait, in their passes, for a `once_per` key that a running run holds."""

from affidavit.actors.mail import store_messages as sm
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.indexes import read_field


class KeyWaiters:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], list[sm.FindKey]] = {}
        self.changed: set[tuple[str, str]] = set()
        """The keys for which parked runs are to be looked for at the next tick."""

    def add(self, asked: sm.FindKey) -> None:
        self._waiting.setdefault((asked.tenant, asked.key), []).append(asked)

    def note(self, change: Entry) -> None:
        if key := read_field(change, str, "key"):
            self.changed.add((change.tenant, key))
            self._release((change.tenant, key))

    def release_all(self) -> None:
        """A runtime has died, and may have been running a holder."""
        for key in list(self._waiting):
            self._release(key)

    def _release(self, key: tuple[str, str]) -> None:
        for asked in self._waiting.pop(key, ()):
            asked.reply.send(None)
