"""What a replay or a comparison of two runs hands back."""

from typing import Any

from attrs import frozen

from affidavit.contracts.vocabulary import Verdict


@frozen(kw_only=True)
class Difference:
    """One way in which a replay differs from its record, or a second run from a first."""

    kind: str
    """`input`, `call`, `result`, `write`, `output`, `artifact`, `step`, `finding` or `status`.

    `evidence` says instead why a record can't support a verdict.
    """
    message: str
    step: str | None = None
    tool: str | None = None
    path: str | None = None
    """Where inside the value, such as `$.messages[2].content`."""
    recorded: Any = None
    replayed: Any = None
    tolerated: bool = False
    """The run's envelope allows it."""


@frozen(kw_only=True)
class ReplayReport:
    id: str | None
    """Of the replay's own record, or `None` when the original was unfit to replay."""
    run_id: str
    verdict: Verdict
    differences: tuple[Difference, ...]
    drift: tuple[str, ...]
    """How the plan and environment changed. Drift is not a difference in behaviour."""
