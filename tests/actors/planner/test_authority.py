"""What a run is admitted against, and how long its authority lasts."""

import platform
from collections.abc import Mapping

import attrs
import pytest

import affidavit as af
from affidavit.actors.mail.channels import Inbox

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


def asking(**options):
    flow = af.Flow("asking", **options)

    @flow.step
    async def answer(ctx: af.Context):
        return await ctx.ask("Go on?")

    return flow


async def refusal_of(attempt):
    with pytest.raises(af.Refusal) as refused:
        await attempt
    return refused.value


async def test_an_attempts_authority_does_not_pass_to_the_next_attempt(runtime):
    flow, contexts, paid = af.Flow("retried"), [], []

    @af.tool(effect="write")
    async def pay(cents: int) -> None:
        paid.append(cents)

    @flow.step(tools=[pay], retry=af.Retry(2, backoff_seconds=0))
    async def payment(ctx: af.Context) -> str:
        contexts.append(ctx)
        if len(contexts) == 1:
            raise ConnectionError
        stale = await refusal_of(contexts[0].call(pay, 1))
        await ctx.call(pay, 2)
        return stale.code

    run = await runtime.run(flow)
    assert (run.outputs, paid) == ({"payment": "token.revoked"}, [2])


async def test_no_run_starts_or_goes_on_over_a_changed_dataset(runtime, tmp_path):
    file = tmp_path / "prices.csv"
    file.write_text("pen,100")
    pinned = af.Dataset("prices", version="1", hash=af.dataset_hash(file), location=file)
    flow = asking(datasets=[pinned])
    run = await runtime.run(flow)
    await runtime.answer(run.id, "yes", by="ops")

    file.write_text("pen,1000")
    for act in (runtime.plan, runtime.run):
        refusal = await refusal_of(act(flow))
        assert (refusal.code, refusal.gate) == ("dataset.changed", "resolution")
        assert (refusal.category, refusal.owner) == ("environmental", "ingest")
    for act in (runtime.resume, runtime.fork):
        assert (await refusal_of(act(run.id, flow))).code == "dataset.changed"
    assert [listed.status for listed in await runtime.runs()] == ["waiting"]

    file.write_text("pen,100")
    assert (await runtime.resume(run.id, flow)).status == "accepted"


async def test_a_change_of_environment_resumes_as_drift(runtime, monkeypatch):
    began_on = platform.python_version()
    run = await runtime.run(asking())
    await runtime.answer(run.id, "yes", by="ops")
    monkeypatch.setattr(platform, "python_version", lambda: "3.99.0")
    run = await runtime.resume(run.id, asking())
    assert run.status == "accepted"
    assert run.warnings == (f"Resumed with drift: python: {began_on} -> 3.99.0",)
    assert (await runtime.recorded_plan(run.id)).environment.python == began_on


async def test_a_mode_that_has_its_own_method_starts_no_run_and_names_it(runtime):
    for mode in ("plan", "observe", "replay"):
        refusal = await refusal_of(runtime.run(asking(), mode=mode))
        assert refusal.code == "mode.unknown" and f"runtime.{mode}()" in refusal.message
    assert await runtime.runs() == []


def holds(value, text):
    if attrs.has(type(value)):
        return holds(attrs.astuple(value, recurse=False), text)
    if isinstance(value, Mapping):
        return holds(tuple(value.items()), text)
    if isinstance(value, tuple | frozenset):
        return any(holds(part, text) for part in value)
    return isinstance(value, str | bytes) and text in str(value)


async def test_values_travel_as_references_except_on_their_way_to_the_store(runtime, monkeypatch):
    carrying = set()
    for name, real in (("send", Inbox.send), ("offer", Inbox.offer)):

        def spy(inbox, message, send=real):
            if holds(message, "the goods"):
                carrying.add(type(message).__name__)
            return send(inbox, message)

        monkeypatch.setattr(Inbox, name, spy)
    flow = af.Flow("passing")

    @af.tool(effect="write")
    async def ship(what: str) -> str:
        return f"shipped {what}"

    @flow.step(tools=[ship])
    async def shipped(what: str, ctx: af.Context) -> str:
        await ctx.artifact(f"a note on {what}")
        return await ship(what)

    flow.step(lambda shipped: shipped + ".", id="told")
    flow.check(lambda told: af.Finding(True, told), name="quoted")
    run = await runtime.run(flow, {"what": "the goods"})
    assert run.outputs["told"] == "shipped the goods."
    assert carrying == {"Start", "FromPass", "OfferPayloads", "Batch", "Commit"}
