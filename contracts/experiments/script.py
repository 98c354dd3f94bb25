"""Which of a run's recorded calls answers each call of one of its samples."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType

from attrs import frozen

from affidavit.contracts.experiments.arguments import Leeway
from affidavit.contracts.matching.receivers import base_label
from affidavit.contracts.payloads import Payload, Ref, read_object
from affidavit.contracts.record.calls import ASK, RECEIVE
from affidavit.contracts.record.events import Call, CallState, Drawn
from affidavit.contracts.values.jsontext import Json, digest, loads
from affidavit.contracts.values.locations import Trail
from affidavit.contracts.vocabulary import Effect, Visibility

CUSTOMER = "customer"
"""The tool under whose name an observed conversation has what its user said."""
END = "end"
"""The id of the turn that stands for the end of such a conversation."""

_ANYWHERE = None
_OBJECTION = "objection"


@frozen(kw_only=True)
class Line:
    """A recorded call that a sample may ask for again."""

    state: CallState
    visibility: str
    arguments: bytes | None
    """`None` for a model call, which only its digest can match."""
    asked_a_person: bool = False
    """It was denied, edited or never approved, so it isn't one that is sent without asking."""
    answer: bytes | None = None
    """For a question."""
    opens: bool = False
    """A customer said it before the model's first turn, so the flow may have it as an input."""
    inside: tuple[CallState, ...] = ()
    """The calls that its tool made."""


@frozen(kw_only=True)
class Script:
    """All that a sample takes from its run."""

    lines: tuple[Line, ...]
    leeway: Leeway
    draws: Mapping[str, tuple[Drawn, ...]]
    payloads: Mapping[Ref, Payload] = MappingProxyType({})
    """The outcomes of lines that the store doesn't have yet."""
    session_length: int | None = None
    """How many appends the run's session had before it, if its record says."""


@frozen(kw_only=True)
class Asking:
    call: Call
    arguments: bytes
    defaulted: frozenset[Trail]
    visibility: str
    asks_a_person: bool
    is_memory: bool
    """It reads a framework's own memory, where a thread may have another id each time."""
    follows_a_model: bool


