"""What must be done before each step or check of a plan may start."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import TypeAlias

from attrs import frozen

from affidavit.contracts.plans.manifest import CheckSpec, Port, StepSpec
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.vocabulary import Effect, StepKind

CONTRADICTION = "contradiction"


@frozen(eq=False)
class StepWork:
    spec: StepSpec
    sources: tuple[str, ...]
    """The steps and inputs that it depends on."""
    judge: CheckSpec | None = None
    """Set if it is a check that has tools, and so runs as a step does."""


class Duty(Enum):
    """What kind of check the verifier is asked to make."""

    CHECK = auto()
    CONTRACT = auto()
    """Hold a retrieval, reasoning or agent step to its kind's contract."""
    CONTRADICTION = auto()
    GUARD = auto()
    """Run a guard on each call of an observed step."""


@frozen(eq=False)
class CheckWork:
    spec: CheckSpec
    duty: Duty = Duty.CHECK
    kind: StepKind = StepKind.STEP
    retrievals: tuple[str, ...] = ()
    """The retrieval steps whose passages that step may cite."""


Work: TypeAlias = StepWork | CheckWork


@frozen
class Graph:
    """How many things each step or check waits for, and what waits for it. Runs share one."""

    prerequisites: Mapping[Work, int]
    followers: Mapping[Work, tuple[Work, ...]]

    @classmethod
    def of(cls, needs: Mapping[Work, list[Work]]) -> "Graph":
        followers: dict[Work, list[Work]] = {work: [] for work in needs}
        for work, before in needs.items():
            for earlier in before:
                followers[earlier].append(work)
        return cls(
            MappingProxyType({work: len(before) for work, before in needs.items()}),
            MappingProxyType({work: tuple(after) for work, after in followers.items()}),
        )


def graph_of(plan: Plan, *, gated: bool = True, checked: bool = True) -> Graph:
    """Without `gated`, steps don't wait for checks: a replay follows the record instead."""
    specs = {spec.id: spec for spec in plan.manifest.steps}
    steps = {}
    for node in plan.order:
        spec = specs[node.id]
        sources = dict.fromkeys((*(port.name for port in spec.takes), *node.parents))
        steps[node.id] = StepWork(spec, tuple(sources))
    checks: dict[Work, CheckSpec] = {}
    if checked:
        checks = {check_work(spec): spec for spec in plan.manifest.checks}
        checks |= {work: work.spec for work in _contracts(plan, specs)}
    needs: dict[Work, list[Work]] = {
        check: [steps[port.name] for port in spec.takes if port.name in steps]
        for check, spec in checks.items()
    }
    needs.update({steps[n.id]: [steps[name] for name in n.parents] for n in plan.order})
    if gated:
        _add_gates(
            plan, steps, {check: spec for check, spec in checks.items() if spec.blocking}, needs
        )
    return Graph.of(needs)


def checks_first(
    graph: Graph, is_finished: Callable[[StepWork], bool], is_new: Callable[[Work], bool]
) -> Graph:
    """After an upgrade, every unfinished step waits for the new checks of the finished ones."""
    needs: dict[Work, list[Work]] = {work: [] for work in graph.prerequisites}
    for work, followers in graph.followers.items():
        for follower in followers:
            needs[follower].append(work)
    steps = [work for work in needs if isinstance(work, StepWork) and work.judge is None]
    unfinished = {work for work in steps if not is_finished(work)}
    checks = needs.keys() - set(steps)
    due = [w for w in needs if w in checks and unfinished.isdisjoint(needs[w]) and is_new(w)]
    needs.update((check, []) for check in due)
    for work in unfinished:
        needs[work] += due
    return Graph.of(needs)


def check_work(spec: CheckSpec) -> Work:
    names = tuple(port.name for port in spec.takes)
    return StepWork(spec.as_step, names, spec) if spec.tools else CheckWork(spec)


