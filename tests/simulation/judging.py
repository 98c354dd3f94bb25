"""Simulates one seed, and holds its final record against what the world and the person saw."""

from attrs import frozen

from affidavit.contracts.record.chain import fold_run, read_events
from tests.simulation.additions import Additions, additions_to
from tests.simulation.flows import flow_of
from tests.simulation.focus import focuses_of
from tests.simulation.scenarios import Scenario, scenario_of
from tests.simulation.services.kinds import Service, services_of
from tests.simulation.services.trial import ServiceTrial
from tests.simulation.trial import GRACE_SECONDS, Trial

COMMAND = "python tests/simulation/run.py"


@frozen
class Outcome:
    scenario: Scenario
    additions: Additions | Service
    options: str
    trial: Trial | ServiceTrial
    """The disturbed one, unless another broke a rule, or only one kind was asked for."""
    focused: tuple = ()
    services: tuple = ()

    @property
    def rules_broken(self):
        return [rule for rule, _ in self.trial.world.violations]

    def report(self):
        seed, violations = self.scenario.seed, self.trial.world.violations
        lines = [f"seed {seed}: {rule}: {detail}" for rule, detail in violations[:3]]
        return "\n".join([*lines, f"  Rerun it with: {COMMAND} {self.options}--seed {seed}"])


def simulate(seed, *, backend="trio", plain=False, service=None, focus=None):
    """With `service` or `focus`, only one of that kind is run, whether or not the seed has one."""
    flow_of.cache_clear()
    scenario, calm = scenario_of(seed), None
    options = f"--backend {backend} " * (backend != "trio") + "--plain " * plain
    if service:
        [only] = services_of(seed, service)
        trial = ServiceTrial(scenario, only, backend).run()
        return Outcome(scenario, only, f"{options}--service {service} ", trial, (), (trial,))
    if focus:
        [only] = focuses_of(scenario, focus)
        trial = _judged(Trial(*only, backend, disturbed=True).run())
        return Outcome(*only, f"{options}--focus '{focus}' ", trial, (trial,))
    additions = Additions() if plain else additions_to(scenario)
    if scenario.temper != "wild":
        calm = _judged(Trial(scenario, Additions(), backend, disturbed=False).run())
        if calm.world.violations:
            return Outcome(scenario, additions, options, calm)
    trial = _judged(Trial(scenario, additions, backend, disturbed=True).run())
    if calm and not trial.world.violations:
        _compare(calm, trial)
    focused = []
    for each in () if plain or trial.world.violations else focuses_of(scenario):
        focused.append(_judged(Trial(*each, backend, disturbed=True).run()))
        if focused[-1].world.violations:
            return Outcome(*each, options, focused[-1])
    services = []
    for each in () if plain or trial.world.violations else services_of(seed):
        services.append(ServiceTrial(scenario, each, backend).run())
        if services[-1].world.violations:
            return Outcome(scenario, each, options, services[-1])
    return Outcome(scenario, additions, options, trial, tuple(focused), tuple(services))


def _judged(trial):
    if not trial.world.violations:
        for carrier in trial.carriers:
            carrier.world.land_late_writes(all_of_them=True)
        _check_record(trial, trial.world)
        _check_spending(trial)
        _check_status(trial)
        for carrier in trial.unruly:
            if not carrier.wants_identity:
                _check_record(trial, carrier.world)
                _check_unruly(trial, carrier)
    return trial


def _check_record(trial, world):
    lost = sorted((e.seq, e.kind) for e in (world.promised | world.receipts) - set(trial.entries))
    world.require(not lost, "acknowledged and lost", f"events {lost}")
    writes = set()
    for run_id in world.line:
        if entries := [entry for entry in trial.entries if entry.run_id == run_id]:
            calls = fold_run("default", run_id, read_events(entries)).calls.values()
            # An adopted write has an id of its own, and names the one whose effect it stands for.
            returned = (s for s in calls if (s.call.effect, s.status) == ("write", "returned"))
            writes |= {state.source or state.call.id for state in returned}
    odd = sorted((writes ^ world.effects.keys()) - world.given_anothers_result)
    world.require(not odd, "false outcome", f"the record and the world differ on calls {odd}")


def _check_unruly(trial, carrier):
    run, world, ends = carrier.person.sealed, carrier.world, carrier.script.ends
    world.require(run.status == ends, "ends differently", f"not {ends}: {run.reason}")
    if not carrier.has_forked:
        _check_all_is_shown(run, world)
    # A run goes on for its grace after its host has stopped waiting.
    slack = GRACE_SECONDS * len(trial.struck) + trial.stalled_seconds + 0.05
    most = carrier.driving_seconds - world.settling_seconds + slack
    detail = f"the run shows {run.spent.seconds} seconds, but was active for at most {most:.3f}"
    world.require(run.spent.seconds <= most, "settling counted", detail)


def _check_all_is_shown(run, world):
    for name, real in world.spent.get("", {}).items():
        shown = getattr(run.spent, name)
        world.require(shown >= real, "spending hidden", f"{name}: {shown} shown, {real} spent")


def _check_spending(trial):
    run, world = trial.person.sealed, trial.world
    _check_all_is_shown(run, world)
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
