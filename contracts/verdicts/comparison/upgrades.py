"""Judging a replay of a run that was upgraded. Other code did what came before that."""

from attrs import evolve

from affidavit.contracts.verdicts.comparison.pair import Pair
from affidavit.contracts.verdicts.reports import Difference


def before_upgrade_in_doubt(pair: Pair, found: list[Difference]) -> list[Difference]:
    """A difference there proves nothing, and nor do those that may follow, except in a write."""
    counted = (each for each in found if not each.tolerated and each.kind != "write")
    if not any(each.step and pair.is_before_upgrade(each.step) for each in counted):
        return found
    return [
        each
        if each.tolerated or each.kind in ("write", "evidence")
        else evolve(each, kind="evidence", message=f"{each.message}. Older code began this run")
        for each in found
    ]
