import pytest
from attrs import evolve

from affidavit.contracts.budgets import Budget, Cost
from affidavit.contracts.plans.authority import Grant, authority_problems
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Mode
from affidavit.flows.flow import Flow
from affidavit.flows.tools import tool

ANY = Grant()


def flow_of(reserve=None, step_budget=None, **options):
    flow = Flow("f", **options)
    chat = tool(effect="model", name="chat", reserve=reserve)(lambda prompt: "")
    flow.step(lambda: 1, id="ask", tools=[chat], budget=step_budget)
    return flow


def codes(program, grant=ANY, enclosing=()):
    found = authority_problems(
        program, tenant="acme", mode=Mode.LIVE, grant=grant, enclosing=enclosing
    )
    return [problem.code for problem in found]


def test_a_grant_limits_tenants_modes_and_effects():
    program = flow_of().program()
    assert codes(program, Grant(tenants="acme", modes=iter(["live"]), effects={"model"})) == []
    narrow = Grant(tenants="acme-2", modes="plan", effects=[])
    assert codes(program, narrow) == ["grant.tenant", "grant.mode", "grant.effect"]


@pytest.mark.parametrize("options", [{"modes": "lve"}, {"effects": ["wait"]}, {"tenants": [1]}])
def test_a_grant_refuses_what_it_does_not_know(options):
    with pytest.raises(Refusal):
        Grant(**options)


def test_a_policy_limits_effects_and_demands_checks():
    flow = flow_of(policy=Policy(effects=["read"], checked_steps=["ask"]))
    assert codes(flow.program()) == ["policy.effect", "policy.coverage"]
    flow.check(lambda ask: True, name="c")
    assert codes(flow.program()) == ["policy.effect"]


def test_every_step_needs_an_executor():
    assert codes(evolve(flow_of().program(), steps={})) == ["executor.missing"]


def test_a_model_tool_must_reserve_each_dimension_that_any_budget_limits():
    usd, unreserved = Budget(usd="1"), ["budget.unreserved"]
    assert codes(flow_of(budget=usd).program()) == unreserved
    assert codes(flow_of(step_budget=Budget(tokens=0)).program()) == unreserved
    assert codes(flow_of(Cost(tokens=5)).program(), enclosing=[usd]) == unreserved
    assert codes(flow_of(Cost(usd="0"), budget=usd).program()) == []
    assert codes(flow_of(lambda prompt: Cost(usd="1"), budget=usd).program()) == []


def test_a_budget_of_too_few_steps_is_left_to_run_out():
    assert codes(flow_of(budget=Budget(steps=0)).program()) == []
