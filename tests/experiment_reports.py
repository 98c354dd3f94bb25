"""Reports of experiments that were never made, for the code that shows them."""

from collections import Counter, defaultdict
from decimal import Decimal

from affidavit.contracts.experiments.report import (
    ExperimentChange,
    ExperimentGroup,
    ExperimentOutcome,
    ExperimentReport,
    ExperimentRun,
    ExperimentSample,
    Rates,
    Usage,
)


def booking(date, note="Aisle, please"):
    return {"user": "u1", "flights": [{"number": "HAT136", "date": date}], "note": note}


def different(then, now, *paths, tool="book"):
    message = f"The call to {tool} differs"
    return ExperimentChange(
        kind="write", how="different", message=message, name=tool, paths=paths, then=then, now=now
    )


def moved(day=21):
    return different(booking("2024-05-20"), booking(f"2024-05-{day}"), "$.flights[0].date")


def failing(reason="Two certificates were used"):
    message = f"Check 'payment' now fails: {reason}"
    return ExperimentChange(kind="rule", how="fails", message=message, name="payment", now=reason)


def unanswered():
    message = "The run has no answer for this call to search"
    return ExperimentChange(
        kind="gap", how="record", message=message, name="search", now={"to": "SEA"}
    )


def tried(run_id, outcome, *changes, same_requests=False):
    outcome = ExperimentOutcome(outcome)
    samples = (ExperimentSample(id=f"{run_id}-{n}", outcome=outcome) for n in range(3))
    return ExperimentRun(
        run_id=run_id,
        outcome=outcome,
        changes=changes,
        samples=tuple(samples)[: 1 if outcome == "same" else 3],
        same_requests=same_requests,
    )


def report_of(*runs, **fields):
    members = defaultdict(list)
    for run in runs:
        for change in run.changes:
            place = f"{change.kind} · {change.name} · {change.how}"
            members[place, run.outcome].append((run.run_id, change))
    groups = [
        ExperimentGroup(
            place=place, outcome=outcome, example=found[0][1], run_ids=tuple(dict(found))
        )
        for (place, outcome), found in members.items()
    ]
    counts = Counter(run.outcome for run in runs)
    given = {
        "id": "e1",
        "flow": "airline",
        "counts": {outcome.value: counts[outcome] for outcome in ExperimentOutcome},
        "runs": runs,
        "groups": tuple(groups),
        "rates": Rates(samples=200, differing=30, failing=3),
        "baseline_rates": Rates(samples=30),
        "then": Usage(calls=1_200, tokens=3_400_000, usd=Decimal("4.00")),
        "now": Usage(calls=1_250, tokens=3_700_000, usd=Decimal("4.50")),
        "stopped_early": 0,
        "spent": Usage(calls=1_700, tokens=5_000_000, usd=Decimal("6.125"), estimated=True),
        "same_requests": sum(run.same_requests for run in runs),
        "out_of_budget": False,
    }
    return ExperimentReport(**given | fields)


def mixed():
    """One run of each kind, with the gravest last."""
    return report_of(
        tried("calm", "same", same_requests=True),
        tried("shaky", "unstable"),
        tried("lost", "inconclusive", unanswered()),
        tried("broken", "worse", failing()),
        tried("late", "changed", moved(21)),
        tried("later", "changed", moved(22)),
    )


def huge():
    """Half of its 10,000 runs share a change, and each of the others has its own."""
    long = "word " * 2_000
    own = (different({"a": long}, {"a": long + "!"}, "$.a", tool=f"t{n}") for n in range(5_000))
    changes = [*[moved()] * 5_000, *own]
    return report_of(*(tried(f"run-{n}", "changed", one) for n, one in enumerate(changes)))
