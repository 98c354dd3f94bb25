import json
from pathlib import Path

import pytest

ANN = ("--label", "customer=ann")


@pytest.mark.slow
def test_labels_are_given_shown_and_selected_by(cli, shop):
    ann = cli("run", shop, *ANN, "--label", "query=a=b", "--json").json
    waiting = cli("run", shop, *ANN, "--input", "cents=500", "--json").json["id"]
    cli("run", shop, "--label", "customer=bob")
    cli("run", shop, "--input", "cents=600")
    assert ann["labels"] == {"customer": "ann", "query": "a=b"}
    assert "customer=ann · query=a=b" in cli("show", ann["id"]).out
    assert [run["id"] for run in cli("list", *ANN, "--json").json] == [waiting, ann["id"]]
    assert cli("list", "--label", "customer=cy").out == "No runs match.\n"
    assert [request["run_id"] for request in cli("requests", *ANN, "--json").json] == [waiting]
    replayed = cli("replay", "--all", *ANN, "--json").json["reports"]
    assert [report["run_id"] for report in replayed] == [ann["id"]]
    query = f"SELECT labels FROM runs WHERE run_id = '{waiting}'"
    assert cli("sql", query, "--json").json["rows"] == [[{"customer": "ann"}]]
    assert ann["id"] in cli("erase", *ANN, "--json").json["runs"]

    Path("chat.json").write_text(json.dumps([{"role": "user", "content": "hi"}]))
    assert cli("observe", "chat.json", *ANN, "--json").json[0]["labels"] == {"customer": "ann"}


def test_a_label_that_is_no_pair_or_has_two_values_is_refused(cli, shop, sent):
    for labels, why in [(["ann"], "KEY=VALUE"), (["a=1", "a=2"], "two values"), (["a="], "'a'")]:
        printed = cli("run", shop, *(word for label in labels for word in ("--label", label)))
        assert (printed.status, why in printed.err) == (2, True)
    assert sent() == []


@pytest.mark.slow
def test_spend_prints_a_table_or_exact_figures(cli, shop, write_flow):
    for labels in (ANN, ANN, ()):
        cli("run", shop, *labels)
    assert cli("spend", "--by", "label:customer").out.splitlines() == [
        "customer  CALLS  TOKENS    USD",
        "ann           2       0  $0.04",
        "(none)        1       0  $0.02",
        "TOTAL         3       0  $0.06",
    ]
    data = cli("spend", "--by", "tool", "--since", "1h", *ANN, "--json").json
    assert [(group["key"], group["usd"]) for group in data["groups"]] == [("pay", "0.04")]
    assert cli("spend", "--until", "1h").out == "No calls match.\n"
    assert cli("spend", "--by", "customer").status == 2

    guessing = write_flow("""
        @af.tool(effect="model", reserve=af.Cost(usd="0.5"))
        def think() -> None: ...

        flow = af.Flow("guessing")
        flow.step(lambda: think(), id="thought", tools=[think])
    """)
    cli("run", guessing)
    cli("archive", "--out", "archive", "--drop")
    cli("run", guessing)
    printed = cli("spend").out
    assert "~$0.50" in printed
    assert "estimates: $0.50 for 1 call" in printed
    assert "leaves out 4 runs" in printed
