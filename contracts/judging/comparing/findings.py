"""Checks that find otherwise in one record than in the other."""

from collections.abc import Iterator

from affidavit.contracts.judging.comparing.pair import Pair, Side, matched
from affidavit.contracts.judging.reports import Difference
from affidavit.contracts.names import lineage
from affidavit.contracts.record.events import Found
from affidavit.contracts.vocabulary import CallStatus, Result


def finding_differences(pair: Pair, *, relied_on: bool = False) -> Iterator[Difference]:
    """`relied_on`: something was tolerated on the strength of the checks, so none may be gone."""
    flows = pair.old.record.flows
    stopped = {path for path, flow in flows.items() if flow.stop is not None}
    calls = pair.old.record.calls.values()
    inherited = {s.by for s in calls if s.status is CallStatus.DENIED and s.source is not None}
    for old, new in matched(
        _worst(pair, pair.old),
        _worst(pair, pair.new),
        lambda found: (found.flow, found.engine, found.rule),
        lambda found: (_owner(pair, found.flow), found.engine, found.rule),
    ):
        found = old or new
        assert found is not None
        was, now = (side.result if side else None for side in (old, new))
        dropped = relied_on and now is None and found.engine == "check" and not found.flow
        if was is now or ({was, now} == {None, Result.PASSED} and not dropped):
            continue
        if pair.stalled and now is None:
            continue
        if pair.is_replay and found.engine == "guard" and now is None:
            continue  # The call that it now lets through is reported, or is inside a tool.
        if pair.is_replay and found.engine == "guard" and was is None and found.rule in inherited:
            continue  # A fork took the refusal from its parent, and asked no guard.
        if pair.is_replay and was is None and not stopped.isdisjoint(lineage(found.flow)):
            continue  # A stop kept it from running, so there is nothing to match.
        yield Difference(
            kind="finding",
            message=pair.both(f"Check {found.rule!r}", _said(was), _said(now)),
            step=found.flow or None,
            name=found.rule,
            recorded=was,
            replayed=now,
        )


def _owner(pair: Pair, flow: str) -> str:
    return (pair.old if flow in pair.old.record.flows else pair.new).name_of(flow)


def _worst(pair: Pair, side: Side) -> list[Found]:
    findings = [f for group in side.record.findings.values() for f in group if pair.sees(f.flow)]
    worst_last = sorted(findings, key=lambda found: found.result is not Result.PASSED)
    return list({(found.flow, found.engine, found.rule): found for found in worst_last}.values())


def _said(result: Result | None) -> str:
    return "did not run" if result is None else "crashed" if result is Result.ERROR else result
