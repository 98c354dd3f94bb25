"""What a seed adds to its scenario. Each part has a `Random` of its own, so none moves another."""

from random import Random

from attrs import frozen

from tests.simulation.changes import Change
from tests.simulation.episodes import EpisodeAuthor
from tests.simulation.scenarios import MOST_FAULTS, Flow, fault_among


@frozen
class Choice:
    """What a fork is told about one of its parent's writes."""

    option: str
    """`adopt`, `repeat` or `set_aside`."""
    target: str
    revision: Change | None
    """How the fork's code differs."""


@frozen
class Script:
    """An unruly flow, and what its host does with it."""

    flow: Flow
    ends: str = "accepted"
    fork_when: str | None = None
    """`waiting`, `failed` or `diverged`."""
    waits_before_fork: int = 0
    lapse: Change | None = None
    """How the code is wrong in one resume."""
    lapse_after: str = "go"
    """The request after whose answer that resume comes."""
    edit: Change | None = None
    """It is tried in a second replay."""
    has_lookalikes: bool = False
    choice: Choice | None = None
    """If set, the fork is made at the question `go`."""


@frozen
class Additions:
    dawdles: bool = False
    """The branches and map items of the scenario's own flow start differently on each pass."""
    lands_late: bool = False
    settle_seconds: float = 10.0
    faults: tuple = ()
    scripts: tuple = ()
    """Each is a run of its own, in the same store and at the same time as the scenario's."""


def additions_to(scenario):
    def random(part):
        return Random(f"{part} {scenario.seed}")

    if random("additions").random() < 1 / 3:
        return Additions()
    script, calls = _script(random)
    striking = random("more faults")
    faults = min(striking.choice((0, 1, 1)), MOST_FAULTS - len(scenario.faults))
    return Additions(
        dawdles=scenario.temper != "wild" and random("dawdling").random() < 0.6,
        lands_late=random("late writes").random() < 0.7,
        settle_seconds=random("settling").choice((10.0, 10.0, 10.0, 2.0)),
        faults=tuple(fault_among(striking, 2 * calls) for _ in range(faults)),
        scripts=(script,) * (2 if random("copies").random() < 0.05 else 1),
    )


def _script(random):
    forking = random("forks")
    fork_when = forking.choice((None,) * 7 + ("waiting", "failed", "failed", "diverged"))
    fails = fork_when != "failed" and random("ending").random() < 0.12
    author = EpisodeAuthor(random("episodes"), forks=fork_when is not None)
    flow = author.flow(stumbles=fork_when == "failed", fails=fails)
    lapse, lapse_after = _lapse(random("lapses"), author, surely=fork_when == "diverged")
    script = Script(
        flow=flow,
        ends="failed" if fails else "accepted",
        fork_when=fork_when,
        waits_before_fork=forking.choice((0, 0, 1)),
        lapse=lapse,
        lapse_after=lapse_after,
        edit=_edit(random("edits"), author),
        has_lookalikes=author.has_lookalikes,
    )
    return script, author.calls


def _lapse(random, author, *, surely):
    if author.partials and random.random() < 0.8:
        call = author.partials[0]
        after = random.choice((call.name, call.name, "go")) if call.gate else "go"
        return Change("rebind", call.name), after
    if author.binding and (surely or random.random() < 0.5):
        # A step that fails need not have made its recorded writes.
        kinds = ("alter",) if author.fails_unheld else ("drop", "alter")
        return Change(random.choice(kinds), random.choice(author.binding)), "go"
    return None, "go"


def _edit(random, author):
    edits = [Change("add", name) for name in author.pauses]
    edits += [Change("swap", name) for name in author.neighbours]
    if author.writes and random.random() < 0.4:
        edits.append(Change(random.choice(("add", "drop", "alter")), random.choice(author.writes)))
    return random.choice(edits) if edits else None
