"""The recorded calls of a step or tool, and the binding ones that a pass has yet to ask for."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from functools import cached_property

from affidavit.contracts.matching.differences import counterpart
from affidavit.contracts.matching.history import (
    History,
    MatchPolicy,
    RecordedCall,
    is_own,
    recorded_calls,
)
from affidavit.contracts.matching.incoming import IncomingCall
from affidavit.contracts.names import CALL_SEGMENT, MAP_SEGMENT, join, last_segment, lineage, parent
from affidavit.contracts.payloads import Ref
from affidavit.contracts.record.events import Call, CallState
from affidavit.contracts.vocabulary import Effect


def _weight(recorded: RecordedCall) -> int:
    """Ranks the calls inside an item, child or tool. The one that binds most represents them."""
    return (recorded.inherited is None) + recorded.must_be_asked


class OutstandingCalls:
    """By path, the binding calls that haven't been asked for. They hold new writes back.

    A path has its own calls, and one entry for each item, child or tool with such a call inside.
    """

    def __init__(self, root: str) -> None:
        self.not_inherited = 0
        """How many of them, on all paths, this run made itself."""
        self._root = root
        self._binding: dict[str, dict[str, RecordedCall]] = {}
        self._by_path: dict[str, dict[str, RecordedCall]] = {}
        self._not_inherited_by_path: defaultdict[str, int] = defaultdict(int)
        self._writes: defaultdict[tuple[str, str], int] = defaultdict(int)

    def bind(self, recorded: RecordedCall) -> None:
        """Make it outstanding in every `visit` to its path that begins from now on."""
        call = recorded.state.call
        for path in lineage(join(call.path, CALL_SEGMENT + call.id)):
            if path == self._root:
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
            self._by_path[path] = dict(owed)
            own = sum(recorded.inherited is None for recorded in owed.values())
            self._count(path, own - self._not_inherited_by_path[path])

    def mark_asked(
        self, path: str, key: str, asked: RecordedCall | None = None
    ) -> Iterator[Hashable]:
        """Yields each `reason_to_hold` that may have ceased to apply."""
        if (removed := self._by_path.get(path, {}).pop(key, None)) is not None:
            self._count(path, -(removed.inherited is None))
            if not self._by_path[path] or (
                removed.inherited is None and not self._not_inherited_by_path[path]
            ):
                yield path
        if asked is not None and not asked.asked:
            asked.asked, call = True, asked.state.call
            if asked.binding and self._is_own_write(call):
                self._writes[call.tool, call.digest] -= 1
                yield call.tool, call.digest

    def mark_unasked(self, recorded: RecordedCall) -> None:
        call = recorded.state.call
        self._by_path.setdefault(call.path, {})[call.id] = recorded
        self._count(call.path, recorded.inherited is None)
        self._writes[call.tool, call.digest] += 1
        recorded.asked = False

    def reason_to_hold(self, path: str, tool: str, digest: str, *, writes: bool) -> Hashable | None:
        """The path, or the tool and digest, that holds back a new write or model call on `path`."""
        if self._by_path:
            for outer in lineage(path):
                if self._by_path.get(outer) if writes else self._not_inherited_by_path[outer]:
                    return outer
        return (tool, digest) if writes and self.has_write(tool, digest) else None

    def has_write(self, tool: str, digest: str) -> bool:
        """Whether the same write is on record on any path, and has yet to be asked for."""
        return self._writes.get((tool, digest), 0) > 0

    def on_path(self, path: str) -> Iterator[RecordedCall]:
        return iter(self._by_path.get(path, {}).values())

    def around(self, path: str) -> Iterator[tuple[str, RecordedCall]]:
        """The outstanding calls of `path` and of the paths that enclose it, each with its key."""
        for outer in lineage(path):
            yield from self._by_path.get(outer, {}).items()

    def _count(self, path: str, more: int) -> None:
        self._not_inherited_by_path[path] += more
        self.not_inherited += more

    def _is_own_write(self, call: Call) -> bool:
        return call.effect is Effect.WRITE and is_own(call.path, self._root)


class RecordedCalls:
    def __init__(
        self, root: str, history: History, policy: MatchPolicy, outer: "RecordedCalls | None"
    ) -> None:
        """For a tool's code, `outer` is that of the step or tool which called it."""
        self.calls: dict[str, RecordedCall] = {}
        """By id, those that the code made itself or in its map items."""
        self.paths = {path: None for child, _ in history.children for path in lineage(child)}
        """Every path that has a record. An empty set would take three times the room."""
        self.outstanding = OutstandingCalls(root)
        children = history.children if policy.trial else ()
        self.unasked_children = {path: None for path, _ in children if is_own(parent(path), root)}
        """In a trial, those that the code itself has yet to ask for."""
        self._root, self._outer = root, outer
        for recorded in recorded_calls(history, inherited_bind=policy.sends):
            self.remember(recorded)
        self.outstanding.visit(root)

    def remember(self, recorded: RecordedCall) -> None:
        call = recorded.state.call
        if call.path not in self.paths:
            self.paths.update(dict.fromkeys(lineage(call.path)))
        if is_own(call.path, self._root):
            self.calls[call.id] = recorded
        if recorded.binding:
            self.outstanding.bind(recorded)

    def covers(self, incoming: IncomingCall) -> bool:
        """Whether it can be fetched at once: fetching it does nothing that hasn't been done."""
        if incoming.from_record or incoming.effect is not None:
            return incoming.from_record
        return bool(incoming.tool == MAP_SEGMENT or incoming.slot or incoming.key in self.paths)

    def unasked(self, item: str | None) -> Call | None:
        if not self.paths:
            return None
        owed = list(self.outstanding.on_path(item or self._root))
        owed += () if item else self._unasked()
        states = [recorded.state for recorded in owed if recorded.must_be_asked]
        return min(states, key=lambda state: state.opened).call if states else None

    def awaits(self, path: str, arguments: Ref) -> bool:
        """Whether a call with these arguments is on record here, and has yet to be asked for."""
        return any(not each.asked for each in self._by_arguments.get((path, arguments), ()))

    @cached_property
    def _by_arguments(self) -> dict[tuple[str, Ref], list[RecordedCall]]:
        found: dict[tuple[str, Ref], list[RecordedCall]] = {}
        for recorded in self.calls.values():
            call = recorded.state.call
            found.setdefault((call.path, call.arguments), []).append(recorded)
        return found

    @cached_property
    def inherited_receives(self) -> list[RecordedCall]:
        return [each for each in self.calls.values() if each.inherited and each.state.signal]

    def is_read_for(self, owed: frozenset[str] | None, incoming: IncomingCall) -> bool:
        """Whether it has no effect of its own, and something `owed` may come in it or after it."""
        was = incoming.recorded.state.call.effect if incoming.recorded else incoming.effect
        if incoming.effect is None or {was, incoming.effect} != {Effect.READ}:
            return incoming.effect is None
        return owed is None or incoming.key in owed or self.lacks_any(owed)

    def lacks_any(self, keys: Collection[str]) -> bool:
        """Whether one of these calls or child flows has yet to be asked for."""
        own = (self.calls[key] for key in keys if key in self.calls)
        children = (key for key in keys if key in self.unasked_children)
        return any(not recorded.asked for recorded in own) or any(children)

    def owed_instead(self, keys: Collection[str], incoming: IncomingCall) -> Call | None:
        """The first of these calls, yet to be asked for, that `incoming` may have replaced."""
        own = (self.calls[key] for key in keys if key in self.calls)
        states = (r.state for r in own if not r.asked and r.state.call.tool == incoming.tool)
        return counterpart(incoming.call, states) if incoming.call else None

    def skipped(self) -> tuple[str, ...]:
        return tuple(key for key, r in self.calls.items() if not r.asked and r.inherited is None)

    def is_outstanding_outside(self, incoming: IncomingCall) -> bool:
        """Whether a step or tool around this one has yet to ask for the same write."""
        outer = self._outer
        return outer is not None and (
            outer.outstanding.has_write(incoming.tool, incoming.digest)
            or outer.is_outstanding_outside(incoming)
        )

    def likely_counterpart(self, incoming: IncomingCall) -> Call | None:
        """The recorded call that a held one most likely takes the place of."""
        outstanding = [recorded.state for _, recorded in self.outstanding.around(incoming.path)]
        outstanding = outstanding or self._nearest_unasked()
        if incoming.call is None:
            return outstanding[0].call if outstanding else None
        return counterpart(incoming.call, outstanding)

    def _unasked(self) -> list[RecordedCall]:
        return [r for r in self.calls.values() if r.binding and not r.asked]

    def _nearest_unasked(self) -> list[CallState]:
        states = [recorded.state for recorded in self._unasked()]
        return states or (self._outer._nearest_unasked() if self._outer else [])
