"""How a run stands at each of the six gates, and what its policy makes of a finding."""

from collections.abc import Sequence

from attrs import frozen

import affidavit as af
from affidavit.contracts.refusals import CODES
from affidavit.contracts.verdicts.arbitration import Bearing, bearing

_JUDGED = ("check.", "policy.", "escalation.")
_UNAUTHORISED = ("budget.", "call.denied", "entropy.")

PASSED, FAILED, OPEN, UNTRIED = "passed", "failed", "waiting", "not reached"


@frozen
class GateState:
    gate: af.Gate
    state: str
    note: str


def gates_of(run: af.Run, replays: Sequence[af.ReplayReport]) -> list[GateState]:
    code = run.failure.code if run.failure else ""
    return [
        GateState(af.Gate.RESOLUTION, PASSED, f"Plan {run.fingerprint[:12]} was admitted"),
        GateState(af.Gate.AUTHORITY, *_authority(run, code)),
        GateState(af.Gate.FINALIZATION, *_finalization(run, code)),
        GateState(af.Gate.ARBITRATION, *_arbitration(run, code)),
        # A record or payload that fails its hash is refused, and gets no page.
        GateState(af.Gate.PERSISTENCE, PASSED, "The record matches its hashes"),
        GateState(af.Gate.REPLAY, *_replay(run, code, replays)),
    ]


def _authority(run: af.Run, code: str) -> tuple[str, str]:
    if code.startswith(_UNAUTHORISED) or (code in CODES and CODES[code][0] is af.Gate.AUTHORITY):
        return FAILED, f"Stopped by {code}"
    kinds = {request.kind for request in run.waiting_on} - {af.RequestKind.ESCALATION}
    if any(kind.needs_a_person for kind in kinds):
        return OPEN, "A person must answer"
    if run.mode is af.Mode.OBSERVE:
        return UNTRIED, "The work was done elsewhere"
    if run.mode is af.Mode.UNSAFE:
        return "unknown", "Guarantees were dropped"
    return PASSED, "Every call sent was allowed" + ("" if run.status.sealed else " so far")


def _finalization(run: af.Run, code: str) -> tuple[str, str]:
    if not run.status.sealed:
        return UNTRIED, "The run is still open"
    if code == "trace.incomplete":
        return FAILED, "The trace is incomplete"
    return PASSED, "The trace is closed"


def _arbitration(run: af.Run, code: str) -> tuple[str, str]:
    if any(request.kind is af.RequestKind.ESCALATION for request in run.waiting_on):
        return OPEN, "A person must decide"
    if code.startswith(_JUDGED) and code != "policy.effect":
        return FAILED, f"Decided by {code}"
    if run.status is af.Status.ACCEPTED:
        return PASSED, "The policy accepts it"
    if not run.status.sealed:
        return UNTRIED, "The run is still open"
    return (UNTRIED, "It was stopped first") if code else ("unknown", "Only a live run is accepted")


def _replay(run: af.Run, code: str, replays: Sequence[af.ReplayReport]) -> tuple[str, str]:
    if code == "resume.diverged":
        return FAILED, "A resume left the record"
    if (verdict := replays[0].verdict if replays else run.verdict) is None:
        return UNTRIED, "It has not been replayed"
    which = "This" if run.verdict else "Last"
    state = {af.Verdict.UNACCEPTABLE: FAILED, af.Verdict.NON_CERTIFIABLE: "unknown"}
    return state.get(verdict, PASSED), f"{which} replay: {verdict.replace('_', ' ')}"


def consequence(finding: af.Finding, policy: af.Policy | None) -> str:
    """What the policy makes of a finding. `policy` is `None` once the plan is erased."""
    if policy is None:
        return "The policy was erased"
    if finding.engine == "guard" and finding.result is af.Result.FAILED:
        return "The call was not sent"
    votes = policy.arbitration == "quorum" and finding.engine == "check"
    match bearing(finding, policy):
        case Bearing.STOPS if finding.result is af.Result.ERROR:
            return "No verdict, so the run can't be certified"
        case Bearing.STOPS:
            return "Rejects the run"
        case Bearing.ESCALATES:
            return "Left to a person"
        case _ if finding.passed:
            return "A vote for the run" if votes else "No objection"
    return "A vote against the run" if votes else "Only a warning"
