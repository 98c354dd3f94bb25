"""The limits and patience of one runtime."""

import time
from collections.abc import Callable

from attrs import field, frozen

from affidavit.actors.instruments import Instruments
from affidavit.actors.links import Executor
from affidavit.actors.vault import Vault
from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.gates.authority import Grant


def system_time_us() -> int:
    return time.time_ns() // 1000


@frozen(kw_only=True)
class Settings:
    grant: Grant
    max_runs: int
    max_steps: int
    max_threads: int
    divergence_seconds: float
    grace_seconds: float
    limits: Limits = field(factory=Limits)
    vault: Vault = field(factory=Vault)
    instruments: Instruments = field(factory=Instruments)
    executor: Executor | None = None
    now_us: Callable[[], int] = system_time_us
