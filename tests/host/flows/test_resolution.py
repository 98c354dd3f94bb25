import functools
import hashlib
import json
import platform
from typing import Any

import pytest

from affidavit.actors.executors.context import Context
from affidavit.contracts.calls import Calls
from affidavit.contracts.plans.manifest import Dataset, Policy, Port
from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.converter import structure
from affidavit.flows.datasets import dataset_hash
from affidavit.flows.flow import Flow
from affidavit.flows.tools import tool

GLOBAL_FLOW = Flow("global")
GLOBAL_FLOW.step(lambda: 1, id="one")


@tool(effect="write")
def refund(cents: int): ...


def flow_of(**options):
    flow = Flow("f", **options)

    @flow.step
    def order(order_id: str, ctx: Context, tries: int = 1) -> dict: ...

    return flow


def said(problems):
    return {problem.code: problem.message for problem in problems}


def test_steps_are_ordered_after_what_they_take_and_need():
    flow = Flow("f")
    flow.step(lambda a, **rest: 1, id="c", needs="b")
    flow.step(lambda a: 1, id="b")
    flow.step(lambda x, y=0: 1, id="a")
    plan = flow.program().plan
    assert [(n.id, n.parents) for n in plan.order] == [("a", ()), ("b", ("a",)), ("c", ("a", "b"))]
    assert plan.inputs == (Port("x"), Port("y", required=False))


def test_any_callable_is_a_step_and_is_returned_unchanged():
    class Agent:
        async def __call__(self, question: str) -> int: ...

        def summary(self, Agent: int): ...

    def scaled(summary, factor): ...

    flow, agent = Flow("f"), Agent()
    assert flow.step(agent) is agent
    flow.step(agent.summary)
    flow.step(functools.partial(scaled, factor=2))
    program = flow.program()
    assert {name: step.is_async for name, step in program.steps.items()} == {
        "Agent": True,
        "summary": False,
        "scaled": False,
    }
    assert program.plan.inputs == (Port("question", "str"),)


def test_one_refusal_lists_every_problem():
    flow = Flow("f", policy=Policy(required_checks="smal", checked_steps="txt"))
    flow.step(lambda b: 1, id="a")
    flow.step(lambda c: 1, id="b")
    flow.step(lambda a: 1, id="c", tools=[refund, tool(effect="read", name="refund")(print)])
    flow.step(lambda: 1, id="d", needs=["numbr"])
    flow.step(lambda: 1, id="d")
    flow.guard(lambda call, calls: True, tools=["refnd"], name="g")

    @flow.step
    def number(size) -> int: ...

    @flow.step
    def text(number: str): ...

    @flow.check
    def small(texts: Calls): ...

    with pytest.raises(Refusal) as refusal:
        flow.program()
    assert sorted(problem.code for problem in refusal.value.problems) == [
        *("check.unknown", "id.duplicate", "step.cycle", "step.unknown", "step.unknown"),
        *("step.unknown", "tool.duplicate", "tool.unknown", "type.mismatch"),
    ]
    assert "a -> b -> c -> a" in refusal.value.message
    for name in ("number", "refund", "small", "text"):
        assert f"Did you mean {name!r}?" in refusal.value.message
    *structural, missing = flow.problems("default", {})
    assert (tuple(structural), missing.code) == (refusal.value.problems, "input.missing")


def test_checks_guards_and_datasets_need_names_of_their_own():
    dataset = Dataset("d", version="1", hash="0", location="d")
    flow = flow_of(datasets=[dataset, dataset])
    flow.step(lambda: 1, id="pay", tools=refund)
    for _ in range(2):
        flow.check(lambda order: True, name="c")
        flow.guard(lambda call, calls: True, tools=[refund], name="g")
    problems = flow.problems("default", {"order_id": "A"})
    assert [p.message.split()[1] for p in problems] == ["checks", "guards", "datasets"]


def test_parameters_that_could_not_be_given_are_refused():
    flow = flow_of()

    @flow.step
    def audit(order: Calls, other, /): ...

    messages = [p.message for p in flow.problems("default", {}) if p.code == "flow.invalid"]
    assert "positional-only" in messages[0] and "only a check" in messages[-1]


@pytest.mark.parametrize(
    ("declare", "code"),
    [
        (lambda flow: flow.step(lambda: 1), "name.invalid"),
        (lambda flow: flow.step(print, id="a/b"), "name.invalid"),
        (lambda flow: flow.step("name"), "flow.invalid"),
        (lambda flow: flow.step(lambda: (yield), id="s"), "flow.invalid"),
        (lambda flow: flow.step(print, tools=[print]), "tool.invalid"),
        (lambda flow: flow.step(print, needs=[print]), "option.invalid"),
        (lambda flow: flow.step(print, kind="agnet"), "option.invalid"),
        (lambda flow: flow.step(print, budget={"usd": 1}), "option.invalid"),
        (lambda flow: flow.guard(print), "flow.invalid"),
        (lambda flow: flow.guard(lambda call: True, tools=[refund], name="g"), "flow.invalid"),
        (lambda flow: Flow("a/b"), "name.invalid"),
        (lambda flow: Flow("f", state="old"), "option.invalid"),
        (lambda flow: Policy(effects=["delete"]), "option.invalid"),
        (lambda flow: flow.program(), "flow.empty"),
    ],
)
def test_a_bad_declaration_is_refused(declare, code):
    with pytest.raises(Refusal) as refusal:
        declare(Flow("f"))
    assert refusal.value.code == code


