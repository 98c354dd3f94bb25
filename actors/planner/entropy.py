"""Holding a flow, and those that enclose it, to the entropy that they declared."""

from typing import TYPE_CHECKING

from affidavit.actors.planner.state import Pass
from affidavit.contracts.plans.determinism import Violation
from affidavit.contracts.record import events as e
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, ENTROPY
from affidavit.contracts.vocabulary import Result, Status

if TYPE_CHECKING:
    from affidavit.actors.planner.scheduler import Session


def allows_entropy(session: "Session", by: Pass, next_use: str | None) -> bool:
    """Act on any violation so far, or by one more use of a source. `False` if that halts."""
    for frame in () if session.source else (outer.frame for outer in by.enclosing()):
        declared = frame.program.plan.manifest.determinism
        if declared is None:
            continue
        for code, summary in declared.violations(session.fold.accounts[frame.path].spent, next_use):
            if declared.on_violation is Violation.HALT:
                session.stop(frame.path, e.Stop(Status.FAILED, code, summary, by.token.step))
                return False
            if declared.on_violation is Violation.DEGRADE:
                session.log.note([e.Warned("entropy.degraded", f"{summary}, so it is degraded.")])
                continue
            session.log.note([e.Warned(code, f"{summary}, so it can't be certified.")])
            finding = e.Found(frame.path, ENTROPY, (), Result.ERROR, blocking=False, engine=BUILTIN)
            if finding not in session.fold.findings.get(frame.path, ()):
                session.log.emit(finding)
    return True
