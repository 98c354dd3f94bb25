"""What the planner keeps about the flows and steps that are in flight."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from enum import IntEnum

from attrs import define, field

from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.planner.log import Deadline
from affidavit.contracts.plans.program import Program
from affidavit.contracts.plans.schedule import CheckWork, Schedule, StepWork, Work
from affidavit.contracts.record.calls import enclosing_calls


class Authority(IntEnum):
    """What a pass's token still allows."""

    NOTHING = 0
    FINISHING = 1
    """Only the calls that its tools in flight make."""
    FULL = 2


@define(eq=False)
class Frame:
    """The root flow or a child, while it runs."""

    path: str
    program: Program
    context: Snapshot[Context]
    schedule: Schedule
    caller: "Pass | None" = None
    waiters: list[m.RunChild] = field(factory=list)
    """Those who asked for this child. One that asks again, after a timeout, joins it."""
    queued: dict[StepWork, None] = field(factory=dict)
    passes: dict[m.Token, "Pass"] = field(factory=dict)
    checks: dict[int, tuple[CheckWork, Deadline]] = field(factory=dict)
    suspended: dict[Work, None] = field(factory=dict)
    halted: bool = False
    closed: bool = False

    @property
    def pooled(self) -> bool:
        """A tool's child takes no slot: the step with the last may wait for that tool's reserve."""
        return not enclosing_calls(self.path)

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.passes or self.checks)


@define(eq=False)
class Pass:
    """One pass through a step: an attempt, or the re-entry of one."""

    token: m.Token
    frame: Frame
    work: StepWork
    deadline: Deadline
    authority: Authority = Authority.FULL
    holds_slot: bool = True
    children: dict[Frame, None] = field(factory=dict)
    answers: list[Callable[[], None]] = field(factory=list)
    """Each tells it of a child that has ended, and is held back until it has a slot again."""
    nudged: bool = False
    """Something that it may be waiting for has come since it began."""

    def hear_of_children(self) -> None:
        while self.answers:
            self.answers.pop(0)()

    def enclosing(self) -> Iterator["Pass"]:
        current: Pass | None = self
        while current is not None:
            yield current
            current = current.frame.caller


class Pool:
    def __init__(self, size: int) -> None:
        self._free = size
        self._unbounded: deque[Callable[[], bool]] = deque()
        self._queue: deque[Callable[[], bool]] = deque()
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    @property
    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else math.inf

    def submit(self, start: Callable[[], bool], *, first: bool = False) -> None:
        """`start` is called when a slot is free, and says whether it took it."""
        if first:
            self._queue.appendleft(start)
        else:
            self._queue.append(start)

    def submit_unbounded(self, start: Callable[[], bool]) -> None:
        """For work that runs in a slot which is already taken."""
        self._unbounded.append(start)

    def set_alarm(self, at: float, ring: Callable[[], None]) -> None:
        """For work whose time can run out in the queue. It may not ring once the queue is empty."""
        if at < math.inf:
            heapq.heappush(self._alarms, (at, next(self._numbers), ring))

    def ring_alarms(self, now: float) -> None:
        while self.next_alarm <= now:
            heapq.heappop(self._alarms)[2]()

    def release(self) -> None:
        self._free += 1

    def fill(self) -> None:
        while self._unbounded or (self._free and self._queue):
            if self._unbounded:
                self._unbounded.popleft()()
            elif self._queue.popleft()():
                self._free -= 1
        if not self._queue:
            self._alarms.clear()
