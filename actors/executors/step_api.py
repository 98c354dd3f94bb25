"""All that an integration may know of the step that it runs in, or do to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from attrs import evolve, frozen

from affidavit.actors.executors.bridge import from_thread, on_runtime_loop
from affidavit.actors.executors.call_site import CallSite, Editor, current_site
from affidavit.actors.executors.calls.authority import note_refusal
from affidavit.actors.executors.context import current, site_or_refusal
from affidavit.actors.executors.divergence import diverge
from affidavit.actors.executors.entry import call_async, call_sync
from affidavit.actors.usercode.errors.payloads import says_nothing_happened, unwrap_group
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode

__all__ = [
    "Step",
    "call_async",
    "call_sync",
    "current",
    "refused",
    "says_nothing_happened",
    "unwrap_group",
]

T = TypeVar("T")


@frozen
class Step:
    _site: CallSite

    @staticmethod
    def here() -> "Step | None":
        site = current_site.get()
        return None if site is None else Step(site)

    @staticmethod
    def required(by: str) -> "Step":
        return Step(site_or_refusal(by))

    @property
    def in_call(self) -> bool:
        """Whether this code is a tool's, and so covered by that call's effect and cost."""
        return self._site.call is not None

    @property
    def calling(self) -> Tool | None:
        """The tool whose code this is."""
        call = self._site.call
        return next((tool for tool in self.tools if call and tool.spec.name == call.tool), None)

    @property
    def on_loop(self) -> bool:
        """False in a `def` step, even on an event loop of its own."""
        return self._site.step_pass.services.on_loop()

    @property
    def is_replay(self) -> bool:
        """Whether it only tries a run again, in a replay or an experiment."""
        return self._site.step_pass.token.run.mode.reruns

    @property
    def is_sample(self) -> bool:
        return self._site.step_pass.token.run.mode is Mode.EXPERIMENT

    @property
    def has_format_1_calls(self) -> bool:
        """Whether the run, or one that it forks or replays, was begun in format 1."""
        return self._site.step_pass.token.run.redaction == 1

    @property
    def tools(self) -> Iterator[Tool]:
        return (granted.tool for granted in self._site.step_pass.tools.values())

    @property
    def calls_asked(self) -> Sequence[str]:
        """The names of all that this step's or tool's code has asked for in this pass, in order."""
        return self._site.execution.asked

    def unrecorded_tools(self) -> set[str]:
        """Those that earlier passes ran for a model without making a call."""
        history = self._site.step_pass.assignment.history
        states = (*history.calls, *(inherited_call.state for inherited_call in history.inherited))
        return {name for state in states for name in state.call.unrecorded_tools}

    def local(self, make: Callable[[], T]) -> T:
        """The one `make()` of this execution of the step's or tool's code."""
        kept = self._site.execution.locals
        found: T = kept[make] if make in kept else kept.setdefault(make, make())
        return found

    def cached(self, make: Callable[[], T]) -> T:
        """As `local`, for what only saves work. It is dropped as soon as that code ends."""
        visit = self._site.visit
        while visit.outer is not None:
            visit = visit.outer
        found: T = visit.caches.get(make) or visit.caches.setdefault(make, make())
        return found

    def watching_writes(self, before_write: Callable[[str], None]) -> Any:
        """Within it, `before_write` is told what is about to write, and may refuse it."""
        outer = self._site.before_write

        def both(what: str) -> None:
            before_write(what)
            outer(what)

        return self._as(before_write=both)

    def after_unrecorded(self, tools: tuple[str, ...]) -> Any:
        """A model call within it is recorded as carrying the results of these tools."""
        return self._as(unrecorded_tools=tools)

    def on_behalf_of(self, context: object) -> Any:
        """A tool's call within it is told apart by `context`, as a method's is by its object."""
        return self._as(on_behalf_of=context)

    def edited_by(self, editor: Editor) -> Any:
        """An edit of a call within it is held to `editor`, in place of the tool's annotations."""
        return self._as(editor=editor)

    def watching_edits(self, on_edit: Callable[[str, dict[str, Any]], None]) -> Any:
        """Within it, `on_edit` is told the tool and the changes of each call that was edited."""
        return self._as(on_edit=on_edit)

    def watching_reuse(self, on_reuse: Callable[[str], None]) -> Any:
        """Within it, `on_reuse` is told the tool of each call that `once_per` answers."""
        return self._as(on_reuse=on_reuse)

    async def stop(self, because: str) -> NoReturn:
        """Leave the run open, or give a replay no verdict. No handler of the step's sees it."""
        await on_runtime_loop(self._site, lambda: self._stop(because))
        raise AssertionError

    def stop_blocking(self, because: str) -> NoReturn:
        from_thread(self._site, lambda: self._stop(because))
        raise AssertionError

    async def _stop(self, because: str) -> NoReturn:
        await diverge(self._site.step_pass, None, None, because=because)
        await self._site.park()

    @contextmanager
    def _as(self, **changes: Any) -> Iterator[None]:
        token = current_site.set(evolve(self._site, **changes))
        try:
            yield
        finally:
            current_site.reset(token)


def refused(what: str, code: str, message: str) -> Refusal:
    """The refusal for an integration to raise, noted on the run if this code is in a step."""
    refusal = Refusal(code, message)
    if site := current_site.get():
        note_refusal(site, what, refusal)
    return refusal
