"""The runs whose leases this host believes that it has."""

import threading
from collections.abc import Callable, Collection, Iterable

from affidavit.contracts.names import RunKey
from affidavit.contracts.values.jsontext import dumps_text
from affidavit.storage.postgres.link import Link


class OwnedRuns:
    """A host's `OwnLocks`. It only notes releases, which a commit or `let_go` then makes."""

    def __init__(self, host: int) -> None:
        self.lost: set[RunKey] = set()
        self.releasing: set[RunKey] = set()
        self.is_closed = False
        self.on_closed: Callable[[], None] = lambda: None
        self._host = host
        self._owned: set[RunKey] = set()
        self._untold: set[RunKey] = set()
        """Those that were taken from a lapsed owner, and whose record doesn't say so yet."""
        self._mutex = threading.Lock()

    def __contains__(self, key: RunKey) -> bool:
        return key in self._owned

    def acquire(self, key: RunKey) -> bool:
        return True

    def release(self, key: RunKey) -> None:
        with self._mutex:
            self.releasing.add(key)

    def close(self) -> None:
        self.is_closed = True
        self.on_closed()

    def claimed(self, key: RunKey, *, from_lapsed: bool) -> None:
        self._owned.add(key)
        if from_lapsed:
            self._untold.add(key)

    def is_untold(self, key: RunKey) -> bool:
        return key in self._untold

    def committed(self, started: Iterable[RunKey], told: Iterable[RunKey]) -> None:
        self._owned.update(started)
        self._untold.difference_update(told)

    def check_against(self, leases: Collection[RunKey]) -> set[RunKey]:
        """Gives those that are newly found to be lost."""
        found = self._owned.difference(leases) - self.lost
        self.lost |= found
        return found

    def as_released(
        self, keys: Iterable[RunKey], told: Collection[RunKey] = ()
    ) -> list[tuple[str, str, bool]]:
        """For the function `release`."""
        owned = (key for key in keys if key in self._owned)
        return [(*key, key in self._untold and key not in told) for key in owned]

    def released(self, keys: Collection[RunKey]) -> None:
        with self._mutex:
            for group in (self.releasing, self.lost, self._owned, self._untold):
                group.difference_update(keys)

    def let_go(self, link: Link) -> set[RunKey]:
        with self._mutex:
            keys = set(self.releasing)
        if rows := self.as_released(keys):
            link.rows("SELECT affidavit.let_go($1, $2)", self._host, dumps_text(rows))
        self.released(keys)
        return keys
