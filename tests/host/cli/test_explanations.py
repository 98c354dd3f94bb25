from pathlib import Path

import pytest

from tests.host.cli.conftest import has_store

UNSAFE = ("--mode", "unsafe", "--reason", "the \x1b[2J outage", "--drop", "budgets")
WARNING = "UNSAFE: this run drops budgets. The reason given: the \\u001b[2J outage"

DOUBTFUL = """
flow = af.Flow("doubtful", visibility={"card": "secret"})

@flow.step
def stamp(ctx: af.Context, card: str = "") -> int:
    return ctx.now().year

@flow.check
def usual(stamp: int) -> af.Finding:
    return af.Finding(False, "an odd hour", escalate=True)
"""


def test_why_follows_an_id_that_show_prints_back_to_the_input(cli, shop):
    cli("run", shop, "--input", "cents=7", "--run-id", "order-1")
    assert "order-1~payment" in cli("show", "last").out
    for run in ("order-1", "ord", "last"):
        told = cli("why", f"{run}~payment")
        assert told.status == 0
        assert told.out.index('= "receipt-1"') < told.out.index("~price") < told.out.index("~cents")
    assert "consumed by" in cli("why", "last~price").out
    lineage = cli("why", "last~payment", "--json").json
    assert [each["name"] for each in lineage["ancestors"]] == ["price", "cents"]
    for wrong, code in (
        ("last", "artifact.unknown"),
        ("last~paymen", "artifact.unknown"),
        ("other~payment", "run.unknown"),
    ):
        refused = cli("why", wrong, "--json")
        assert (refused.status, refused.json["code"]) == (2, code)


def test_why_stays_short_on_a_long_chain(cli, write_flow):
    source = """
        flow = af.Flow("chain")
        for n in range(60):
            flow.step(lambda: 1, id=f"s{n}", needs=[f"s{n - 1}"] if n else [])
    """
    cli("run", write_flow(source))
    short, whole = cli("why", "last~s59").out, cli("why", "last~s59", "--all").out
    assert "~s0 " in short and len(short.splitlines()) < 30
    assert all(f"~s{n} " in whole for n in range(60))


def test_a_dry_run_sends_nothing_and_exits_0_unless_rejected(cli, shop, sent):
    done = cli("run", shop, "--mode", "dry-run", "--input", "cents=500")
    assert done.status == 0 and "no tool was executed" in done.out
    assert cli("run", shop, "--mode", "dry-run", "--input", "cents=5000").status == 1
    assert sent() == []


def test_the_unsafe_warning_is_in_every_view(cli, shop, sent):
    Path("policy.toml").write_text("coverage = 0")
    views = [
        cli("run", shop, "--input", "cents=500", *UNSAFE),
        cli("approve", "last"),
        cli("resume", "last"),
        cli("show", "last"),
        cli("list"),
        cli("why", "last~payment"),
        cli("rejudge", "last", "--policy", "policy.toml"),
        cli("cancel", "last"),
    ]
    assert [view.status for view in views] == [4, 0, 3, 0, 0, 0, 3, 1]
    assert [view.out.count(WARNING) for view in views] == [1] * len(views)
    assert WARNING in cli("why", "last~payment", "--json").err
    assert sent() == ["shop 500"]


@pytest.mark.parametrize("options", [UNSAFE[:2], UNSAFE[:4], UNSAFE[2:], (*UNSAFE[:5], "record")])
def test_half_an_unsafe_run_is_refused_and_leaves_no_store(cli, shop, options):
    refused = cli("run", shop, *options)
    assert refused.status == 2 and "--drop" in refused.err
    assert not has_store()


def test_rejudge_reads_a_policy_as_people_save_it(cli, shop):
    cli("run", shop)
    for name, text, status in (
        ("a.toml", "\ufeffcoverage = 0.5\r\n", 0),
        ("b.toml", 'name = "shop"\n[policy]\ncoverage = 1\n', 3),
        ("c.json", '{"effects": ["read"]}', 1),
    ):
        Path(name).write_text(text, encoding="utf-8")
        judged = cli("rejudge", "last", "--policy", name, "--json")
        assert (judged.status, judged.json["recorded_status"]) == (status, "accepted")
    assert "judges" in cli("show", judged.json["id"]).out
    for text, cause in (("qorum = 2", "quorum"), ("coverage = 80", "0 to 1"), ("= 1", "TOML")):
        Path("bad.toml").write_text(text)
        refused = cli("rejudge", "last", "--policy", "bad.toml")
        assert refused.status == 2 and cause in refused.err
    assert "No such file" in cli("rejudge", "last", "--policy", "absent.toml").err


def test_show_gives_escalations_entropy_owners_and_what_is_withheld(cli, write_flow):
    waiting = cli("run", write_flow(DOUBTFUL), "--input", "card=4242-4242")
    for words in ('"an odd hour"', "bounded · clock 1", "owner: runtime", "(withheld: secret)"):
        assert words in waiting.out
    cli(*waiting.command("approve"), "--by", "ops")
    done = cli("resume", "last")
    assert done.status == 0 and "ops let a finding pass" in done.out
    cli("erase", "last")
    assert "= (erased)" in cli("show", "last").out


def test_a_write_resolved_with_an_error_is_not_sent_again(cli, write_flow, sent):
    source = """
        @af.tool(effect="write")
        async def post() -> None:
            with open("sent.txt", "a") as file:
                file.write("post\\n")
            raise ConnectionError

        flow = af.Flow("posting")

        @flow.step(tools=[post])
        async def posting() -> None:
            await post()
    """
    cli("run", write_flow(source))
    assert cli("resolve", "last", "--happened", "--error", "declined").status == 2
    assert cli("resolve", "last", "--not-happened", "--error", "declined").status == 0
    done = cli("resume", "last")
    assert (done.status, "declined" in done.out, sent()) == (1, True, ["post"])
