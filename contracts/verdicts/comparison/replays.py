"""Judging a replay against its record. Timing, ids and the order of steps are no difference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from affidavit.contracts.names import ROOT
from affidavit.contracts.payloads import Ref
from affidavit.contracts.plans.envelope import Envelope
from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.events import Stop
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.verdicts.comparison.order import reordered_writes
from affidavit.contracts.verdicts.comparison.pair import Pair, Side
from affidavit.contracts.verdicts.comparison.steps import every_step, finding_differences
from affidavit.contracts.verdicts.comparison.upgrades import before_upgrade_in_doubt
from affidavit.contracts.verdicts.reports import Difference
from affidavit.contracts.vocabulary import Effect, Status, Verdict

UNSURE = "replay.unsure"
"""The code of a replay's warning that it can't rule out a write."""

UPGRADED = "run.upgraded"

_DOUBTS = ("entropy.degraded", "call.object_changed", UPGRADED)


def compare(
    source: Record,
    replay: Record,
    objection: Stop | None,
    payloads: Mapping[Ref, bytes],
    envelope: Envelope,
) -> tuple[Difference, ...]:
    """Every difference, earliest first. `objection` is what arbitration has against the replay."""
    sides = Side(source, "the record"), Side(replay, "the replay")
    pair = Pair(*sides, payloads, envelope, is_replay=True)
    found = [*every_step(pair, pair.steps()), *reordered_writes(pair)]
    found += finding_differences(pair, relied_on=any(each.tolerated for each in found))
    status = objection.status if objection else Status.ACCEPTED
    if status is not source.status and all(each.tolerated for each in found):
        why = f" ({objection.summary})" if objection else ""
        message = f"The run was {source.status}, and would now be {status}{why}"
        found.append(
            Difference(kind="status", message=message, recorded=source.status, replayed=status)
        )
    found = before_upgrade_in_doubt(pair, found)
    unsure = (warned.summary for warned in replay.warnings if warned.code == UNSURE)
    return (*found, *(Difference(kind="evidence", message=summary) for summary in unsure))


def uncovered_writes(source: Record, recorded: Manifest, now: Manifest) -> Iterator[Difference]:
    """New steps that can write. The replay of a stopped run never starts them, so can't tell."""
    if source.flows[ROOT].stop is None:
        return
    known = {spec.id for spec in recorded.steps}
    for spec in now.steps:
        if spec.id not in known and any(tool.effect is Effect.WRITE for tool in spec.tools):
            message = (
                f"Step {spec.id!r} is new and can write. The run was stopped, so its record "
                "can't show what that step would have done"
            )
            yield Difference(kind="evidence", message=message, step=spec.id)


def warnings_of(*records: Record) -> tuple[str, ...]:
    warnings = (warned for record in records for warned in record.warnings)
    return tuple(dict.fromkeys(w.summary for w in warnings if w.code in _DOUBTS))


def verdict_of(source: Record, differences: Sequence[Difference], *, warned: bool) -> Verdict:
    kinds = {difference.kind for difference in differences if not difference.tolerated}
    if kinds - {"evidence"}:
        return Verdict.UNACCEPTABLE
    if kinds or source.status is Status.NON_CERTIFIABLE:
        return Verdict.NON_CERTIFIABLE
    return Verdict.ACCEPTABLE_WITH_WARNINGS if warned or differences else Verdict.ACCEPTABLE


def fresh_tools(wanted: Iterable[str], program: Program, wrote: Iterable[str]) -> tuple[str, ...]:
    """`wanted` holds tools' names and effects. `wrote` names the recorded plan's write tools.

    A tool that was a write when the run was recorded stays one, however it is declared now.
    """
    listed = (granted.tool for tools in program.tools.values() for granted in tools.values())
    specs = {tool.spec for tool in listed if tool.in_plan}
    writes = {*wrote, *(spec.name for spec in specs if spec.effect is Effect.WRITE)}
    known = {spec.name for spec in specs}
    chosen = set()
    for name in wanted:
        if name in (Effect.READ, Effect.MODEL) and name not in known:
            chosen |= {spec.name for spec in specs if spec.effect == name} - writes
        elif name in writes or (name == Effect.WRITE and name not in known):
            raise Refusal(
                "replay.write",
                f"{str(name)!r} can't be fresh, because a replay never performs a write. "
                "Name read or model tools, or the effects 'read' and 'model'.",
            )
        elif name in known:
            chosen.add(str(name))
        else:
            raise Refusal(
                "tool.unknown",
                f"{name!r:.80} can't be fresh: flow {program.plan.manifest.name!r} has no such "
                f"tool.{suggestion(name, [*known, Effect.READ.value, Effect.MODEL.value])}",
            )
    return tuple(sorted(chosen))
