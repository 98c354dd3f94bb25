"""The binding calls that a pass has yet to ask for. Until it has, a new write could be a changed
copy of one of them."""

from collections import Counter
from collections.abc import Hashable, Iterator

from affidavit.contracts.matching.history import RecordedCall, is_own
from affidavit.contracts.names import CALL_SEGMENT, join, last_segment, lineage, parent
from affidavit.contracts.record.events import Call
from affidavit.contracts.vocabulary import Effect


def _weight(recorded: RecordedCall) -> int:
    """Of the calls inside an item, child or tool, the one that binds most stands for them all."""
    return (recorded.loan is None) + recorded.must_be_asked


class Debts:
    """A path owes its own calls, and one for each item, child or tool with such a call inside."""

    def __init__(self, body: str) -> None:
        self.own_run = 0
        """How many debts, on all paths, aren't inherited."""
        self._body = body
        self._binding: dict[str, dict[str, RecordedCall]] = {}
        self._owed: dict[str, dict[str, RecordedCall]] = {}
        self._own_run: Counter[str] = Counter()
        """By path, how many of its debts aren't inherited."""
        self._writes: Counter[tuple[str, str]] = Counter()

    def bind(self, recorded: RecordedCall) -> None:
        """Every visit to its path that begins from now on owes it."""
        call = recorded.state.call
        for path in lineage(join(call.path, CALL_SEGMENT + call.id)):
            if path == self._body:
                break
            segment = last_segment(path)
            key = segment.removeprefix(CALL_SEGMENT) if segment.startswith(CALL_SEGMENT) else path
            owed = self._binding.setdefault(parent(path), {})
            if key not in owed or _weight(recorded) > _weight(owed[key]) or not _weight(owed[key]):
                owed[key] = recorded
        if not recorded.asked and self._is_own_write(call):
            self._writes[call.tool, call.digest] += 1

    def visit(self, path: str) -> None:
        if owed := self._binding.get(path):
            self._owed[path] = dict(owed)
            own = sum(recorded.loan is None for recorded in owed.values())
            self._count(path, own - self._own_run[path])

    def pay(self, path: str, key: str, asked: RecordedCall | None = None) -> Iterator[Hashable]:
        """Gives what may no longer hold a call back, in the terms of `holding`."""
        if (paid := self._owed.get(path, {}).pop(key, None)) is not None:
            self._count(path, -(paid.loan is None))
            if not self._owed[path] or (paid.loan is None and not self._own_run[path]):
                yield path
        if asked is not None and not asked.asked:
            asked.asked, call = True, asked.state.call
            if asked.binding and self._is_own_write(call):
                self._writes[call.tool, call.digest] -= 1
                yield call.tool, call.digest

    def owe_again(self, recorded: RecordedCall) -> None:
        call = recorded.state.call
        self._owed.setdefault(call.path, {})[call.id] = recorded
        self._count(call.path, recorded.loan is None)
        self._writes[call.tool, call.digest] += 1
        recorded.asked = False

    def holding(self, path: str, tool: str, digest: str, *, writes: bool) -> Hashable | None:
        """What holds back a new write, or else a new model call, on `path`."""
        if self._owed:
            for outer in lineage(path):
                if self._owed.get(outer) if writes else self._own_run[outer]:
                    return outer
        return (tool, digest) if writes and self.has_write(tool, digest) else None

    def has_write(self, tool: str, digest: str) -> bool:
        """Whether the same write is on record on any path, and has yet to be asked for."""
        return self._writes.get((tool, digest), 0) > 0

    def owed(self, path: str) -> Iterator[RecordedCall]:
        return iter(self._owed.get(path, {}).values())

    def owed_around(self, path: str) -> Iterator[tuple[str, RecordedCall]]:
        """The debts of `path` and of those that enclose it, each with its key."""
        for outer in lineage(path):
            yield from self._owed.get(outer, {}).items()

    def _count(self, path: str, more: int) -> None:
        self._own_run[path] += more
        self.own_run += more

    def _is_own_write(self, call: Call) -> bool:
        return call.effect is Effect.WRITE and is_own(call.path, self._body)
