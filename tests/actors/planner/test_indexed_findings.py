"""The fold's index of findings gives each check what a search of them all would."""

from itertools import product

from affidavit.actors.planner.checks import findings_of, findings_so_far
from affidavit.contracts.plans.manifest import CheckSpec, Port
from affidavit.contracts.plans.schedule import CheckWork, Duty, StepWork
from affidavit.contracts.plans.step_kinds import RULES
from affidavit.contracts.record import events as e
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.vocabulary import Mode, Result, StepKind


def test_no_check_misses_a_finding_or_gets_anothers():
    fold = Fold(
        "tenant", "run", e.RunStarted(e.Admission("f", "", "", (), "", ""), Mode.LIVE, ""), 0
    )
    rules = ("a", "limit", RULES[StepKind.RETRIEVAL][0])
    targets = (("a",), ("b",), ("a", "b"))
    for flow, rule, on, engine in product(
        ("", "child"), rules, (*targets, ()), ("check", "guard", "builtin", "evidence")
    ):
        fold.apply(e.Found(flow, rule, on, Result.PASSED, engine=engine), 0)
    for name, on in product(rules, targets):
        spec = CheckSpec(name=name, takes=tuple(map(Port, on)))
        for work in (StepWork(spec.as_step, on, spec), *(CheckWork(spec, duty) for duty in Duty)):
            assert findings_so_far(work, fold, "") == findings_of(work, fold.findings[""]) != []
