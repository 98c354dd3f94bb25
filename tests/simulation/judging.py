"""Simulates one seed, and holds its final record against what the world and the person saw."""

from attrs import frozen

from affidavit.contracts.record.entries import fold_run, read_events
from simulation.flows import flow_of
from simulation.scenarios import Scenario, scenario_of
from simulation.trial import GRACE_SECONDS, Trial
from simulation.world import RUN_ID

COMMAND = "python tests/simulation/run.py"


@frozen
class Outcome:
    scenario: Scenario
    trial: Trial
    """The disturbed one, unless the undisturbed one already broke a rule."""

    @property
    def rules_broken(self):
        return [rule for rule, _ in self.trial.world.violations]

    def report(self):
        seed, violations = self.scenario.seed, self.trial.world.violations
        lines = [f"seed {seed}: {rule}: {detail}" for rule, detail in violations[:3]]
        return "\n".join([*lines, f"  Rerun it with: {COMMAND} --seed {seed}"])


def simulate(seed):
    flow_of.cache_clear()
    scenario, calm = scenario_of(seed), None
    if scenario.temper != "wild":
        calm = _judged(Trial(scenario, disturbed=False).run())
        if calm.world.violations:
            return Outcome(scenario, calm)
    trial = _judged(Trial(scenario, disturbed=True).run())
    if calm and not trial.world.violations:
        _compare(calm, trial)
    return Outcome(scenario, trial)


def _judged(trial):
    if not trial.world.violations:
        _check_record(trial)
        _check_spending(trial)
        _check_status(trial)
    return trial


def _check_record(trial):
    world = trial.world
    lost = sorted((e.seq, e.kind) for e in (world.promised | world.receipts) - set(trial.entries))
    world.require(not lost, "acknowledged and lost", f"events {lost}")
    calls = fold_run("default", RUN_ID, read_events(trial.entries)).calls
    writes = {i for i, s in calls.items() if (s.call.effect, s.status) == ("write", "returned")}
    odd = sorted(writes ^ world.effects.keys())
    world.require(not odd, "false outcome", f"the record and the world differ on calls {odd}")


def _check_spending(trial):
    run, world = trial.person.sealed, trial.world
    for name, real in world.spent.get("", {}).items():
        shown = getattr(run.spent, name)
        world.require(shown >= real, "spending hidden", f"{name}: {shown} shown, {real} spent")
    # After a deadline, `reconcile` still gets its grace. A draw is counted once it has been made.
    slack = {"seconds": GRACE_SECONDS + trial.stalled_seconds + 0.05}
    for name in ("calls", "steps", "tokens", "usd", "seconds"):
        spent, limit = getattr(run.spent, name), getattr(run.budget, name, None)
        fits = limit is None or spent <= limit + slack.get(name, 0)
        world.require(fits, "budget passed", f"the run shows {spent} {name}, over {limit}")


def _check_status(trial):
    run, world, steps = trial.person.sealed, trial.world, trial.scenario.flow.steps
    if run.status == "accepted":
        earned = all(s.id in run.outputs and s.check not in ("fails", "crashes") for s in steps)
        world.require(earned, "check ignored", "accepted with a failed check or a missing output")
    elif trial.scenario.temper == "gentle":
        world.violate("ends differently", f"a flow that can't fail is {run.status}: {run.reason}")


def _compare(calm, trial):
    expected, found = _ending(calm), _ending(trial)
    for name in expected:
        detail = f"{name}: {found[name]}, but undisturbed {expected[name]}"
        trial.world.require(found[name] == expected[name], "ends differently", detail)


def _ending(trial):
    run = trial.person.sealed
    return {
        "status": (str(run.status), run.failure and run.failure.code),
        "outputs": {step: output["value"] for step, output in run.outputs.items()},
        "writes": sorted((e.key, e.arguments["value"]) for e in trial.world.effects.values()),
    }