class Answers:
    """One sample's progress through a script.

    A write, a question or a signal is used once. A read is used any number of times, and of several
    with the same arguments, it is the one that came after as many writes.
    """

    def __init__(self, script: Script, pairs: Mapping[str, str]) -> None:
        """`pairs` has the line's id for each call of the sample so far."""
        self._leeway = script.leeway
        self._lines = {line.state.call.id: line for line in script.lines}
        self._paths = {line.state.call.path for line in script.lines}
        self._receivers = {base_label(line.state.call.receiver) for line in script.lines}
        self._trees: dict[str, Json] = {}
        self._lists: dict[Hashable, list[Line]] = {}
        self._queues: dict[Hashable, deque[Line]] = {}
        self._writes_before: dict[tuple[str | None, str], int] = {}
        self._pairs: dict[str, str] = {}
        self._taken: set[str] = set()
        self._writes_taken = Counter[str | None]()
        writes = Counter[str | None]()
        for line in script.lines:
            self._index(line, writes)
        for call, source in pairs.items():
            self._take(call, self._lines[source])

    def line_of(self, call: str) -> Line | None:
        return self._lines[self._pairs[call]] if call in self._pairs else None

    def pair(self, asking: Asking) -> Line | None:
        if line := self._find(asking):
            self._take(asking.call.id, line)
        return line

    def _index(self, line: Line, writes: Counter[str | None]) -> None:
        call = line.state.call
        keys: set[Hashable] = {self._lane(call)}
        if line.arguments is not None:
            tree = self._trees[call.id] = loads(line.arguments)
            keys.add((call.tool, digest(tree)))
        if call.effect is not Effect.WRITE and not self._leeway.is_observed:
            keys.add((call.tool, call.digest))
        for scope in (call.path, _ANYWHERE):
            count = self._writes_before[scope, call.id] = writes[scope]
            writes[scope] += call.effect is Effect.WRITE
            for key in keys:
                self._lists.setdefault((scope, key), []).append(line)
                self._queues.setdefault((scope, key), deque()).append(line)
                self._queues.setdefault((scope, key, count), deque()).append(line)

    def _lane(self, call: Call) -> str:
        if self._leeway.is_observed:
            return CUSTOMER if call.tool in (ASK, RECEIVE) else call.tool
        return call.tool + call.digest if call.tool == RECEIVE else call.tool

    def _take(self, call: str, line: Line) -> None:
        source = line.state.call
        self._pairs[call] = source.id
        if source.id != END and source.id not in self._taken:
            self._taken.add(source.id)
            if source.effect is Effect.WRITE:
                self._writes_taken.update((source.path, _ANYWHERE))

    def _find(self, asking: Asking) -> Line | None:
        call, lane = asking.call, self._lane(asking.call)
        scopes = (call.path, _ANYWHERE) if call.path in self._paths else (_ANYWHERE,)
        if self._leeway.is_observed and lane == CUSTOMER:
            return self._next_turn(asking)
        if call.tool in (ASK, RECEIVE):
            return self._next_answer(asking, (scopes[0], lane))
        keys: list[Hashable] = [] if call.effect is Effect.WRITE else [(call.tool, call.digest)]
        tree = None if call.effect is Effect.MODEL else loads(asking.arguments)
        keys += [] if tree is None else [(call.tool, digest(tree))]

        def fits(line: Line) -> bool:
            return self._is_alike(asking, line)

        def fits_loosely(line: Line) -> bool:
            then = self._trees.get(line.state.call.id)
            if then is None or tree is None or not fits(line):
                return False
            return self._leeway.allows(call.tool, then, tree, asking.defaulted)

        searches = [*((key, fits) for key in keys), (lane, fits_loosely)]
        for key, test in [*searches, (lane, fits)] if asking.is_memory else searches:
            for scope in scopes:
                if call.effect is Effect.WRITE:
                    line = self._first((scope, key), test)
                else:
                    line = self._any(scope, key, test)
                if line is not None:
                    return line
        return None

    def _first(self, key: Hashable, test: Callable[[Line], bool]) -> Line | None:
        """Of those that no call has taken."""
        queue = self._queues.get(key, deque())
        while queue and queue[0].state.call.id in self._taken:
            queue.popleft()
        return next((x for x in queue if x.state.call.id not in self._taken and test(x)), None)

    def _any(self, scope: str | None, key: Hashable, test: Callable[[Line], bool]) -> Line | None:
        writes = self._writes_taken[scope]
        if line := self._first((scope, key, writes), test):
            return line
        later = None
        for line in filter(test, reversed(self._lists.get((scope, key), ()))):
            if self._writes_before[scope, line.state.call.id] <= writes:
                return line
            later = line
        return later

    def _is_alike(self, asking: Asking, line: Line) -> bool:
        """In all but their arguments."""
        call, then = asking.call, line.state.call
        return (
            _may_see(asking, line)
            and (asking.asks_a_person or not line.asked_a_person)
            and (None in (call.bound, then.bound) or call.bound == then.bound)
            and self._is_same_object(
                call.tool, base_label(call.receiver), base_label(then.receiver)
            )
        )

    def _is_same_object(self, tool: str, now: str, then: str) -> bool:
        """An attribute may be an amount as well as a prompt, so only the user can excuse one."""
        if now == then or not (now and then):
            return True
        has_its_name = now.partition(".")[0] == then.partition(".")[0]
        return has_its_name and now not in self._receivers and self._leeway.covers_self(tool)

    def _next_answer(self, asking: Asking, key: Hashable) -> Line | None:
        """A question that its type's own code has sent back takes only the answer to such a one."""
        is_again = _OBJECTION in read_object(asking.arguments)

        def was_again(line: Line) -> bool:
            return _OBJECTION in self._trees[line.state.call.id]

        line = self._first(key, lambda line: is_again or not was_again(line))
        return line if line and is_again == was_again(line) and _answers(asking, line) else None

    def _next_turn(self, asking: Asking) -> Line | None:
        turns: Sequence[Line] = self._lists.get((_ANYWHERE, CUSTOMER), ())
        has_begun = bool(turns) and turns[0].state.call.id in self._taken
        has_begun = has_begun or not asking.follows_a_model
        line = self._first((_ANYWHERE, CUSTOMER), lambda line: has_begun or not line.opens)
        is_again = asking.call.tool == ASK and _OBJECTION in read_object(asking.arguments)
        return line if line and not is_again and _answers(asking, line) else None


def _may_see(asking: Asking, line: Line) -> bool:
    return Visibility.narrowest(line.visibility, asking.visibility) == asking.visibility


def _answers(asking: Asking, line: Line) -> bool:
    choices = read_object(asking.arguments).get("choices") if asking.call.tool == ASK else None
    is_offered = line.answer is None or not choices or loads(line.answer) in choices
    return is_offered and _may_see(asking, line)
