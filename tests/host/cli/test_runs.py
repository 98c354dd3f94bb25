from pathlib import Path

import pytest

import affidavit as af
from affidavit.cli.commands import runs
from tests.host.cli.conftest import has_store

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x1b]0;t\x07\x9b\r\u202e\u2066\u2028"


def ids(printed):
    return [run["id"] for run in printed.json]


@pytest.mark.folder_only
def test_a_store_that_does_not_exist_lists_as_empty_and_is_not_made(cli):
    assert cli("list", "--json")[:2] == cli("requests", "--json")[:2] == (0, "[]\n")
    assert cli("quota", "list").out == "No quotas.\n"
    assert "No runs yet" in cli("list").out
    assert not has_store()


def test_list_is_newest_first_and_filters(cli, shop):
    for run_id, cents in (("paid", 5), ("open", 500), ("stopped", 5000)):
        cli("run", shop, "--run-id", run_id, "--input", f"cents={cents}")
    assert ids(cli("list", "--json")) == ["stopped", "open", "paid"]
    assert ids(cli("list", "--json", "--limit", 1)) == ["stopped"]
    assert ids(cli("list", "--json", "--status=waiting", "--status=accepted")) == ["open", "paid"]
    assert ids(cli("list", "--json", "--flow", "other")) == []
    assert ids(cli("list", "--json", "--tenant", "other")) == []
    replay = cli("replay", "paid", "--json").json["id"]
    assert ids(cli("list", "--json", "--mode", "replay")) == [replay]


def test_the_table_says_when_it_is_cut_and_json_is_not_cut(cli, shop, monkeypatch):
    monkeypatch.setattr(runs, "TABLE_ROWS", 2)
    for run_id in ("first", "second"):
        cli("run", shop, "--run-id", run_id)
    assert "newest" not in cli("list").out
    cli("run", shop, "--run-id", "third")
    table = cli("list").out
    assert [row.split()[0] for row in table.splitlines()[1:3]] == ["third", "second"]
    assert "first" not in table and "newest 2" in table
    assert len(cli("list", "--json").json) == 3


def test_show_takes_an_id_a_unique_prefix_or_last(cli, shop):
    for run_id in ("order-1", "order-22"):
        cli("run", shop, "--run-id", run_id)
    assert cli("show", "order-1", "--json").json["id"] == "order-1"
    assert cli("show", "order-2", "--json").json["id"] == "order-22"
    assert cli("show", "last", "--json").json["id"] == "order-22"
    assert cli("show", "order", "--json").json["code"] == "run.ambiguous"
    assert cli("show", "order-1", "--tenant", "other").status == 2


def test_show_leads_with_the_status_and_why_and_exits_0(cli, shop):
    run = cli("run", shop, "--input", "cents=5000", "--json").json
    printed = cli("show", "last")
    first, second, *_ = printed.out.splitlines()
    assert printed.status == 0
    assert (first, second.strip()) == (f"✗ rejected  shop  {run['id']}", run["reason"])
    assert "5000 against a limit of 1000" in printed.out


def test_show_has_calls_and_spend_against_the_budget(cli, shop):
    cli("run", shop)
    shown = cli("show", "last").out
    for expected in ('(to="shop", cents=5) → "receipt-1"', "1 of 9 calls", "$0.02 of $0.50"):
        assert expected in shown
    data = cli("show", "last", "--json").json
    assert data["status"] == "accepted"
    assert data["steps"][1]["calls"][0]["arguments"] == {"to": "shop", "cents": 5}


def test_a_long_run_stays_short_and_keeps_what_matters(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("long")

        @af.tool(effect="read")
        async def look(n: int) -> int:
            return n

        @af.tool(effect="write")
        async def needle() -> None: ...

        async def nothing() -> None: ...

        async def busy() -> None:
            for n in range(300):
                await (needle() if n == 150 else look(n))

        for n in range(200):
            needs = [f"task{n - 1}"] if n else []
            body, tools = (busy, [look, needle]) if n == 100 else (nothing, [])
            flow.step(body, id=f"task{n}", needs=needs, tools=tools)
    """)
    short = cli("run", flow).out
    assert len(short.splitlines()) < 40
    for expected in ("200 finished", "299 look", "✓ needle", "--all"):
        assert expected in short
    whole = cli("show", "last", "--all").out
    assert (whole.count("✓ task"), whole.count("✓ look")) == (200, 299)
    assert len(cli("plan", flow).out.splitlines()) < 40


@pytest.mark.parametrize("ending", ["return await send(text)", "raise ValueError(text)"])
def test_text_from_users_and_agents_stays_text(cli, write_flow, ending):
    flow = write_flow(f"""
        flow = af.Flow("[blink]name")

        @af.tool(effect="write", approval=True)
        async def send(text: str) -> str:
            return text

        @flow.step
        async def echo(text: str) -> dict:
            return {{text: text}}

        @flow.check(blocking=False)
        def remark(text: str) -> af.Finding:
            return af.Finding(False, text)

        @flow.step(tools=[send], needs=["echo"])
        async def last(text: str) -> str:
            {ending}
    """)
    printed = [
        cli("run", flow, "--input", f"text={HOSTILE}"),
        cli("show", "last", "--all"),
        cli("show", "last", "--json"),
        cli("show", HOSTILE),
        cli("list", HOSTILE),
        cli("run", f"{HOSTILE}.py"),
    ]
    for each in printed:
        assert (each.out + each.err).replace("\n", "").isprintable()
        assert "[bold red]x[/] :smile:" in each.out + each.err
    assert "[blink]name" in cli("list").out


@pytest.mark.folder_only
def test_a_store_that_has_lost_commits_is_listed_with_a_warning_and_runs_nothing(cli, shop):
    database = Path(".affidavit/store.duckdb")
    cli("run", shop)
    older = database.read_bytes()
    cli("run", shop)
    database.write_bytes(older)
    listed = cli("list", "--json")
    assert (listed.status, len(listed.json)) == (1, 1)
    assert "Warning [store.behind]" in listed.err
    assert cli("run", shop).status == 2
    assert database.read_bytes() == older


def test_show_names_a_findings_call_and_marks_it_among_many(cli):
    @af.tool(effect="read")
    async def look(number: int) -> int:
        return number

    flow = af.Flow("looking")

    @flow.step(tools=[look])
    async def looks() -> list:
        return [await look(number) for number in range(60)]

    @flow.check
    def lucky(looks: af.Calls) -> af.Finding:
        return af.Finding(False, calls=looks[37])

    run = af.run(flow)
    (call,), lines = run.findings[0].calls, cli("show", run.id).out.splitlines()
    (marked,) = [line for line in lines if "named by lucky" in line]
    assert "number=37" in marked
    assert any(f"about look {call[:8]}" in line for line in lines)
    assert cli("show", run.id, "--json").json["findings"][0]["calls"] == [call]


def test_show_names_a_child_flow_that_failed_and_why(cli):
    child, flow = af.Flow("inner"), af.Flow("outer")
    child.step(lambda: 1, id="one")
    child.check(lambda one: af.Finding(False, "too few"), name="enough")

    @flow.step
    async def fan(ctx: af.Context) -> str:
        return (await ctx.run(child)).id

    run = af.run(flow)
    shown = " ".join(cli("show", run.id).out.replace("│", "").split())
    assert f"inner rejected · run by fan · {run.outputs['fan']}" in shown
    assert "failed: too few" in shown and "✓ fan/one" in shown
