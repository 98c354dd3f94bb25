import getpass
import json

import pytest

UNSURE = """
    from pathlib import Path

    @af.tool(effect="write")
    async def wire(cents: int) -> dict:
        first = not Path("sent.txt").exists()
        with Path("sent.txt").open("a") as file:
            file.write("wire\\n")
        if first:
            raise ConnectionError("the line dropped")
        return {"id": "second try"}

    flow = af.Flow("unsure")

    @flow.step(tools=[wire])
    async def transfer() -> dict:
        return await wire(5)
"""


def replacing(arguments, placeholder, value):
    assert placeholder in arguments
    return [value if word == placeholder else word for word in arguments]


@pytest.mark.parametrize(
    "options",
    [[], ["--store", "my store's", "--tenant", "a $b"], ["--run-id", "-odd id; $(x)"]],
    ids=["plain", "store and tenant", "odd id"],
)
def test_the_printed_commands_approve_and_resume_the_run(cli, shop, sent, options):
    waiting = cli("run", shop, "--input", "cents=500", *options)
    assert waiting.status == 4
    assert "--request" in waiting.command("approve")
    approved = cli(*waiting.command("approve"))
    assert (approved.status, sent()) == (0, [])
    assert cli(*approved.command("resume")).status == 0
    assert sent() == ["shop 500"]


def test_a_request_is_shown_with_its_exact_arguments(cli, shop):
    to = "x" * 3000 + "\nend\u202e"
    cli("run", shop, "--input", "cents=500", "--input", f"to={to}")
    [row] = [row for row in cli("show", "last").out.split("\n") if row.startswith("    to = ")]
    assert json.loads(row.removeprefix("    to = ")) == to


@pytest.mark.parametrize("by", [None, "ops"])
def test_an_answer_records_who_gave_it(cli, shop, by):
    cli("run", shop, "--input", "cents=500")
    run = cli("approve", "last", "--json", *(["--by", by] if by else [])).json
    assert (run["status"], run["waiting_on"]) == ("waiting", [])
    assert cli("show", "last", "--json").json["answers"][0]["by"] == (by or getpass.getuser())


def test_a_denied_call_is_never_sent_and_cannot_then_be_approved(cli, shop, sent):
    waiting = cli("run", shop, "--input", "cents=500")
    assert cli(*waiting.command("deny"), "--reason", "too much").status == 0
    assert cli(*waiting.command("approve")).status == 2
    resumed = cli("resume", "last")
    assert (resumed.status, sent()) == (1, [])
    assert "too much" in resumed.out


@pytest.mark.parametrize(
    ("choices", "typed", "seen"),
    [(None, "blue", "blue"), (None, "42", 42), (None, '"42"', "42"), (["1", "2"], "2", "2")],
)
def test_an_answer_is_json_or_text(cli, write_flow, choices, typed, seen):
    flow = write_flow(f"""
        flow = af.Flow("asks")
        @flow.step
        async def reply(ctx: af.Context):
            return await ctx.ask("Which one?", choices={choices})
    """)
    waiting = cli("run", flow)
    assert "Which one?" in waiting.out
    assert cli("answer", "last", '{"slip": ', "--json").json["code"] == "answer.invalid"
    assert cli(*replacing(waiting.command("answer"), "VALUE", typed)).status == 0
    assert cli("resume", "last", "--json").json["outputs"] == {"reply": seen}


@pytest.mark.parametrize(
    ("options", "output", "sends"),
    [
        (["--happened", "--result", '{"id": "by hand"}'], {"id": "by hand"}, 1),
        (["--not-happened"], {"id": "second try"}, 2),
    ],
)
def test_resolve_decides_whether_a_write_is_sent_again(
    cli, write_flow, sent, options, output, sends
):
    waiting = cli("run", write_flow(UNSURE))
    assert waiting.status == 4
    assert "--not-happened" in waiting.out
    assert cli("resolve", "last", *options).status == 0
    assert cli("resume", "last", "--json").json["outputs"] == {"transfer": output}
    assert len(sent()) == sends


@pytest.mark.parametrize(
    "options", [[], ["--happened", "--not-happened"], ["--not-happened", "--result", "1"]]
)
def test_resolve_never_guesses(cli, write_flow, options):
    cli("run", write_flow(UNSURE))
    assert cli("resolve", "last", *options).status == 2
    assert len(cli("show", "last", "--json").json["waiting_on"]) == 1


def test_cancel_exits_4_while_a_write_is_unknown(cli, write_flow):
    cli("run", write_flow(UNSURE))
    printed = cli("cancel", "last")
    assert printed.status == 4
    assert "affidavit resolve" in printed.out


