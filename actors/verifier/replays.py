"""The verdict on a replay that has run as far as it can."""

from typing import Any

from attrs import asdict, evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.redaction import RedactorFeed
from affidavit.actors.store_access import StoreAccess
from affidavit.contracts.plans.envelope import EXACT
from affidavit.contracts.plans.plan import read_plan
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.verdicts.arbitration import Decision
from affidavit.contracts.verdicts.comparison.pair import refs_to_compare
from affidavit.contracts.verdicts.comparison.replays import (
    compare,
    uncovered_writes,
    verdict_of,
    warnings_of,
)
from affidavit.contracts.verdicts.reports import ComparedCall, Difference
from affidavit.contracts.vocabulary import Status


async def judge_replay(
    message: m.Arbitrate, source: Record, decided: m.Decided, store: StoreAccess, feed: RedactorFeed
) -> m.Decided:
    record = message.record
    try:
        differences = await _differences(message, source, decided.decision, store)
    except Refusal as lost:
        differences = (Difference(kind="evidence", message=lost.message),)
    warnings = warnings_of(source, record)
    fields = {
        "differences": [_plain(difference) for difference in differences],
        "drift": message.drift,
        "warnings": warnings,
    }
    report = feed.current().pack(dumps(encode(fields)))
    await store.offer(decided.key, report)
    return evolve(
        decided,
        decision=Decision(Status.NON_CERTIFIABLE),
        verdict=verdict_of(source, differences, warned=bool(message.drift or warnings)),
        report=report.ref,
    )


async def _differences(
    message: m.Arbitrate, source: Record, decision: Decision, store: StoreAccess
) -> tuple[Difference, ...]:
    record, plan = message.record, source.started.flow.plan
    payloads = await store.fetch(record.key, {plan, *refs_to_compare(source, record)})
    recorded = read_plan(payloads[plan]).manifest
    return (
        *compare(source, record, decision.stop, payloads, recorded.envelope or EXACT),
        *(uncovered_writes(source, recorded, message.plan.manifest) if message.plan else ()),
    )


def _plain(difference: Difference) -> dict[str, Any]:
    """With the runtime's own enumerations as strings, and no part too deep to store."""

    def part(value: object) -> object:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, ComparedCall):
            arguments = {name: part(given) for name, given in value.arguments.items()}
            return asdict(value, recurse=False) | {"arguments": arguments}
        try:
            encode([[[[[value]]]]])
        except Refusal:
            return "<too deep to show>"
        return value

    return {name: part(value) for name, value in asdict(difference, recurse=False).items()}
