"""What a waiting run needs of a person, and why, in words."""

from collections.abc import Mapping

from affidavit.contracts.payloads import Ref
from affidavit.contracts.reading.details import read_detail
from affidavit.contracts.record.events import RequestOpened
from affidavit.contracts.record.state import Record
from affidavit.contracts.vocabulary import Cut, RequestKind

_NEEDS = {
    RequestKind.APPROVAL: "approval of a call to {tool}",
    RequestKind.QUESTION: "an answer to a question",
    RequestKind.UNKNOWN_OUTCOME: "someone to say whether a call to {tool} happened",
    RequestKind.ESCALATION: "a person's decision on a finding",
    RequestKind.BUDGET: "a higher budget",
    RequestKind.REPEAT: (
        "someone to say whether to send a second call to {tool}, which may be a retry of one "
        "that has happened"
    ),
}
_CAUSES = {
    Cut.CRASH: "its process died during the call",
    Cut.ERROR: "it ended in an error that doesn't prove that nothing happened",
    Cut.TIMEOUT: "it timed out",
    Cut.STOPPED: "a cancel, a deadline or the closing of its runtime cut it",
    Cut.ABANDONED: "the step's own code cancelled it, as a timeout or a task group does",
    Cut.RESTORED: "this store is a backup, and the run may have gone on after it was made",
    Cut.UNREPORTED: "no result was reported",
}
_LONGEST_ERROR = 300


def need_of(request: RequestOpened, record: Record, payloads: Mapping[Ref, bytes]) -> str:
    call, why = request.call, request.why
    state = record.calls.get(call.id) if call else None
    if state and state.cut and request.request_kind is RequestKind.UNKNOWN_OUTCOME:
        visibility = record.steps[state.call.step].started.visibility
        error = read_detail(payloads, state.error, visibility)
        why = _CAUSES[state.cut] + (f": {error[:_LONGEST_ERROR]}" if error else "")
    need = _NEEDS[request.request_kind].format(tool=call.tool if call else None)
    return f"{need} ({why})" if why else need
