"""A host's `af.Grant` limits its runtime, whatever a flow asks for."""

import pytest

import affidavit as af
from tests.actors.planner.budgets.rigs import noting

pytestmark = pytest.mark.anyio


def using(tool):
    flow = af.Flow("using")

    @flow.step(tools=[tool])
    async def work():
        return await tool(1)

    return flow


async def code_of(attempt):
    with pytest.raises(af.Refusal) as refused:
        await attempt
    return refused.value.code


async def test_an_effect_outside_the_grant_is_refused_before_a_run_exists(store):
    write, sent = noting("write", "write")
    read, _ = noting("read", "read")
    async with af.open_runtime(store, grant=af.Grant(effects=["read"])) as runtime:
        for method in (runtime.plan, runtime.run, runtime.start):
            assert await code_of(method(using(write))) == "grant.effect"
        assert (await runtime.runs(), sent) == ([], [])
        assert (await runtime.run(using(read))).status == "accepted"


async def test_a_run_begun_under_a_wider_grant_cannot_go_on_under_a_narrower_one(store):
    pay, sent = noting("pay", "write", approval=True)
    flow = using(pay)
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow)
        await runtime.approve(run.id, by="ops")
    for grant, code in (
        (af.Grant(effects=["read"]), "grant.effect"),
        (af.Grant(modes=["plan", "replay"]), "grant.mode"),
    ):
        async with af.open_runtime(store, grant=grant) as runtime:
            assert await code_of(runtime.resume(run.id, flow)) == code
            assert await code_of(runtime.run(flow, run_id=run.id)) == code
            assert await code_of(runtime.fork(run.id, flow)) == code
            assert (await runtime.resume_all(flow))[run.id].code == code
            assert ((await runtime.get(run.id)).status, sent) == ("waiting", [])


async def test_a_mode_outside_the_grant_is_refused(store):
    flow = using(noting("read", "read")[0])
    async with af.open_runtime(store, grant=af.Grant(modes=["live"])) as runtime:
        run = await runtime.run(flow)
        assert await code_of(runtime.replay(run.id, flow)) == "grant.mode"
        assert await code_of(runtime.plan(flow)) == "grant.mode"
    async with af.open_runtime(store, grant=af.Grant(modes=["replay"])) as runtime:
        assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


async def test_a_tenant_outside_the_grant_can_neither_run_nor_read(store):
    flow = using(noting("pay", "write", approval=True)[0])
    async with af.open_runtime(store, tenant="other") as runtime:
        run = await runtime.run(flow)
    async with af.open_runtime(store, tenant=None, grant=af.Grant(tenants=["acme"])) as runtime:
        for attempt in (
            runtime.run(flow, tenant="other"),
            runtime.get(run.id, tenant="other"),
            runtime.runs(tenant="other"),
            runtime.approve(run.id, by="ops", tenant="other"),
            runtime.cancel(run.id, tenant="other"),
            runtime.audit(tenant="other"),
        ):
            assert await code_of(attempt) == "grant.tenant"
        assert await code_of(runtime.run(flow)) == "tenant.required"
        assert (await runtime.run(flow, tenant="acme")).status == "waiting"


async def test_a_grant_of_no_tenants_audits_none(store):
    async with af.open_runtime(store, tenant=None, grant=af.Grant(tenants=[])) as runtime:
        assert await code_of(runtime.audit()) == "tenant.required"


async def test_a_grant_that_is_not_a_grant_is_refused_on_opening(store):
    for grant in ({"effects": ["read"]}, []):
        with pytest.raises(af.Refusal) as refused:
            async with af.open_runtime(store, grant=grant):
                pass
        assert refused.value.code == "option.invalid"
