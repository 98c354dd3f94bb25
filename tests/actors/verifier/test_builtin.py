"""The runtime's checks on its own record, each shown a fault that it must find."""

import pytest

import affidavit as af
from affidavit.contracts.plans.plan import policy_fingerprint
from affidavit.contracts.record.causality import Causality
from affidavit.contracts.record.events import CallReceipt, StepFinished, StepStarted
from affidavit.contracts.record.state import StepState
from affidavit.contracts.verdicts.builtin_checks import builtin_findings

pytestmark = pytest.mark.anyio


def finished(name, opened, closed, *sources):
    started, ended = StepStarted(name, sources=sources), StepFinished(name, "sha256:" + "0" * 64)
    return StepState(started, af.StepStatus.FINISHED, 0, opened, closed, finished=ended)


def test_a_step_that_began_before_its_source_had_finished_lacks_provenance():
    steps = {
        "source": finished("source", 2, 4),
        "early": finished("early", 3, 6, "source"),
        "timely": finished("timely", 5, 7, "source"),
    }
    found = [f for f in builtin_findings(steps, (), "") if f.rule == "provenance"]
    assert {f.result: f.targets for f in found} == {
        "passed": ("source", "timely"),
        "error": ("early",),
    }


@pytest.mark.parametrize(
    ("lost", "said"), [(StepFinished, "no recorded end"), (CallReceipt, "no recorded outcome")]
)
async def test_a_trace_that_leaves_something_open_is_not_accepted(
    runtime, shop, monkeypatch, lost, said
):
    note = Causality.note
    monkeypatch.setattr(
        Causality, "note", lambda self, event: note(self, None if type(event) is lost else event)
    )
    run = await runtime.run(shop.flow())
    assert (run.status, run.failure.code) == ("non_certifiable", "trace.incomplete")
    assert said in run.failure.message


async def test_an_output_that_the_store_cannot_give_back_is_not_accepted(store, tmp_path):
    class Spoiling(af.FolderPayloadStore):
        def get(self, tenant, refs):
            return {
                ref: data.replace(b"x", b"y") for ref, data in super().get(tenant, refs).items()
            }

    flow = af.Flow("bulky")
    flow.step(lambda: "x" * 9_000_000, id="report")  # Too large for any cache.
    async with af.open_runtime(store, payload_store=Spoiling(tmp_path / "blobs")) as runtime:
        await runtime.start(flow, run_id="r")
        events = [event async for event in runtime.follow("r")]
    [checked] = [event.body for event in events if event.body.get("rule") == "payload_hash"]
    assert (checked["result"], events[-1].body["status"]) == ("error", "non_certifiable")


async def test_a_run_is_sealed_with_the_fingerprint_of_the_policy_that_decided(runtime, shop):
    sealed = []
    for policy in ({}, {"arbitration": "first_failure"}):
        run = await runtime.run(shop.flow(**policy))
        sealed.append([event async for event in runtime.follow(run.id)][-1].body["policy"])
        assert sealed[-1] == policy_fingerprint(af.Policy(**policy))
    assert sealed[0] != sealed[1]
