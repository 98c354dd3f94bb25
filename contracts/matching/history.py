"""What a matcher is given: the record of one body's calls, and the policy of this kind of pass."""

from collections.abc import Iterable

from attrs import define, frozen

from affidavit.contracts.names import CALL_SEGMENT, CHILD_SEGMENT
from affidavit.contracts.record.calls import NO_ORDER, Order, may_have_written
from affidavit.contracts.record.events import FORMAT, CallInherited, CallState
from affidavit.contracts.vocabulary import CallStatus, Effect


@frozen(kw_only=True)
class History:
    calls: tuple[CallState, ...] = ()
    """This run's, with those of the tools and child flows beneath the body."""
    inherited: tuple[CallInherited, ...] = ()
    """The same from the run that is forked or replayed."""
    children: tuple[tuple[str, int], ...] = ()
    """The child flows beneath it, each with the sequence number of its start."""
    failed_items: tuple[tuple[str, int], ...] = ()
    order: Order = NO_ORDER
    format: int = FORMAT


NO_HISTORY = History()


@define(eq=False)
class RecordedCall:
    state: CallState
    loan: CallInherited | None = None
    """Set if it is another run's."""
    binding: bool = False
    """A pass that doesn't ask for it has left the record."""
    asked: bool = False

    @property
    def must_be_asked(self) -> bool:
        """Whether, if it is binding, its body may not return without it."""
        return self.loan is None or self.loan.owed


def has_outcome(state: CallState) -> bool:
    answered = state.status in (CallStatus.RETURNED, CallStatus.DENIED)
    return answered or (state.status is CallStatus.FAILED and state.final)


def is_paid_for(state: CallState) -> bool:
    return state.status is CallStatus.RETURNED and state.call.effect is Effect.MODEL


def is_binding(state: CallState) -> bool:
    return is_paid_for(state) or may_have_written(state)


def recorded_calls(history: History, *, bound_by_loans: bool) -> Iterable[RecordedCall]:
    """A fork may change its prompts freely, so of its parent's calls only writes bind it."""
    for loan in history.inherited:
        binding = may_have_written(loan.state) and not (loan.adopt or loan.set_aside)
        yield RecordedCall(loan.state, loan, binding and bound_by_loans)
    for state in history.calls:
        yield RecordedCall(state, None, is_binding(state))


def is_own(path: str, body: str) -> bool:
    """Whether `path`, which lies under `body`, is that body's and not a tool's or a child's."""
    below = path[len(body) :]
    return f"/{CALL_SEGMENT}" not in below and f"/{CHILD_SEGMENT}" not in below


@frozen(kw_only=True)
class Policy:
    """A first pass and a resume differ only in their history, and a fork in what it inherits."""

    attempt: int = 1
    """The record binds the order of this attempt. What failed in an earlier one is made anew."""
    sends: bool = True
    """False in a replay, which sends only the `fresh` tools."""
    fresh: frozenset[str] = frozenset()
    repeats: frozenset[str] = frozenset()
    """The ids of the writes that this fork, or one before it, was told to send again."""
    was_cut: bool = False
    """The replayed step was stopped, so the pass ends where its record does."""
    products: frozenset[str] = frozenset()
    """The paths of the artifacts and evidence that are part of that record."""
    paced: bool = False
    """Every answer takes as long as it did in the run."""
    may_pace_us: int = 0
    """How long a second, paced pass may take, to see whether a new write comes only of haste."""


ANOTHER_ATTEMPT = 0
"""The attempt of a tool's body and of a fork's parent, which is never the present one."""
