"""What the planner keeps about a run while it executes: its flows, steps and their slots."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import Context
from enum import IntEnum
from types import MappingProxyType
from typing import Protocol

from attrs import define, field

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.planner.log import Deadline, RunLog
from affidavit.contracts.budgets import Budget
from affidavit.contracts.names import join
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.schedule import CheckWork, Schedule, StepWork, Work
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import enclosing_calls
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import Shortfall
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import Guarantee, Visibility

_FOR_GUARDS_BYTES = 2 << 20
_PAYLOAD_OVERHEAD_BYTES = 300
_NO_GUARDS: Mapping[str, tuple[str, ...]] = MappingProxyType({})


class Authority(IntEnum):
    """What a pass's token still allows."""

    NOTHING = 0
    FINISHING = 1
    """Only the calls that its tools in flight make."""
    FULL = 2


@define(eq=False)
class FlowFrame:
    """The root flow or a child flow, while it executes."""

    path: str
    program: Program
    context: Snapshot[Context]
    schedule: Schedule
    caller: "ActivePass | None" = None
    """For a child flow, the pass that started it."""
    waiters: list[m.RunChild] = field(factory=list)
    """The requests for this child. A step that asks again after a timeout joins it."""
    queued: dict[StepWork, None] = field(factory=dict)
    """Steps that are ready, and wait for a slot."""
    passes: dict[m.Token, "ActivePass"] = field(factory=dict)
    checks: dict[int, tuple[CheckWork, Deadline]] = field(factory=dict)
    suspended: dict[Work, None] = field(factory=dict)
    """Steps and checks that were stopped to wait for a person, a budget or a write."""
    halted: bool = False
    """Nothing more is started."""
    closed: bool = False
    takes_slots: bool = field(init=False)
    """False inside a tool: the step that has the last slot may be waiting for that tool."""
    guards: Mapping[str, tuple[str, ...]] = _NO_GUARDS
    """The names of the guards that apply to each tool."""
    undoing: m.Undoing | None = None
    """Set if it holds only the step that undoes a write, and is no flow of the run."""

    def __attrs_post_init__(self) -> None:
        self.takes_slots = not enclosing_calls(self.path)

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.passes or self.checks)


@define(eq=False)
class ActivePass:
    """A pass in flight: one execution of a step's function from the top."""

    token: m.Token
    frame: FlowFrame
    work: StepWork
    deadline: Deadline
    authority: Authority = Authority.FULL
    holds_slot: bool = True
    children: dict[FlowFrame, None] = field(factory=dict)
    ended_children: list[Callable[[], None]] = field(factory=list)
    """Each sends the step the result of a child flow, once the step has a slot again."""
    reenter: bool = False
    """What it may stop to wait for has come meanwhile, so it is entered again if it does."""
    doubt: str | None = None
    """In a replay, why a quota has kept it from a fresh call."""
    for_guards: list[Payload] = field(factory=list)
    """The latest payloads of its calls, which the verifier would otherwise ask the store for."""
    for_guards_bytes: int = 0

    def keep_for_guards(self, payloads: tuple[Payload, ...]) -> None:
        for by in self.enclosing():
            for payload in payloads if by.frame.guards else ():
                by.for_guards.append(payload)
                by.for_guards_bytes += len(payload.data) + _PAYLOAD_OVERHEAD_BYTES
            if by.for_guards_bytes > _FOR_GUARDS_BYTES:
                by.take_for_guards()

    def take_for_guards(self) -> tuple[Payload, ...]:
        taken, self.for_guards, self.for_guards_bytes = self.for_guards, [], 0
        return tuple(taken)

    def deliver_children(self) -> None:
        while self.ended_children:
            self.ended_children.pop(0)()

    def enclosing(self) -> tuple["ActivePass", ...]:
        """This pass, then the one that started its flow, and so on up to the root flow."""
        caller = self.frame.caller
        return (self,) if caller is None else (self, *caller.enclosing())


