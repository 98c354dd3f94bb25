import json
import os

import duckdb
import pytest

import affidavit as af
from tests.host.packets import independent
from tests.host.packets.forging import unzip

pytestmark = pytest.mark.anyio


def groups(path):
    return json.loads(unzip(path)["groups.json"])


def everything_in(path):
    return b"".join(unzip(path).values())


def test_a_packet_has_the_eight_groups_of_the_handoff(made):
    found = groups(made.accepted)
    assert len(found) == 8
    assert (found["identities"]["flow"], found["identities"]["tenant"]) == ("refund", "default")
    assert found["identities"]["datasets"][0]["hash"] == af.dataset_hash(made.notes)
    assert found["plan"]["plan"]["environment"]["fingerprint"]
    assert found["authority"]["started"]["mode"] == "live"
    assert float(found["authority"]["budgets"][""]["usd"]) == 0.5
    assert found["authority"]["tools"]["payment"][0]["effect"] == "write"
    assert [draw["source"] for draw in found["authority"]["draws"]] == ["clock"]
    assert "accepted~grounds" in [artifact["id"] for artifact in found["products"]["artifacts"]]
    assert [call["call"]["tool"] for call in found["execution"]["calls"]] == ["search", "pay"]
    steps = [checkpoint["step"] for checkpoint in found["execution"]["checkpoints"]]
    assert steps == ["terms", "grounds", "amount", "payment"]
    assert "within_limit" in [finding["rule"] for finding in found["verification"]["findings"]]
    assert found["verification"]["decision"]["status"] == "accepted"
    [judgment] = found["verification"]["judgments"]
    assert judgment["decision"]["status"] == "accepted"
    assert judgment["policy"] == {"required_checks": ["within_limit"]}
    assert found["custody"]["head"] == made.head
    [replay] = found["closure"]["replays"]
    assert (replay["run_id"], replay["decision"]["verdict"]) == (made.replay, "acceptable")
    assert replay["report"]["differences"] == []


@pytest.mark.parametrize("status", ["accepted", "rejected", "waiting"])
def test_a_verifier_written_from_the_manual_agrees_with_ours(made, status):
    report = af.verify_packet(getattr(made, status))
    assert (report.problems, report.contents.status) == ((), status)
    assert independent.verify(getattr(made, status)) == status


def test_an_open_run_says_so(made):
    report = af.verify_packet(made.waiting)
    assert not report.contents.sealed
    assert any("still open" in note for note in report.notes)
    assert groups(made.waiting)["verification"]["decision"] is None


def test_the_walk_leads_from_a_replays_verdict_to_the_dataset(made):
    walk = af.verify_packet(made.accepted).walk
    links = {link.id: link for link in walk}
    assert (walk[1].kind, walk[1].says, walk[1].rests_on) == ("replay", "acceptable", ("decision",))
    assert (walk[0].kind, walk[0].says) == ("judgment", "accepted under another policy")
    [check] = [link for link in walk if "within_limit" in link.says]
    assert check.id in links["decision"].rests_on
    assert check.rests_on == ("accepted~amount",)
    assert "accepted~grounds" in links["accepted~amount"].rests_on
    assert links["accepted~grounds"].rests_on == ("accepted~terms",)
    call, passage = (links[source] for source in links["accepted~terms"].rests_on)
    assert (call.says, call.held) == ("read search: returned", "included")
    assert "terms.txt" in passage.id
    assert af.dataset_hash(made.notes) in links[passage.rests_on[0]].says
    assert not [link for link in walk if link.kind == "outside"]


def hiding_flow(*, visibility="secret", mended=True, suffix=""):
    flow = af.Flow("hiding", visibility={"pin": "flow"})
    child = af.Flow("child")

    @child.step
    async def inner(given: str) -> str:
        return "HIDDEN-child-output"

    @af.tool(effect="write")
    async def send(text: str) -> str:
        return "HIDDEN-receipt"

    @af.tool(effect="read")
    async def broken() -> str:
        raise af.ToolError("HIDDEN-error")

    @flow.step(tools=[send, broken], visibility=visibility)
    async def hidden(ctx: af.Context) -> str:
        await send("HIDDEN-argument" + suffix)
        with pytest.raises(af.ToolError):
            await broken()
        await ctx.artifact("HIDDEN-artifact")
        await ctx.evidence("seen", passed=True, detail="HIDDEN-detail")
        await ctx.run(child, {"given": "HIDDEN-child-input"})
        await ctx.artifact("in both places")
        if not mended:
            raise ValueError("HIDDEN-failure")
        return "HIDDEN-output" + suffix

    @flow.check
    def looks(hidden: str, pin: str) -> af.Finding:
        return af.Finding(True, "HIDDEN-reason")

    @flow.step
    async def shown() -> str:
        return "in both places"

    return flow


