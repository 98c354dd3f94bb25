"""Holding retrieval, reasoning and agent steps to their contracts."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from pathlib import Path

import anyio
from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.usercode.checks import Verdicts
from affidavit.actors.usercode.errors.writer import safe_text
from affidavit.contracts.plans.step_kinds import (
    RULES,
    Objection,
    Passage,
    claims_in,
    judge,
    passages_in,
    source_objections,
)
from affidavit.contracts.record.events import Found
from affidavit.contracts.secrets.details import detail_of
from affidavit.contracts.verdicts.builtin_checks import BUILTIN, OWNERS, contradictions
from affidavit.contracts.vocabulary import Owner, Result, StepKind


async def contract_verdicts(
    check: m.RunCheck, blank: Found, values: Callable[[], Awaitable[Mapping[str, object]]]
) -> Verdicts:
    """One finding for each rule, result and owner, with its reasons joined."""
    rules, owner = RULES[check.work.kind], OWNERS[check.work.kind]
    try:
        objections = await _objections(check, await values())
    except Exception as error:
        objections = [Objection(rules[0], Result.ERROR, owner, safe_text(error))]
    reasons: dict[Found, list[str]] = {}
    for found in objections:
        finding = evolve(
            blank, rule=found.rule, result=found.result, owner=found.owner, engine=BUILTIN
        )
        reasons.setdefault(finding, []).append(found.reason)
    passed = (rule for rule in rules if all(found.rule != rule for found in objections))
    return [
        *((finding, detail_of(" ".join(said[:20]))) for finding, said in reasons.items()),
        *(
            (evolve(blank, rule=rule, result=Result.PASSED, owner=owner, engine=BUILTIN), None)
            for rule in passed
        ),
    ]


async def contradiction_verdicts(
    blank: Found, values: Callable[[], Awaitable[Mapping[str, object]]]
) -> Verdicts:
    finding = evolve(blank, engine=BUILTIN, owner=Owner.REASON)
    try:
        claims = [
            (f"Claim {number} of step {step!r}", claim)
            for step, output in (await values()).items()
            for number, claim in claims_in(output)
        ]
        found = list(contradictions(claims))
    except Exception as error:
        return [(finding, detail_of(safe_text(error)))]
    result = Result.FAILED if found else Result.PASSED
    return [(evolve(finding, result=result), detail_of(" ".join(found[:20])) if found else None)]


async def _objections(check: m.RunCheck, values: Mapping[str, object]) -> list[Objection]:
    """`values` holds the step's output and those of the retrievals that it may cite."""
    step, program = check.work.spec.takes[0].name, check.program
    output = values[step]
    objections = judge(
        check.work.kind,
        output,
        passages=[p for name, value in values.items() if name != step for p in passages_in(value)],
        datasets=[dataset.id for dataset in program.plan.manifest.datasets],
        calls=sum(len(states) for _, states in check.calls),
    )
    if check.work.kind is StepKind.RETRIEVAL and not objections and program.dataset_paths:
        return await anyio.to_thread.run_sync(_against_sources, output, program.dataset_paths)
    return objections


def _against_sources(output: object, datasets: Mapping[str, str]) -> list[Objection]:
    @cache
    def read_file(dataset: str, location: str) -> bytes:
        """No bytes for a place that the dataset doesn't have."""
        root = Path(datasets[dataset])
        inside = not Path(location).is_absolute() and ".." not in Path(location).parts
        try:
            path = (root if root.is_dir() else root.parent) / location
            inside = inside and (root.is_dir() or path == root)
            return path.read_bytes() if inside and path.is_file() else b""
        except (OSError, ValueError):
            return b""

    def read(passage: Passage) -> bytes | None:
        return read_file(passage.dataset, passage.location) if passage.dataset in datasets else None

    return source_objections(passages_in(output), read)
