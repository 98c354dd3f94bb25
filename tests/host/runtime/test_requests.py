"""What a run's request carries to the planner, and what comes back with its record."""

import pytest

import affidavit as af
from affidavit.actors.mail import messages as m
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System

pytestmark = pytest.mark.anyio


def repeating():
    flow = af.Flow("repeating")

    @flow.step
    async def repeated(text: str, times: int) -> str:
        return text * times

    return flow


@pytest.mark.parametrize(("times", "trips"), [(2, 0), (5_000_000, 1)])
async def test_only_outputs_too_large_for_the_cache_take_a_trip_to_the_store(
    runtime, monkeypatch, times, trips
):
    exchange, fetches = System._exchange, []

    def counting(system, inbox, message, reply):
        fetches.extend([message] * isinstance(getattr(message, "request", None), sm.Fetch))
        return exchange(system, inbox, message, reply)

    monkeypatch.setattr(System, "_exchange", counting)
    run = await runtime.run(repeating(), {"text": "a ", "times": times})
    assert len(fetches) == trips
    assert run.outputs == {"repeated": "a " * times}
    assert run == await runtime.get(run.id)


async def test_a_request_that_is_sent_again_keeps_its_warnings(anyio_backend, store, monkeypatch):
    exchange, refusals = System._exchange, [sm.OwnedElsewhere("run.busy", "It is owned elsewhere.")]

    def busy_at_first(system, inbox, message, reply):
        if isinstance(message, m.Start) and refusals:
            raise refusals.pop()
        return exchange(system, inbox, message, reply)

    monkeypatch.setattr(System, "_exchange", busy_at_first)
    async with af.open_runtime(store, secrets={"KEY": "opensesame42"}) as runtime:
        run = await runtime.run(repeating(), {"text": "opensesame42", "times": 0}, run_id="named")
    assert not refusals
    assert "A secret (KEY) was redacted from the run's inputs." in run.warnings
