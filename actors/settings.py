"""The options of one runtime, which every actor reads and none changes."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from attrs import field, frozen

from affidavit.actors.instruments import Instruments
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.authority import Grant
from affidavit.contracts.plans.program import Tool
from affidavit.contracts.record.events import Call
from affidavit.contracts.secrets.redactor import Redactor

RunTool: TypeAlias = Callable[[Tool, Call, Callable[[], Any]], Any]


def system_time_us() -> int:
    return time.time_ns() // 1000


def run_directly(tool: Tool, call: Call, invoke: Callable[[], Any]) -> Any:
    return invoke()


@frozen(kw_only=True)
class Settings:
    grant: Grant
    max_runs: int
    max_steps: int
    max_threads: int
    divergence_seconds: float
    grace_seconds: float
    settle_seconds: float = 10.0
    limits: Limits = field(factory=Limits)
    look_up_secret: Callable[[str], str | None] = field(default=os.getenv, repr=False)
    """The `repr` of `os.environ.get` has the whole environment."""
    redactor: Redactor = field(factory=Redactor)
    """What is masked from the start. Secrets that are looked up later add to it."""
    instruments: Instruments = field(factory=Instruments)
    now_us: Callable[[], int] = system_time_us
    lease_seconds: float | None = None
    """Set if the store leases its runs. It is then asked before every call of a tool."""
    run_tool: RunTool = run_directly
    """Every execution of a tool's code on this host goes through it, so that a test can watch."""
