"""A step waits for a check, directly or through an ancestor, exactly when the rule says so."""

from hypothesis import given
from hypothesis import strategies as st

from affidavit.contracts.plans.manifest import CheckSpec, Manifest, Port, StepSpec, ToolSpec
from affidavit.contracts.plans.plan import Node, Plan
from affidavit.contracts.plans.schedule import StepWork, graph_of
from affidavit.contracts.vocabulary import Effect

WRITE = ToolSpec(name="pay", effect=Effect.WRITE)


def plan_of(parents, writers, checks):
    steps = tuple(StepSpec(id=name, tools=(WRITE,) * (name in writers)) for name in parents)
    specs = tuple(
        CheckSpec(name=f"check {number}", takes=tuple(map(Port, names)))
        for number, names in enumerate(checks)
    )
    return Plan(
        fingerprint="",
        manifest=Manifest(name="flow", steps=steps, checks=specs),
        inputs=(),
        order=tuple(Node(name, tuple(earlier)) for name, earlier in parents.items()),
        environment=None,
    )


def reached(graph, work):
    """The steps that wait for `work`, or come after one that does."""
    steps = [later for later in graph.followers[work] if isinstance(later, StepWork)]
    return {step.spec.id for step in steps}.union(*(reached(graph, step) for step in steps))


def some_of(names):
    return st.sets(st.sampled_from(names), max_size=3).map(sorted) if names else st.just([])


@given(st.data())
def test_a_blocking_check_holds_back_the_steps_that_the_rule_names(data):
    names = list("abcdefg")
    parents = {name: data.draw(some_of(names[:index])) for index, name in enumerate(names)}
    writers, targets = set(data.draw(some_of(names))), data.draw(some_of([*names, "input"]))
    ancestors = {}
    for name in names:
        ancestors[name] = set(parents[name]).union(*map(ancestors.get, parents[name]))
    needed = set().union(*({name, *ancestors[name]} for name in targets if name in names))
    gated = {
        name
        for name in names
        if (needed & writers if name in writers else needed) <= ancestors[name]
    }

    graph = graph_of(plan_of(parents, writers, [targets]))
    (check,) = (work for work in graph.followers if not isinstance(work, StepWork))
    assert reached(graph, check) == {n for n in names if n in gated or ancestors[n] & gated}


def test_a_check_in_a_chain_has_one_follower_however_many_steps_come_after():
    parents = {f"s{n}": [f"s{n - 1}"] * (n > 0) for n in range(50)}
    graph = graph_of(plan_of(parents, set(parents), [[name] for name in parents]))
    assert sum(graph.prerequisites.values()) == 49 + 50 + 49
