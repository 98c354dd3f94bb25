"""The checks that cover every step, whatever the flow declares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from affidavit.contracts.plans.step_kinds import RULES, Claim
from affidavit.contracts.record.events import Found
from affidavit.contracts.record.state import StepState
from affidavit.contracts.vocabulary import Owner, Result, StepKind

BUILTIN = "builtin"
SCHEMA = "schema"
PROVENANCE = "provenance"
PAYLOAD_HASH = "payload_hash"
ENTROPY = "entropy"
DISAGREEMENT = "engine_contradiction"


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
    return {step for finding in contracts for step in finding.targets[:1]}


def builtin_findings(
    steps: Mapping[str, StepState], earlier_findings: Sequence[Found], flow: str
) -> list[Found]:
    """Findings on a flow's finished steps.

    An output is held to its annotation as its step ends, and a mismatch is a finding at once.
    The steps without one pass here.
    """
    finished = {name: step for name, step in steps.items() if step.output}
    misfits = {
        target
        for finding in earlier_findings
        if (finding.engine, finding.rule) == (BUILTIN, SCHEMA)
        and finding.result is not Result.PASSED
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
    found = [
        *(
            Found(flow, rule, tuple(on), result, engine=BUILTIN)
            for rule, result, on in groups
            if on
        ),
        *_disagreements(earlier_findings, flow),
    ]
    return [finding for finding in dict.fromkeys(found) if finding not in earlier_findings]


def _disagreements(findings: Sequence[Found], flow: str) -> Iterator[Found]:
    """Where a judge and a deterministic check came to opposite results on the same steps."""
    own = [finding for finding in findings if finding.engine == "check"]
    for judged in (finding for finding in own if not finding.deterministic):
        for certain in own:
            opposed = {judged.result, certain.result} == {Result.PASSED, Result.FAILED}
            if opposed and certain.deterministic and set(certain.targets) == set(judged.targets):
                yield Found(
                    flow, DISAGREEMENT, judged.targets, Result.FAILED, False, False, BUILTIN
                )


def contradictions(claims: Iterable[tuple[str, Claim]]) -> Iterator[str]:
    """Claims, each with its place, that give one subject's predicate two values."""
    said: dict[tuple[str, str], tuple[str, Claim]] = {}
    for place, claim in claims:
        if claim.subject is not None and claim.predicate is not None:
            other, first = said.setdefault((claim.subject, claim.predicate), (place, claim))
            if first.value != claim.value:
                yield f"{place} contradicts {other}: they give one fact two values."
