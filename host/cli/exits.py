"""Exit statuses, which scripts rely on."""

from collections.abc import Mapping
from enum import IntEnum

from affidavit.contracts.results import Failure
from affidavit.contracts.vocabulary import Mode, Status, Verdict


class Exit(IntEnum):
    SUCCESS = 0
    BAD = 1
    REFUSED = 2
    NON_CERTIFIABLE = 3
    OPEN = 4


FOR_STATUS: Mapping[Status, Exit] = {
    Status.ACCEPTED: Exit.SUCCESS,
    Status.REJECTED: Exit.BAD,
    Status.FAILED: Exit.BAD,
    Status.CANCELLED: Exit.BAD,
    Status.NON_CERTIFIABLE: Exit.NON_CERTIFIABLE,
    Status.RUNNING: Exit.OPEN,
    Status.WAITING: Exit.OPEN,
    Status.INTERRUPTED: Exit.OPEN,
}

FOR_VERDICT: Mapping[Verdict, Exit] = {
    Verdict.ACCEPTABLE: Exit.SUCCESS,
    Verdict.ACCEPTABLE_WITH_WARNINGS: Exit.SUCCESS,
    Verdict.UNACCEPTABLE: Exit.BAD,
    Verdict.NON_CERTIFIABLE: Exit.NON_CERTIFIABLE,
}


def exit_for(status: Status, mode: Mode, failure: Failure | None) -> Exit:
    """No one expects a dry run or an observation to be certified, as they might an unsafe run.

    But an observation is made for its rules' verdicts, and has a `failure` if one is missing.
    """
    expected = mode is Mode.DRY_RUN or (mode is Mode.OBSERVE and failure is None)
    if status is Status.NON_CERTIFIABLE and expected:
        return Exit.SUCCESS
    return FOR_STATUS[status]


def exit_if(*, ok: bool) -> Exit:
    return Exit.SUCCESS if ok else Exit.BAD