@pytest.mark.parametrize("mended", [True, False])
async def test_only_what_an_operator_may_see_goes_in(runtime, out, mended):
    run = await runtime.run(hiding_flow(mended=mended), {"pin": "HIDDEN-pin"})
    assert run.status == ("accepted" if mended else "failed")
    replay = await runtime.replay(run.id, hiding_flow(mended=mended, suffix="-changed"))
    assert replay.verdict == "unacceptable"
    exported = await runtime.export(run.id, out)
    assert b"HIDDEN" not in everything_in(out)
    assert b'"in both places"' in unzip(out).values()
    report = af.verify_packet(out)
    assert report.contents == exported.contents
    assert len(report.contents.withheld) >= 9
    replayed = await af.replay_packet(out, hiding_flow(mended=mended))
    assert replayed.verdict == "non_certifiable"
    assert "withheld" in replayed.differences[0].message
    async with af.open_packet(out) as (opened, run_id):
        assert isinstance((await opened.trace(run_id)).inputs["pin"], af.Withheld)


@pytest.mark.parametrize("visibility", ["secret", "operator"])
async def test_an_unused_inherited_receipt_is_as_visible_as_it_was(runtime, out, visibility):
    run = await runtime.run(hiding_flow(visibility=visibility, mended=False), {"pin": "1"})
    changed = af.Flow("hiding")

    @changed.step
    async def hidden() -> None:
        raise ValueError("no further")

    fork = await runtime.fork(run.id, changed)
    await runtime.export(fork.id, out)
    assert (b"HIDDEN-receipt" in everything_in(out)) == (visibility == "operator")
    assert af.verify_packet(out).ok


@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_a_persons_decision_on_a_hidden_judge_verifies(runtime, out, answer):
    flow = af.Flow("judged", policy=af.Policy(on_failure="escalate"))

    @af.tool(effect="model")
    async def grade(text: str) -> str:
        return "HIDDEN-grade"

    @flow.step(visibility="secret")
    async def draft() -> str:
        return "HIDDEN-draft"

    @flow.check(tools=[grade], deterministic=False)
    async def polite(draft: str) -> af.Finding:
        return af.Finding(False, await grade(draft))

    run = await runtime.run(flow)
    await getattr(runtime, answer)(run.id, by="ops")
    await runtime.resume(run.id, flow)
    await runtime.export(run.id, out)
    report = af.verify_packet(out)
    assert report.problems == ()
    assert report.contents.status == {"approve": "accepted", "deny": "rejected"}[answer]
    links = {link.id: link for link in report.walk}
    [finding] = [link for link in report.walk if link.kind == "finding" and "polite" in link.says]
    call = links[links[finding.rests_on[-1]].rests_on[-1]]
    assert (call.says, call.held) == ("model grade: returned", "withheld")
    assert groups(out)["authority"]["requests"][0]["answer"]["by"] == "ops"
    assert b"HIDDEN" not in everything_in(out)


async def test_erased_payloads_are_listed_and_the_limit_of_the_check_is_stated(runtime, out):
    run = await runtime.run(flow := hiding_flow(visibility="operator"), {"pin": "1"})
    await runtime.erase(run_id=run.id, by="ops")
    await runtime.export(run.id, out)
    report = af.verify_packet(out)
    assert (report.ok, report.contents.payloads, report.contents.withheld) == (True, 0, ())
    assert report.contents.erased
    assert any("could not be checked" in note for note in report.notes)
    assert independent.verify(out) == "accepted"
    replayed = await af.replay_packet(out, flow)
    assert (replayed.verdict, replayed.differences[0].message[-6:]) == ("non_certifiable", "erased")


async def test_a_refused_export_leaves_nothing_and_replaces_nothing(
    made, copy, tmp_path, monkeypatch
):
    (folder := tmp_path / "exports").mkdir()
    (taken := folder / "taken").write_text("mine")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    async with af.open_runtime(copy) as runtime:

        async def refused(run_id, path, **options):
            with pytest.raises(af.Refusal) as caught:
                await runtime.export(run_id, path, **options)
            return f"{caught.value.code} {caught.value}"

        assert "file.exists" in await refused("accepted", taken)
        assert "file.io" in await refused("accepted", folder / "no" / "such")
        assert "option.invalid" in await refused("accepted", "")
        assert "run.unknown" in await refused("accepted", folder / "a", tenant="rival")
        assert "packet of run accepted" in await refused(made.replay, folder / "a")
        assert "key.invalid" in await refused("accepted", folder / "a", key=taken)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert "No space left" in await refused("accepted", folder / "a")
    assert (list(folder.iterdir()), taken.read_text()) == ([taken], "mine")


async def test_a_run_that_lost_its_last_events_is_not_exported_as_an_open_one(copy, out):
    with duckdb.connect(copy / "store.duckdb") as connection:
        connection.execute("DELETE FROM events WHERE run_id = 'rejected' AND seq > 3")
    async with af.open_runtime(copy) as runtime:
        with pytest.raises(af.Refusal, match="fails its audit"):
            await runtime.export("rejected", out)
    assert not out.exists()
