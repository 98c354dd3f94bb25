"""Where in a run some code is: in which pass, on which path, and inside which call."""

import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, NoReturn, Protocol

from attrs import define, field, frozen

from affidavit.actors.executors.execution import Execution
from affidavit.actors.executors.step_pass import PendingCall, StepPass
from affidavit.actors.executors.transcripts import Transcript
from affidavit.actors.mail import loop
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Snapshot
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.actors.usercode.containment import Cancelled, Containment, Outcome
from affidavit.contracts.matching.incoming import MAIN, Counts
from affidavit.contracts.names import step_name
from affidavit.contracts.payloads import Payload, Ref
from affidavit.contracts.record.events import Call
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.locations import Trail


class Workers(Protocol):
    """Runs a step's or a tool's code on another machine. `affidavit.workers` implements it.

    Both methods raise a `Refusal` if no worker took the work up, and then nothing has happened.
    """

    lease_us: int
    """How long a write's worker can go on after it last heard from the host."""

    async def run_step(
        self, site: "CallSite", arguments: Mapping[str, Any], canceller: Canceller
    ) -> Outcome: ...

    async def run_tool(
        self, site: "CallSite", arguments: Mapping[str, Any], canceller: Canceller
    ) -> tuple[Outcome, bool]:
        """Also says whether the worker could still be executing the tool."""


class Editor(Protocol):
    """Stands in for a tool's annotations, where a framework holds the real arguments."""

    def types(self) -> Mapping[str, Any]:
        """The annotation of each argument that a person may change."""

    def fit(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The changes as they are to be recorded. It raises if they don't fit."""

    def use(self, changes: dict[str, Any]) -> None:
        """Every send from now on is to have these recorded changes."""

    def defaulted(self, arguments: Any) -> Iterator[Trail]:
        """The places in the recorded arguments that hold their defaults."""


@define(eq=False)
class Visit:
    """One execution of the code at a path: a step's, a tool's or a map item's."""

    path: str
    outer: "Visit | None" = None
    """For a map item, the visit that runs its map."""
    canceller: Canceller | None = None
    """For a map item, what stops it."""
    counts: Counts = field(factory=Counts)
    """How many calls and draws of each kind it has made, which numbers the next."""
    main_task: Hashable = None
    """The task or thread that the code was started in."""
    transcripts: list[Transcript] = field(factory=list, repr=False)
    caches: dict[object, Any] = field(factory=dict, repr=False)

    @property
    def is_stopped(self) -> bool:
        cancelled = self.canceller is not None and self.canceller.cancelled
        return cancelled or (self.outer is not None and self.outer.is_stopped)

    def run(
        self,
        containment: Containment,
        work: Callable[[], Any],
        canceller: Canceller,
        *,
        is_async: bool,
        depth: int,
    ) -> Awaitable[Outcome]:
        """As `Containment.run`, and notes the task or thread that `work` runs in."""
        begin = partial(self._begin, work, is_async)
        return self._until_ended(containment.run(begin, canceller, is_async=is_async, depth=depth))

    async def _until_ended(self, running: Awaitable[Outcome]) -> Outcome:
        outcome = await running
        # These can take megabytes, and an error's traceback or a timer may keep the visit alive.
        self.transcripts.clear()
        self.caches.clear()
        if not isinstance(outcome, Cancelled):
            self.main_task = None  # The task's context refers back to this.
        return outcome

    def _begin(self, work: Callable[[], Any], is_async: bool) -> Any:
        self.main_task = loop.current_task() if is_async else threading.get_ident()
        return work()


@frozen
class CallSite:
    """What a call needs to know about the code that makes it. `current_site` holds it."""

    step_pass: StepPass
    execution: Execution
    visit: Visit
    context_at: Callable[["CallSite"], object]
    """Makes the `af.Context` of a tool that is called from here."""
    workers: Workers | None = None
    call: Call | None = None
    """In a tool, the call that is running it."""
    inside: PendingCall | None = None
    """The same call, as the pass tracks it."""
    salt: str = ""
    """Added to the digests of reads from here, so that none is answered from the record."""
    before_write: Callable[[str], None] = lambda _: None
    """Told what is about to write from here, and may refuse it. Map items inherit it."""
    unrecorded_tools: tuple[str, ...] = ()
    """The value for `Call.unrecorded_tools` in a call that is made from here."""
    on_behalf_of: object = None
    """What a framework gives its tools besides their arguments. It counts as a method's object."""
    editor: Editor | None = None
    key_in_doubt: bool = False
    """In a `reconcile`: the write may have been made with another run's idempotency key."""
    on_edit: Callable[[str, dict[str, Any]], None] | None = None
    """Told the tool and the changed arguments of an edited call, ahead of its outcome."""
    on_reuse: Callable[[str], None] = lambda _: None
    """Told the tool of a call that gets the result of the first with its `once_per` key."""

    @property
    def path(self) -> str:
        return self.visit.path

    @property
    def is_over(self) -> bool:
        return self.step_pass.is_over(self.inside)

    def awaits(self, arguments: Ref) -> bool:
        """Whether the record has a call from here with these arguments, yet to be asked for."""
        execution = self.execution
        return execution.has_record and execution.drive().matcher.awaits(self.path, arguments)

    def pack_as_asked(self, data: bytes, what: str) -> Payload:
        """Arguments on record with a secret unmasked, from before its first use, stay so."""
        forms = self.step_pass.redactor.earlier_forms(data)
        as_asked = next((forms[ref].pack(data) for ref in forms if self.awaits(ref)), None)
        return as_asked or self.step_pass.pack(data, what)

    def caller(self) -> Hashable:
        """The task or thread that is asking, as the matcher knows it."""
        me: Hashable = loop.current_task()
        if (acting := acting_for.get()) is not None and acting[0] is me:
            me = acting[1]
        if me != self.visit.main_task:
            return me
        return self.path if self.visit.outer else MAIN

    def refusal(self) -> Refusal | None:
        """Why code here can no longer do anything, if it can't."""
        if not (self.is_over or self.visit.is_stopped):
            return None
        return Refusal(
            "token.revoked",
            f"Step {step_name(self.step_pass.token.step)!r} has ended or been stopped, so this "
            "code has no authority to make calls. Finish a step's threads and tasks before it "
            "returns.",
        )

    @property
    def may_begin(self) -> bool:
        """A step that is stopping starts no calls, but a tool that is under way still may."""
        return self.step_pass.ending is None or self.inside is not None

    async def tell_planner(self, message: m.FromStep | m.AboutCalls) -> None:
        if (driver := self.execution.driver) is not None:
            driver.note_turns()
        await self.step_pass.tell_planner(message)

    async def park(self) -> NoReturn:
        await self.step_pass.park(self.inside, self.path)


current_site: ContextVar[CallSite | None] = ContextVar("affidavit_site", default=None)
acting_for: ContextVar[tuple[object, Hashable] | None] = ContextVar("affidavit_for", default=None)
"""A task of the runtime's loop, and the thread or other loop's task whose call it makes."""


def calling_thread() -> int | None:
    """The thread that is blocked until this task has made its call, if one is."""
    task, caller = acting_for.get() or (None, None)
    return caller if isinstance(caller, int) and task is loop.current_task() else None


def callers_context() -> Snapshot[Context]:
    """Steps see the context variables of whoever started the run, but are not inside its step."""
    context = copy_context()
    context.run(current_site.set, None)
    return Snapshot(context, Context.copy)
