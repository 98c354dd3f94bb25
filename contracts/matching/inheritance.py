"""A fork's writes that its parent made somewhere else, or with other arguments."""

from collections.abc import Iterable

from affidavit.contracts.names import within
from affidavit.contracts.record.calls import may_have_written
from affidavit.contracts.record.events import Call, CallInherited


class MovedWrites:
    """All the bodies of one pass through `step` share it."""

    def __init__(self, step: str, loans: Iterable[CallInherited], orphans: frozenset[str]) -> None:
        """`orphans` are the writes of other steps that those steps will not ask for."""
        self._orphans = orphans
        self._adoptable: dict[str, CallInherited] = {}
        self._elsewhere: dict[tuple[str, str | None], Call] = {}
        for loan in loans:
            call = loan.state.call
            if loan.adopt:
                self._adoptable[call.id] = loan
            elif may_have_written(loan.state) and not (loan.set_aside or within(call.step, step)):
                digest = None if call.id in orphans else call.digest
                self._elsewhere.setdefault((call.tool, digest), call)

    def rival(self, call: Call) -> Call | None:
        """Another step's write that `call` looks like a repeat of."""
        found = self._elsewhere
        return found.get((call.tool, call.digest)) or found.get((call.tool, None))

    def claim(self, call_id: str) -> None:
        self._adoptable.pop(call_id, None)

    def adopt(self, call: Call) -> CallInherited | None:
        """The write that the fork was told to take in place of one that differs, nearest first."""
        root = call.step.partition("/")[0]
        nearest, least = None, None
        for loan in self._adoptable.values():
            old = loan.state.call
            alike = old.digest == call.digest or old.id in self._orphans or within(old.step, root)
            if old.path == call.path or (old.tool == call.tool and alike):
                distance = old.tool != call.tool, old.digest != call.digest, old.path != call.path
                if least is None or distance < least:
                    nearest, least = loan, distance
        if nearest is not None:
            self.claim(nearest.state.call.id)
        return nearest


NO_MOVED_WRITES = MovedWrites("", (), frozenset())
