"""The verdict on a replay that has run as far as it can."""

from typing import Any

from attrs import asdict, evolve

from affidavit.actors import messages as m
from affidavit.actors.custody import Custody
from affidavit.actors.vault import Vault
from affidavit.contracts.judging.arbitration import Decision
from affidavit.contracts.judging.comparison import compare, refs_to_compare, verdict_of
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import encode
from affidavit.contracts.values.jsontext import dumps
from affidavit.contracts.vocabulary import Status


async def judge_replay(
    message: m.Arbitrate, source: Record, decided: m.Decided, custody: Custody, vault: Vault
) -> m.Decided:
    record = message.record
    payloads = await custody.fetch(record.tenant, refs_to_compare(source, record))
    differences = compare(source, record, decided.decision.stop, payloads)
    findings = [asdict(difference, recurse=False) for difference in differences]
    report = vault.pack(dumps(encode({"differences": _plain(findings), "drift": message.drift})))
    await custody.keep(record.tenant, report)
    return evolve(
        decided,
        decision=Decision(Status.NON_CERTIFIABLE),
        verdict=verdict_of(source, differences, bool(message.drift)),
        report=report.ref,
    )


def _plain(differences: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the runtime's own enumerations as strings, and no part too deep to store."""

    def part(value: object) -> object:
        if isinstance(value, str):
            return str(value)
        try:
            encode([[[value]]])
        except Refusal:
            return "<too deep to show>"
        return value

    return [{name: part(value) for name, value in fields.items()} for fields in differences]
