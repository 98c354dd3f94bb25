import pytest

import affidavit as af
from tests.host.importers.samples import openai_refund, saved

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


def turns(count, content=""):
    return [{"role": "user", "content": content}] * count


def nested(levels):
    return [nested(levels - 1)] if levels else []


@pytest.mark.parametrize(
    ("limit", "value", "talk", "code"),
    [
        ("max_import_bytes", 1000, turns(50), "file.limit"),
        ("max_run_events", 100, turns(50), "observation.limit"),
        ("max_payload_bytes", 1024, turns(1, "x" * 1024), "value.limit"),
        ("max_nesting", 16, [{"role": "user", "more": nested(16)}], "value.limit"),
    ],
)
async def test_a_file_past_a_limit_is_refused_whole(store, tmp_path, limit, value, talk, code):
    file = saved(tmp_path, openai_refund("yes"), talk)
    async with af.open_runtime(store, limits=af.Limits(**{limit: value})) as runtime:
        with pytest.raises(af.Refusal, match=rf"work\.jsonl.*{limit}") as refused:
            await runtime.observe_file(file)
        assert (refused.value.code, await runtime.runs()) == (code, [])


@pytest.mark.parametrize(("arguments", "fewest"), [({}, 16), (None, 14)])
async def test_the_largest_observation_that_is_let_in_is_sealed(store, arguments, fewest):
    @af.tool(effect="write")
    async def pay(): ...

    flow = af.Flow("rules")
    flow.step(lambda: None, id="0", tools=[pay])
    flow.step(lambda: None, id="other")
    for name in "abc":
        flow.guard(lambda call, calls: True, name=name, tools=[pay])
    steps = []
    async with af.open_runtime(store, limits=af.Limits(max_run_events=150)) as runtime:
        with pytest.raises(af.Refusal, match="limit of 150"):
            while True:
                steps.append(af.ObservedStep(str(len(steps)), [af.ObservedCall("pay", arguments)]))
                run = await runtime.observe(af.Observation(steps), flow)
                assert run.status == "non_certifiable"
    assert len(steps) >= fewest
