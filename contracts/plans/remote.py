"""What a step or tool asks of the worker that runs it."""

import math
from collections.abc import Mapping

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal


def _amount(value: float) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise Refusal("option.invalid", f"{value!r:.80} is no amount. Give zero or more.")
    return float(value)


def _amounts(given: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise Refusal("option.invalid", f"resources={given!r:.80} is not valid. Give a dict.")
    return {name: _amount(given[name]) for name in sorted(given)}


@frozen(kw_only=True)
class Remote:
    """Where code runs is no part of a plan's identity, so a run can resume elsewhere."""

    cpus: float = field(default=1.0, converter=_amount)
    gpus: float = field(default=0.0, converter=_amount)
    memory_bytes: float = field(default=0.0, converter=_amount)
    resources: dict[str, float] = field(factory=dict, converter=_amounts, hash=False)
    """Amounts of the cluster's own named resources."""

    @property
    def only_cpus(self) -> bool:
        """CPUs are all that a waiting worker can lend to the work that it waits for."""
        return not (self.gpus or self.memory_bytes or any(self.resources.values()))


def as_remote(given: object) -> Remote | None:
    if isinstance(given, bool):
        return Remote() if given else None
    if not isinstance(given, Remote | None):
        raise Refusal(
            "option.invalid", f"remote={given!r:.80} is not valid. Give True or an af.Remote."
        )
    return given
