from enum import Enum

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


async def test_a_member_of_a_text_enum_names_what_its_value_does(runtime):
    word = Enum("Word", {"PLAN": "plan", "FREE": "free", "PAID": "paid"}, type=str)
    flow = af.Flow("waits")

    @flow.step
    async def both(ctx: af.Context) -> list:
        return [await ctx.receive(word.PAID), await ctx.receive("paid")]

    await runtime.set_quota(af.Quota(word.FREE, calls=1, where={"plan": "free"}), by="ops")
    run = await runtime.run(flow, labels={word.PLAN: word.FREE})
    assert run.labels == {"plan": "free"}
    assert [each.quota.name for each in await runtime.quotas(labels=run.labels)] == ["free"]
    await runtime.remove_quota(word.FREE, by="ops")
    await runtime.signal(run.id, "paid", 1)
    await runtime.signal(run.id, word.PAID, 2)
    assert (await runtime.resume(run.id, flow)).outputs == {"both": [1, 2]}


async def test_forks_and_judgments_have_their_sources_labels_and_replays_none(runtime):
    run = await runtime.run(greeting(), labels=ANN)
    await runtime.replay(run.id, greeting())
    judgment = await runtime.rejudge(run.id, af.Policy())
    [replay] = await runtime.runs(mode="replay")
    fork = await runtime.fork(run.id, greeting("hi"))
    assert fork.labels == (await runtime.get(judgment.id)).labels == ANN
    assert replay.labels == {}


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


def asking():
    flow = af.Flow("asking")

    @flow.step
    async def ask(ctx: af.Context, who: str) -> str:
        return await ctx.ask(f"Go on, {who}?")

    return flow


async def test_runs_and_requests_are_found_by_all_the_labels_given(runtime):
    odd = {"it's": '"]], $x ? \\ é'}
    ann, bob, other, _ = [
        (await runtime.run(asking(), {"who": "x"}, labels=labels)).id
        for labels in (ANN, ANN | {"customer": "bob"}, odd, None)
    ]
    for labels, ids in [
        ({"plan": "pro"}, [ann, bob]),
        (ANN, [ann]),
        ({"customer": "pro"}, []),
        ({"ann": "customer"}, []),
        (odd, [other]),
    ]:
        assert [found.run_id for found in await runtime.requests(labels=labels)] == ids
        assert [run.id for run in await runtime.runs(labels=labels)] == ids[::-1]
    assert len(await runtime.runs(labels={})) == 4
    query = "SELECT labels, labels['customer'] FROM runs ORDER BY started_at"
    rows = (await runtime.sql(query)).rows
    assert (rows[0], rows[2:]) == ((ANN, "ann"), ((odd, None), ({}, None)))


async def test_replay_all_takes_only_the_runs_with_the_labels(runtime):
    run = await runtime.run(greeting(), labels=ANN)
    await runtime.run(greeting())
    summary = await runtime.replay_all(greeting(), labels={"plan": "pro"})
    assert [report.run_id for report in summary.reports] == [run.id]


async def test_the_same_observed_work_under_other_labels_is_another_run(runtime):
    work = af.Observation(steps=[af.ObservedStep("agent")], inputs={"question": "hi"})
    plain, ann = await runtime.observe(work), await runtime.observe(work, labels=ANN)
    assert (plain.labels, ann.labels) == ({}, ANN)
    assert [run.id for run in await runtime.observe_all([work], labels=ANN)] == [ann.id]
    assert len(await runtime.runs()) == 2


@pytest.mark.slow
async def test_runs_are_erased_by_label_in_the_store_and_an_archive(runtime, tmp_path):
    archive = tmp_path / "archive"
    dropped = await runtime.run(greeting("a"), labels=ANN)
    await runtime.run(greeting("b"), labels={"customer": "bob"})
    await runtime.archive(archive, drop=True, by="ops")
    ann, plain = await runtime.run(greeting("c"), labels=ANN), await runtime.run(greeting("d"))
    waiting = await runtime.run(asking(), {"who": "ann"}, labels=ANN)

    report = await runtime.erase(labels={"customer": "ann"}, by="ops")
    assert (report.runs, report.left_open, len(report.archives)) == ((ann.id,), 1, 1)
    report = await runtime.erase(labels={"customer": "ann"}, by="ops", archive=archive)
    assert (report.runs, report.archives) == ((dropped.id,), ())
    erased = await runtime.get(ann.id)
    assert isinstance(erased.outputs["greet"], af.Withheld)
    assert erased.labels == ANN
    assert (await runtime.get(plain.id)).outputs == {"greet": "d"}
    assert (await runtime.trace(waiting.id)).inputs == {"who": "ann"}


async def test_an_erasure_with_no_label_or_with_another_scope_too_is_refused(runtime):
    run = await runtime.run(greeting(), labels=ANN)
    for scope in ({"labels": {}}, *({"labels": x, "everything": True} for x in ({}, ANN))):
        with pytest.raises(af.Refusal, match="Say what to erase"):
            await runtime.erase(**scope, by="ops")
    assert (await runtime.get(run.id)).outputs == {"greet": "hello"}


async def test_a_text_enum_gives_its_value_as_an_id_and_its_str_as_format_1_did(runtime):
    word = Enum("Word", {"ID": "r-1", "CHAT": "chat", "ANN": "ann", "KEY": "k"}, type=str)
    flow = af.Flow(word.CHAT)

    @flow.step
    async def work(ctx: af.Context) -> list:
        return [await ctx.receive("go"), await ctx.ask("Well?")]

    await runtime.run(flow, run_id=word.ID, session=word.CHAT, tenant=word.ANN)
    own = {"tenant": "Word.ANN"}
    await runtime.signal(word.ID, "go", 1, idempotency_key=word.KEY, **own)
    await runtime.resume(word.ID, flow, **own)
    await runtime.answer(word.ID, "yes", by=word.ANN, **own)
    run = await runtime.resume(word.ID, flow, **own)
    assert (f"{run.id} {run.session} {run.flow}", run.status) == ("r-1 chat Word.CHAT", "accepted")
    assert await runtime.runs(session=word.CHAT, flow=word.CHAT, tenant=word.ANN)
    assert await runtime.get(word.ID, **own) == run
    assert (await runtime.trace(word.ID, **own)).answers[-1].by == "ann"
    assert (await runtime.replay(word.ID, flow, **own)).verdict == "acceptable"
    assert (await runtime.audit()).ok
    await runtime.run(flow, run_id=word.KEY)
    assert (await runtime.fork(word.KEY, flow)).id == "k.fork1"
