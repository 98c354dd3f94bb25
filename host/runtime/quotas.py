"""Setting, removing and listing a tenant's quotas."""

import uuid
from collections.abc import Mapping
from functools import partial

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.redaction import public_labels, public_name
from affidavit.actors.system import System
from affidavit.contracts.labels import checked_labels
from affidavit.contracts.limits import checked_count, moment
from affidavit.contracts.quotas.declaration import Quota, QuotaReport, QuotaUse
from affidavit.contracts.quotas.rules import FOR_EVER, period_around
from affidavit.contracts.record.events import QuotaRemoved, QuotaSet
from affidavit.contracts.record.ledger import dollars
from affidavit.contracts.refusals import Refusal
from affidavit.storage.protocols import Quotas

_NAME, _BY = "the name of a quota", "the name of who changes a quota"


async def set_quota(system: System, tenant: str, quota: Quota, by: str) -> None:
    if not isinstance(quota, Quota):
        raise Refusal("quota.invalid", f"{quota!r:.80} is no quota. Give an af.Quota.")
    redactor = system.redactor()
    change = QuotaSet(
        public_name(redactor, _NAME, quota.name),
        public_name(redactor, _BY, by),
        quota.calls,
        quota.tokens,
        quota.usd,
        quota.period,
        quota.per and public_name(redactor, "a label's key", quota.per),
        public_labels(redactor, quota.where, "where"),
        quota.on_exhaustion,
    )
    await _change(system, tenant, change)


async def remove_quota(system: System, tenant: str, name: str, by: str) -> None:
    redactor = system.redactor()
    change = QuotaRemoved(public_name(redactor, _NAME, name), public_name(redactor, _BY, by))
    await _change(system, tenant, change)


async def _change(system: System, tenant: str, change: QuotaSet | QuotaRemoved) -> None:
    now_us = system.settings.now_us()
    await system.ask_store(partial(sm.ChangeQuota, tenant, uuid.uuid4().hex, change, now_us))


async def reports(
    system: System, tenant: str, labels: Mapping[str, str] | None, limit: int
) -> list[QuotaReport]:
    wanted = None if labels is None else checked_labels(labels)
    most, now_us = checked_count("limit", limit, most=100_000), system.settings.now_us()
    found = []
    for terms, first_us, count, rows in await system.query(
        Quotas.quota_listing, tenant, now_us, wanted, most
    ):
        start_us, end_us = period_around(terms.period, now_us)
        use = (
            QuotaUse(value=value or None, calls=calls, tokens=tokens, usd=dollars(usd))
            for value, calls, tokens, usd in rows
        )
        report = QuotaReport(
            quota=_declared(terms),
            by=terms.by,
            since=moment(max(first_us, start_us)),
            resets_at=None if end_us == FOR_EVER else moment(end_us),
            use=tuple(use),
            allowances=count,
        )
        found.append(report)
    return found


def _declared(terms: QuotaSet) -> Quota:
    return Quota(
        terms.name,
        usd=terms.usd,
        tokens=terms.tokens,
        calls=terms.calls,
        period=terms.period,
        per=terms.per,
        where=dict(terms.where),
        on_exhaustion=terms.on_exhaustion,
    )
