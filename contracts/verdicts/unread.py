"""A rule about calls can't pass on observed work whose calls weren't all read."""

from attrs import evolve

from affidavit.contracts.names import ROOT
from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.record.events import Found, Unread
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.vocabulary import Mode, Result


def allowing_for_unread(finding: Found, fold: Fold, manifest: Manifest) -> Found:
    """The finding, or no verdict in its place if what is unread could have made the rule fail."""
    if fold.started.mode is not Mode.OBSERVE or finding.flow != ROOT:
        return finding
    if finding.result not in (Result.PASSED, Result.ERROR):
        return finding
    unread = [event for event in fold.noted if isinstance(event, Unread)]
    concerns = _concerning_guard if finding.engine == "guard" else _concerning_check
    if unread and (causes := concerns(finding, unread, fold, manifest)):
        return evolve(finding, result=Result.ERROR, reason=causes[0].reason)
    return finding


def _concerning_check(
    finding: Found, unread: list[Unread], fold: Fold, manifest: Manifest
) -> list[Unread]:
    takes = next(spec.takes for spec in manifest.checks if spec.name == finding.rule)
    steps = {port.name for port in takes if port.type == "af.Calls"}
    return [u for u in unread if steps and (not u.call or fold.calls[u.call].call.step in steps)]


def _concerning_guard(
    finding: Found, unread: list[Unread], fold: Fold, manifest: Manifest
) -> list[Unread]:
    """A guard is shown each call of its tools, and the calls of the step before that one."""
    tools = next(spec.tools for spec in manifest.guards if spec.name == finding.rule)
    states = list(fold.calls_under(finding.targets[0]))
    last = max((state.opened for state in states if state.call.tool in tools), default=0)
    shown = {state.call.id for state in states if state.opened <= last}
    return [u for u in unread if not u.call or u.call in shown]
