"""One execution of a step's or a tool's code, which gets a matcher only if it makes a call."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from affidavit.actors.executors.matcher_driver import MatcherDriver
from affidavit.actors.executors.step_pass import StepPass
from affidavit.actors.usercode.cancellation import Canceller
from affidavit.contracts.matching.history import NO_HISTORY, History, MatchPolicy


class Execution:
    """The code's map items share it. Only the runtime's loop may use its driver."""

    __slots__ = (
        "__weakref__", "_began", "_canceller", "_history", "_outer", "_path", "_step_pass", "asked",
        "driver", "locals", "policy",
    )  # fmt: skip

    def __init__(
        self,
        step_pass: StepPass,
        path: str,
        canceller: Canceller,
        policy: MatchPolicy,
        history: History,
        outer: MatcherDriver | None = None,
    ) -> None:
        """For a tool, `outer` is the driver of the code that called it."""
        self.policy = policy
        self.driver: MatcherDriver | None = None
        """`None` until the first `drive`."""
        self.asked: list[str] = []
        """The name of each tool, wait, map or child flow that the code has asked for."""
        self.locals: dict[object, Any] = {}
        """What integrations keep for as long as the code runs."""
        self._step_pass, self._path, self._canceller = step_pass, path, canceller
        self._history, self._outer = history, outer
        self._began = step_pass.services.now()

    @property
    def has_record(self) -> bool:
        return self._history is not NO_HISTORY

    def drive(self) -> MatcherDriver:
        """Its driver, which is made with its matcher if it has none yet."""
        if self.driver is None:
            self.driver = MatcherDriver(
                self._step_pass,
                self._path,
                self._canceller,
                self.policy,
                self._history,
                self._outer,
                self._began,
            )
        return self.driver

    def end_notice(self, thread: int) -> Callable[[], None]:
        """A function by which any thread can say that it has yielded. It keeps no pass alive."""
        weak = weakref.ref(self)

        def tell() -> None:
            if (execution := weak()) is not None and (driver := execution.driver) is not None:
                with suppress(RuntimeError):  # The runtime's loop has closed.
                    execution._step_pass.services.soon(lambda: driver.thread_yielded(thread))

        return tell

    def tool_ended(self) -> None:
        """A tool's turns are recorded in case it is sent again."""
        if self.driver is not None:
            self.driver.code_ended()
            self.driver.note_turns()