def observed_work(plan: Plan, reported: Collection[str], values: Collection[str]) -> list[Work]:
    """The checks and guards that can run on the steps, outputs and inputs that were observed."""
    manifest = plan.manifest

    def is_there(port: Port) -> bool:
        return port.name in (reported if port.type == "af.Calls" else values) or not port.required

    guards = (
        CheckWork(CheckSpec(name=guard.name, takes=(Port(step),)), Duty.GUARD)
        for guard in manifest.guards
        for step in reported
    )
    return [*(check_work(c) for c in manifest.checks if all(map(is_there, c.takes))), *guards]


def _contracts(plan: Plan, specs: Mapping[str, StepSpec]) -> list[CheckWork]:
    if all(spec.kind is StepKind.STEP for spec in specs.values()):
        return []
    retrievals: dict[str, dict[str, None]] = {}
    for node in plan.order:
        found = retrievals[node.id] = {}
        for name in node.parents:
            found.update(retrievals[name])
            if specs[name].kind is StepKind.RETRIEVAL:
                found[name] = None
    works = [
        CheckWork(
            CheckSpec(name=spec.kind, takes=(Port(name),)),
            Duty.CONTRACT,
            spec.kind,
            tuple(retrievals[name]),
        )
        for name, spec in specs.items()
        if spec.kind is not StepKind.STEP
    ]
    if reasoning := tuple(Port(n) for n in sorted(specs) if specs[n].kind is StepKind.REASONING):
        works.append(CheckWork(CheckSpec(name=CONTRADICTION, takes=reasoning), Duty.CONTRADICTION))
    return works


def _add_gates(
    plan: Plan,
    steps: Mapping[str, StepWork],
    checks: Mapping[Work, CheckSpec],
    needs: dict[Work, list[Work]],
) -> None:
    """A step waits for the blocking checks that need only its ancestors.

    A step that can write also waits for those that need other steps, so long as none of those
    can write. Only the first of such steps are made to wait, since the rest come after those.
    Sets of steps are bit masks here, in the plan's order.
    """
    if not checks:
        return
    ids = [node.id for node in plan.order]
    bit = {name: 1 << index for index, name in enumerate(ids)}
    ancestors, descendants = dict.fromkeys(ids, 0), dict.fromkeys(ids, 0)
    writers = 0
    for node in plan.order:
        for name in node.parents:
            ancestors[node.id] |= ancestors[name] | bit[name]
        if any(tool.effect is Effect.WRITE for tool in steps[node.id].spec.tools):
            writers |= bit[node.id]
    for node in reversed(plan.order):
        for name in node.parents:
            descendants[name] |= descendants[node.id] | bit[node.id]

    def after_all(earlier: int) -> int:
        later = (1 << len(ids)) - 1
        while earlier:
            last = ids[earlier.bit_length() - 1]
            later &= descendants[last]
            earlier &= ~(ancestors[last] | bit[last])
        return later

    for check, spec in checks.items():
        needed = 0
        for port in spec.takes:
            needed |= ancestors.get(port.name, 0) | bit.get(port.name, 0)
        waiting = after_all(needed) | (after_all(needed & writers) & writers)
        while waiting:
            first = ids[(waiting & -waiting).bit_length() - 1]
            needs[steps[first]].append(check)
            waiting &= ~(descendants[first] | bit[first])


class Schedule:
    """One run's progress through a graph."""

    __slots__ = ("_graph", "_met")

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._met: dict[Work, int] = {}
        """How many of its prerequisites are done, for the work that has any done."""

    def first(self) -> list[Work]:
        return [work for work, count in self._graph.prerequisites.items() if not count]

    def after(self, done: Work) -> list[Work]:
        """What becomes ready now that a step has finished or a check has passed."""
        ready = []
        for work in self._graph.followers.get(done, ()):
            met = self._met[work] = self._met.get(work, 0) + 1
            if met == self._graph.prerequisites[work]:
                ready.append(work)
        return ready