class StepSlots:
    """The `max_steps` slots that all runs share. A step holds one while it executes."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._unbounded: deque[Callable[[], bool]] = deque()
        self._queue: deque[Callable[[], bool]] = deque()
        self.timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._if_queued: list[Callable[[], None]] = []

    @property
    def next_timer(self) -> float:
        return self.timers[0][0] if self.timers else math.inf

    def submit(self, start: Callable[[], bool], *, first: bool = False) -> None:
        """`start` is called when a slot is free, and says whether it took it."""
        if first:
            self._queue.appendleft(start)
        else:
            self._queue.append(start)

    def submit_unbounded(self, start: Callable[[], bool]) -> None:
        """For work that runs in a slot which is already taken."""
        self._unbounded.append(start)

    def if_queued(self, then: Callable[[], None]) -> None:
        """Call `then` after the next `fill`, unless that leaves nothing waiting."""
        self._if_queued.append(then)

    def set_timer(self, at: float, on_due: Callable[[], None]) -> None:
        """For work whose time can run out in the queue. Timers are dropped once that is empty."""
        if at < math.inf:
            heapq.heappush(self.timers, (at, next(self._numbers), on_due))

    def run_due_timers(self, now: float) -> None:
        while self.next_timer <= now:
            heapq.heappop(self.timers)[2]()

    def release(self) -> None:
        self._free += 1

    def fill(self) -> None:
        while self._unbounded or (self._free and self._queue):
            if self._unbounded:
                self._unbounded.popleft()()
            elif self._queue.popleft()():
                self._free -= 1
        if self._queue:
            for then in self._if_queued:
                then()
        else:
            self.timers.clear()
        self._if_queued.clear()


@define(eq=False, kw_only=True)
class ActiveRun:
    """A run from one start or resume until nothing of it is in flight."""

    log: RunLog
    fold: Fold
    slots: StepSlots
    check_ids: Iterator[int]
    executing: dict[str, e.Call]
    """Writes that were given up on, and whose code is still running."""
    source: Record | None
    """In a replay, the record to follow."""
    drift: tuple[str, ...]
    simulators: m.Simulators
    divergence_seconds: float
    sampling: m.Sampling | None = None
    trial_deadline: Deadline | None = None
    """In an upgrade's trial, it takes the place of every `seconds` budget."""
    frames: dict[str, FlowFrame] = field(factory=dict)
    passes: dict[m.Token, ActivePass] = field(factory=dict)
    guarding: dict[str, Program] = field(factory=dict)
    """By path, the child flows with guards, which may have to judge an undo after their end."""
    is_leaving: bool = False
    """It is to be left open, so not even an undo is started."""
    session_length: int = 0
    """Its session has at least this many appends."""
    held_wakes: dict[str | None, None] | None = None
    """Set while it sleeps without room under `max_runs`: what is to be woken once it has room."""

    def budget(self, declared: Budget | None) -> Budget | None:
        """The budget that applies, which is none in an unsafe run that drops budgets."""
        return None if Guarantee.BUDGETS in self.fold.started.drops else declared

    def release_slot(self, running: ActivePass) -> None:
        if running.holds_slot:
            running.holds_slot = False
            self.slots.release()

    def deadline(self, path: str) -> Deadline:
        """When the nearest `seconds` budget around `path` runs out. A replay has none."""
        return self.trial_deadline or (Deadline() if self.source else self.log.deadline(path))

    def values(self, frame: FlowFrame, names: Iterable[str]) -> tuple[tuple[str, Ref], ...]:
        """References to those of a flow's outputs and inputs that exist."""
        values = []
        inputs = {given.name: given.value for given in self.fold.flows[frame.path].admission.inputs}
        for name in names:
            step = self.fold.steps.get(join(frame.path, name))
            if ref := (step.output if step else inputs.get(name)):
                values.append((name, ref))
        return tuple(values)

    def visibility(
        self, frame: FlowFrame, names: Collection[str], calls: m.CallsByStep
    ) -> Visibility:
        """The narrowest visibility of these outputs, inputs and calls, for a finding on them."""
        steps = (self.fold.steps.get(join(frame.path, name)) for name in names)
        inputs = self.fold.flows[frame.path].admission.inputs
        return Visibility.narrowest(
            *(step.started.visibility for step in steps if step),
            *(given.visibility for given in inputs if given.name in names),
            self.fold.visibility_of(state for _, states in calls for state in states),
        )

    def is_running(self, step: str) -> bool:
        return any(running.token.step == step for running in self.passes.values())


class FlowControl(Protocol):
    """What steps, checks, children and the call gate can have the `Scheduler` do to a flow."""

    def open(
        self, path: str, program: Program, context: Snapshot[Context], child: m.RunChild | None
    ) -> None: ...
    def advance(self, frame: FlowFrame, ready: list[Work]) -> None: ...
    def close_if_idle(self, frame: FlowFrame) -> None: ...
    def stop(self, flow: str, stop: e.Stop) -> None: ...
    def stop_for_finding(self, finding: e.Found) -> None: ...
    def interrupt(self, why: e.Stop) -> None: ...
    def wake(self, step: str | None) -> None: ...
    def close_wait(self, by: ActivePass, closed: m.WaitClosed) -> None: ...
    def rejoin(self, child: str) -> None: ...
    def park_waits(self, by: ActivePass) -> bool: ...
    def exhaust(self, shortfall: Shortfall) -> None: ...
    def out_of_time(self, deadline: Deadline) -> bool: ...
    def allows_entropy(self, by: ActivePass, next_use: str | None) -> bool: ...
