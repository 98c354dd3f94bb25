"""What is decided once for a plan doesn't answer for another grant, tenant or budget."""

import gc
import weakref

import affidavit as af
from affidavit.contracts.plans.authority import authority_problems
from affidavit.contracts.vocabulary import Mode


def program():
    @af.tool(effect="model")
    def ask() -> str:
        return ""

    flow = af.Flow("flow")
    flow.step(lambda: None, id="talk", tools=[ask])
    return flow.program()


def codes(program, tenant="a", enclosing=(), **granted):
    problems = authority_problems(
        program, tenant=tenant, mode=Mode.LIVE, grant=af.Grant(**granted), enclosing=enclosing
    )
    return [problem.code for problem in problems]


def test_each_circumstance_gets_its_own_answer_however_often_it_is_asked():
    same = program()
    for _ in range(2):
        assert codes(same) == []
        assert codes(same, effects="read") == ["grant.effect"]
        assert codes(same, tenants="a") == []
        assert codes(same, "b", tenants="a") == ["grant.tenant"]
        assert codes(same, enclosing=[af.Budget(seconds=1)]) == []
        assert codes(same, enclosing=[af.Budget(usd=1)]) == ["budget.unreserved"]


def test_the_answer_keeps_no_program_alive():
    asked = program()
    codes(asked, effects="read")
    alive = weakref.ref(asked)
    del asked
    gc.collect()
    assert alive() is None
