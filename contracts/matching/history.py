"""What a matcher is given: the recorded calls of a step or tool, and the policy of this pass."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from attrs import define, frozen

from affidavit.contracts.names import CALL_SEGMENT, CHILD_SEGMENT
from affidavit.contracts.record.calls import NO_ORDER, Order, may_have_written
from affidavit.contracts.record.events import FORMAT, CallInherited, CallState
from affidavit.contracts.vocabulary import CallStatus, Effect


@frozen(kw_only=True)
class History:
    calls: tuple[CallState, ...] = ()
    """This run's, with those of the tools and child flows that the code started."""
    inherited: tuple[CallInherited, ...] = ()
    """The same for the run that is being forked or replayed."""
    children: tuple[tuple[str, int], ...] = ()
    """The path of each child flow, with the sequence number of its start."""
    failed_items: tuple[tuple[str, int], ...] = ()
    """The path of each map item that failed, with the sequence number at which its map raised."""
    order: Order = NO_ORDER
    format: int = FORMAT
    replies_bind_from: int = 0
    """Model calls before this sequence number may be left out: they are an upgraded judge's."""


NO_HISTORY = History()


@define(eq=False)
class RecordedCall:
    state: CallState
    inherited: CallInherited | None = None
    """Set if the call is from the run that is being forked or replayed."""
    binding: bool = False
    """A pass that doesn't ask for it has diverged."""
    asked: bool = False

    @property
    def must_be_asked(self) -> bool:
        """Whether the code may not return without it. Otherwise it only holds new writes back."""
        return self.inherited is None or self.inherited.owed


def has_outcome(state: CallState) -> bool:
    """An answer that is held has none yet: the planner says when its turn comes."""
    answered = state.status in (CallStatus.RETURNED, CallStatus.DENIED) and not state.held
    return answered or (state.status is CallStatus.FAILED and state.final)


def is_paid_for(state: CallState) -> bool:
    return state.status is CallStatus.RETURNED and state.call.effect is Effect.MODEL


def is_binding(state: CallState) -> bool:
    return is_paid_for(state) or may_have_written(state)


def recorded_calls(history: History, *, inherited_bind: bool) -> Iterable[RecordedCall]:
    """A fork may change its prompts freely, so of its parent's calls only writes are binding."""
    for inherited_call in history.inherited:
        binding = may_have_written(inherited_call.state) and not (
            inherited_call.adopt or inherited_call.set_aside
        )
        yield RecordedCall(inherited_call.state, inherited_call, binding and inherited_bind)
    for state in history.calls:
        is_excused = is_paid_for(state) and state.opened < history.replies_bind_from
        yield RecordedCall(state, None, is_binding(state) and not is_excused)


def is_own(path: str, root: str) -> bool:
    """Whether `path`, which is under `root`, is not inside a tool or a child flow below that."""
    below = path[len(root) :]
    return f"/{CALL_SEGMENT}" not in below and f"/{CHILD_SEGMENT}" not in below


@frozen(kw_only=True)
class MatchPolicy:
    """A first pass and a resume differ only in their history, and a fork in what it inherits."""

    attempt: int = 1
    """This attempt's recorded order is required. What failed in an earlier one is made anew."""
    sends: bool = True
    """False in a replay, which sends only the `fresh` tools."""
    fresh: frozenset[str] = frozenset()
    repeats: frozenset[str] = frozenset()
    """The ids of the writes that this fork, or one before it, was told to send again."""
    was_cut: bool = False
    """The replayed step was stopped, so the pass ends where its record does."""
    artifact_paths: frozenset[str] = frozenset()
    """The artifacts and evidence that such a step made, which its replay waits for."""
    paced: bool = False
    """Every answer takes as long as it did in the run."""
    may_pace_us: int = 0
    """How long a replay may spend on a second pass that is `paced`.

    It shows whether a write that the record lacks was reached only because answers came at once.
    """
    pairs: Mapping[str, str] = MappingProxyType({})
    """The model calls that upgrades have paired with recorded ones."""
    trial: bool = False
    """An upgrade is trying the code. Only reads are sent, and changed model calls are paired."""
    owed: frozenset[str] | None = None
    """What a trial looks for. Once all of it has been asked for, no more reads are sent."""


ANOTHER_ATTEMPT = 0
"""Stands for the attempt of a tool's code or a fork's parent. It is never the present one."""
