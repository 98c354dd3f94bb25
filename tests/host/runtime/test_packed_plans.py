"""A flow's plan is redacted once for all its runs, and again whenever that could differ."""

import gc
import weakref

import pytest

import affidavit as af
from affidavit.actors.packed_plans import PackedPlans
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.secrets.redactor import Redactor

pytestmark = pytest.mark.anyio


def flow_of(version=None):
    flow = af.Flow("one", version=version)
    flow.step(lambda: 1, id="one")
    return flow


def test_a_plan_is_packed_anew_for_a_new_secret_or_another_edition():
    plans, program, redactor = PackedPlans(), flow_of("opensesame42").program(), Redactor()
    first = plans.of(program, redactor, LATEST_EDITION)
    assert plans.of(program, redactor, LATEST_EDITION) is first
    assert b"opensesame42" in first.plan.data
    wider = redactor.with_secret("KEY", "opensesame42")
    latest = plans.of(program, wider, LATEST_EDITION)
    assert b"opensesame42" not in latest.plan.data
    assert plans.of(program, wider, LATEST_EDITION - 1) is not latest


def test_a_packed_plan_keeps_no_flow_alive():
    plans, program = PackedPlans(), flow_of().program()
    plans.of(program, Redactor(), LATEST_EDITION)
    left = weakref.ref(program)
    del program
    gc.collect()
    assert left() is None


async def test_each_tenant_and_each_run_after_an_erasure_has_the_plan_stored(anyio_backend, store):
    flow = flow_of()
    async with af.open_runtime(store) as runtime:
        await runtime.erase(run_id=(await runtime.run(flow)).id, by="ada")
        for tenant in ("default", "other"):
            run = await runtime.run(flow, tenant=tenant)
            assert run.outputs == {"one": 1}
            plan = await runtime.recorded_plan(run.id, tenant=tenant)
            assert plan.fingerprint == run.fingerprint
        assert (await runtime.audit()).ok