def test_inputs_must_be_known_present_and_of_their_type():
    flow = flow_of()
    assert flow.problems("default", {"order_id": "A"}) == []
    problems = said(flow.problems("default", {"orderid": "A", "tries": "2"}))
    assert "'order_id'" in problems["input.missing"]
    assert "Did you mean 'order_id'?" in problems["input.unknown"]
    assert "expected int, got str" in problems["input.invalid"]


def test_a_misspelt_step_is_suggested_for_a_missing_input():
    flow = flow_of()
    flow.check(lambda ordr: True, name="c")
    [problem] = flow.problems("default", {"order_id": "A"})
    assert "check 'c'" in problem.message and "Did you mean 'order'?" in problem.message


def test_a_value_is_typed_by_its_producer_or_else_by_its_takers():
    flow = Flow("f")

    @flow.step
    def loose(n: int, free): ...

    @flow.step
    def typed(loose: "Local", n: float) -> bool: ...

    class Local: ...

    assert flow.program().types == {"n": int | float, "free": Any, "loose": Local, "typed": bool}
    assert "input.invalid" in said(flow.problems("default", {"n": 1.5, "free": None}))


def test_the_program_is_kept_until_the_flow_changes():
    flow = flow_of()
    first = flow.program()
    assert flow.program() is first
    flow.check(lambda order: True, name="c")
    assert list(flow.program().checks) == ["c"]


def test_the_stored_plan_reads_back_as_the_plan():
    flow = flow_of(datasets=[Dataset("d", version="1", hash="0", location="d")])
    flow.step(lambda: 1, id="pay", tools=[refund], retry=2)
    program = flow.program()
    assert structure(json.loads(program.stored_plan.data), Plan) == program.plan


def test_long_chains_and_cycles_need_no_recursion():
    flow = Flow("f")
    for n in reversed(range(5000)):
        flow.step(print, id=f"s{n}", needs=[f"s{n - 1}"] if n else [])
    assert [node.id for node in flow.program().plan.order] == [f"s{n}" for n in range(5000)]
    flow.step(print, id="s0", needs=["s4999"])
    assert len(said(flow.problems("default", {}))["step.cycle"]) < 400


def test_state_and_tenant_stop_a_run_but_leave_the_program_for_replay():
    old = Dataset("d", version="1", hash="0", location="d", tenant="acme", state="deprecated")
    flow = flow_of(state="deprecated", tenant="acme", datasets=[old])
    deprecated = {"flow.deprecated", "dataset.deprecated"}
    assert said(flow.problems("acme", {"order_id": "A"})).keys() == deprecated
    others = said(flow.problems("globex", {"order_id": "A"})).keys() - deprecated
    assert others == {"tenant.mismatch", "dataset.tenant"}
    assert list(flow.program().steps) == ["order"]


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({"python": ">=3.11", "packages": ["Attrs>=20", "absent; python_version<'3'"]}, []),
        ({"python": "<3"}, ["environment.python"]),
        ({"packages": ["attrs<1", "no-such-package"]}, ["environment.package"] * 2),
        ({"python": "3.11", "packages": "attrs 20"}, ["manifest.invalid"] * 2),
    ],
)
def test_requirements_are_held_to_the_environment(options, codes):
    flow = flow_of(**options)
    assert [p.code for p in flow.problems("default", {"order_id": "A"})] == codes
    assert flow.program().plan.environment.python == platform.python_version()


def test_a_draft_and_an_unchecked_url_are_warned_of():
    remote = Dataset("d", version="1", hash="0", location="s3://bucket/d")
    flow = flow_of(state="draft", datasets=[remote])
    draft, url = flow.program().plan.warnings
    assert "draft" in draft and "not checked" in url
    assert flow.dataset_problems() == []


def test_a_changed_or_missing_dataset_is_refused(write):
    path = write("d.csv", "a")
    pinned = "SHA256:" + hashlib.sha256(b"a").hexdigest().upper()
    flow = flow_of(datasets=[Dataset("d", version="1", hash=pinned, location="d.csv")])
    assert flow.dataset_problems() == []
    write("d.csv", "b")
    assert hashlib.sha256(b"b").hexdigest() in said(flow.dataset_problems())["dataset.changed"]
    path.unlink()
    assert "d.csv" in said(flow.dataset_problems())["dataset.missing"]


def test_a_folders_hash_covers_names_contents_and_linked_folders(write, tmp_path):
    write("one/sub/a", "x")
    moved = write("two/sub/a", "x")
    hashes = [dataset_hash("one")]
    assert dataset_hash("two") == hashes[0]
    moved.rename(moved.with_name("b"))
    hashes.append(dataset_hash("two"))
    (tmp_path / "two/link").symlink_to(tmp_path / "one")
    (tmp_path / "two/loop").symlink_to(tmp_path / "two")
    hashes.append(dataset_hash("two"))
    write("one/sub/a", "y")
    assert len({*hashes, dataset_hash("two")}) == 4


def test_a_flow_knows_its_file_and_variable():
    assert GLOBAL_FLOW.program().origin == f"{__file__}:GLOBAL_FLOW"
    assert flow_of().program().origin == __file__