def test_a_raised_budget_lets_the_run_go_on(cli, write_flow):
    flow = write_flow("""
        @af.tool(effect="model", reserve=af.Cost(usd="0.10"))
        async def think(n: int) -> int:
            return n

        flow = af.Flow("thrifty", budget=af.Budget(usd="0.25", on_exhaustion="wait"))

        @flow.step(tools=[think])
        async def thoughts() -> list[int]:
            return [await think(n) for n in range(3)]
    """)
    waiting = cli("run", flow)
    assert waiting.status == 4
    assert cli("raise-budget", "last").status == 2
    assert cli("raise-budget", "last", "--usd", "lots").status == 2
    assert cli(*replacing(waiting.command("raise-budget"), "NEW_LIMIT", "0.30")).status == 0
    resumed = cli("resume", "last")
    assert resumed.status == 0
    assert "$0.30 of $0.30" in resumed.out


@pytest.mark.parametrize(
    ("options", "unfit", "typed", "seen"),
    [
        ("type=str", None, "90210", "'90210'"),
        ("type=int", "1,000", "1000", "1000"),
        ("type=Decimal", "twelve", "1.10", "Decimal('1.10')"),
        ("choices=Size", "HUGE", "LARGE", "<Size.LARGE: 2>"),
    ],
)
def test_an_answer_is_read_by_its_type(cli, write_flow, options, unfit, typed, seen):
    flow = write_flow(f"""
        from decimal import Decimal
        from enum import Enum

        Size = Enum("Size", "SMALL LARGE")
        flow = af.Flow("asks")
        @flow.step
        async def reply(ctx: af.Context):
            return repr(await ctx.ask("Which one?", {options}))
    """)
    hint = cli("run", flow, "--json").json["waiting_on"][0]["hint"]
    assert f"VALUE is {hint}" in cli("show", "last").out
    if unfit:
        refusal = cli("answer", "last", unfit, "--json").json
        assert refusal["code"] == "answer.invalid" and hint in refusal["message"]
    assert cli("answer", "last", typed, "--by", "finance").status == 0
    assert "'finance' answered a question" in cli("deny", "last").err
    assert cli("resume", "last", "--json").json["outputs"] == {"reply": seen}


def test_a_result_is_read_by_its_tools_type(cli, write_flow, sent):
    cli("run", write_flow(UNSURE.replace("-> dict", "-> str")))
    assert cli("resolve", "last", "--happened", "--json").json["code"] == "answer.invalid"
    assert cli("resolve", "last", "--happened", "--result", "884213").status == 0
    assert cli("resume", "last", "--json").json["outputs"] == {"transfer": "884213"}
    assert len(sent()) == 1


@pytest.mark.slow
def test_an_argument_is_edited_by_its_type(cli, shop, sent):
    approve = cli("run", shop, "--input", "cents=500").command("approve")
    for wrong in "cents=lots", "cents", "price=5":
        assert cli(*approve, "--argument", wrong).status == 2
    approved = cli(*approve, "--argument", "cents=50", "--argument", "to=7")
    assert cli(*approved.command("resume")).status == 0
    assert sent() == ["7 50"]
    assert "approved a call with edits" in cli("show", "last").out
    assert [answer["edited"] for answer in cli("show", "last", "--json").json["answers"]] == [True]


def test_a_signal_is_sent_by_the_command_that_the_run_shows(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("listens")
        @flow.step
        async def paid(ctx: af.Context):
            return await ctx.receive("paid", dict[str, int], timeout=3600)
    """)
    waiting = cli("run", flow)
    assert "expects JSON like {str: int, ...}" in cli("requests", "--kind", "signal").out
    assert "Its deadline is" in waiting.out
    command = replacing(waiting.command("signal"), "VALUE", '{"cents": 5}')
    assert cli(*command, "--idempotency-key", "k", "--json").json["due_at"]
    assert cli("resume", "last", "--json").json["outputs"] == {"paid": {"cents": 5}}


def test_a_signal_names_its_run_and_shows_only_what_that_still_waits_for(cli, write_flow):
    flow = write_flow("""
        flow = af.Flow("listens")
        @flow.step
        async def paid(ctx: af.Context):
            return await ctx.receive("paid", timeout=3600)
    """)
    cli("run", flow, "--run-id", "order-12")
    assert "has no request for a person" in cli("approve", "order-12").err
    misspelt, right = cli("signal", "order-12", "payed"), cli("signal", "order-12", "paid")
    assert "Run order-12 has the signal 'payed'." in misspelt.out
    assert misspelt.command("signal")[:3] == ["signal", "order-12", "paid"]
    assert "Run order-12 has the signal 'paid'." in right.out
    assert "Waiting for" not in right.out
    assert cli(*right.command("resume")).status == 0
