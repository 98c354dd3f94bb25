"""The checks that cover every step, whatever the flow declares."""

from collections.abc import Iterable, Mapping

from affidavit.contracts.artifacts.kinds import RULES
from affidavit.contracts.record.events import Found
from affidavit.contracts.record.state import StepState
from affidavit.contracts.vocabulary import Owner, Result, StepKind

BUILTIN = "builtin"
SCHEMA = "schema"
PROVENANCE = "provenance"


_CONTRACT_RULES = {rule for rules in RULES.values() for rule in rules}

OWNERS = {
    StepKind.STEP: Owner.RUNTIME,
    StepKind.RETRIEVAL: Owner.INDEX,
    StepKind.REASONING: Owner.REASON,
    StepKind.AGENT: Owner.AGENT,
}
"""Who answers for a failure in a step of each kind."""


def held_to_contract(findings: Iterable[Found]) -> set[str]:
    """The steps whose kind's contract has been checked."""
    contracts = (f for f in findings if f.engine == BUILTIN and f.rule in _CONTRACT_RULES)
    return {finding.targets[0] for finding in contracts}


def builtin_findings(
    steps: Mapping[str, StepState], earlier_findings: Iterable[Found], flow: str
) -> list[Found]:
    """Findings on a flow's finished steps.

    An output is held to its annotation as its step ends, and a mismatch is a finding at once.
    The steps without one pass here.
    """
    finished = {name: step for name, step in steps.items() if step.output}
    misfits = {
        target
        for finding in earlier_findings
        if (finding.engine, finding.rule, finding.result) == (BUILTIN, SCHEMA, Result.FAILED)
        for target in finding.targets
    }
    unsourced = {
        name
        for name, step in finished.items()
        for source in step.started.sources
        if (earlier := steps.get(source)) and not (earlier.output and earlier.closed < step.opened)
    }
    groups = (
        (SCHEMA, Result.PASSED, [name for name in finished if name not in misfits]),
        (PROVENANCE, Result.PASSED, [name for name in finished if name not in unsourced]),
        (PROVENANCE, Result.ERROR, sorted(unsourced)),
    )
    return [
        Found(flow, rule, tuple(targets), result, engine=BUILTIN)
        for rule, result, targets in groups
        if targets
    ]
