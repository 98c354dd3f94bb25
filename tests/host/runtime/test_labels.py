import pytest

import affidavit as af

pytestmark = pytest.mark.anyio

ANN = {"customer": "ann", "plan": "pro"}


def greeting(text="hello"):
    flow = af.Flow("greeting", version=text)

    @flow.step
    async def greet() -> str:
        return text

    return flow


async def test_a_run_keeps_its_labels_and_its_plan(runtime):
    given = dict(ANN)
    labelled, plain = await runtime.run(greeting(), labels=given), await runtime.run(greeting())
    given.clear()
    assert labelled.labels == (await runtime.get(labelled.id)).labels == ANN
    assert plain.labels == {}
    assert labelled.fingerprint == plain.fingerprint
    assert (await runtime.start(greeting(), labels=ANN)).labels == ANN


async def test_forks_replays_and_judgments_have_their_sources_labels(runtime):
    run = await runtime.run(greeting(), labels=ANN)
    await runtime.replay(run.id, greeting())
    judgment = await runtime.rejudge(run.id, af.Policy())
    [replay] = await runtime.runs(mode="replay")
    fork = await runtime.fork(run.id, greeting("hi"))
    assert replay.labels == fork.labels == (await runtime.get(judgment.id)).labels == ANN


@pytest.mark.parametrize("other", [None, {"customer": "ann"}, ANN | {"customer": "bob"}])
async def test_a_run_id_is_joined_only_with_the_same_labels(runtime, other):
    run = await runtime.run(greeting(), run_id="one", labels=ANN)
    assert await runtime.run(greeting(), run_id="one", labels=dict(reversed(ANN.items()))) == run
    with pytest.raises(af.Refusal, match="differs in its labels") as refused:
        await runtime.run(greeting(), run_id="one", labels=other)
    assert refused.value.code == "run.conflict"


async def test_labels_that_cannot_be_names_are_refused_and_start_no_run(runtime):
    for labels, why in [
        (["customer=ann"], "Give a dict"),
        ({f"k{n}": "v" for n in range(33)}, "limit of 32"),
        ({"customer": 42}, "'customer' is of type int"),
        ({"customer": ""}, "value of label 'customer'"),
        ({"customer": "x" * 257}, "1 to 256"),
        ({"customer": "a\nb"}, "printable"),
        ({"customer": "sha256:" + "0" * 64}, "reference"),
        ({"a=b": "c"}, "without '='"),
        ({7: "c", "a": "b"}, "label's key"),
    ]:
        with pytest.raises(af.Refusal, match=why):
            await runtime.run(greeting(), labels=labels)
    assert await runtime.runs() == []
    most = {f"k{n}": "x" * 256 for n in range(32)}
    assert (await runtime.run(greeting(), labels=most)).labels == most


async def test_a_secret_is_refused_in_a_label_and_not_repeated(store):
    secret = "correct-horse-battery"
    async with af.open_runtime(store, secrets={"KEY": secret}) as runtime:
        for labels in ({"key": f"is {secret}"}, {secret: "x"}, {secret: 1}, {"k": secret + "\n"}):
            with pytest.raises(af.Refusal, match="A secret") as refused:
                await runtime.run(greeting(), labels=labels)
            assert secret not in str(refused.value)
        assert await runtime.runs() == []


async def test_a_child_flow_has_its_parents_labels(runtime):
    flow = af.Flow("parent")

    @flow.step
    async def seen(ctx: af.Context) -> dict[str, str]:
        return dict((await ctx.run(greeting())).labels)

    assert (await runtime.run(flow, labels=ANN)).outputs == {"seen": ANN}
