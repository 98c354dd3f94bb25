"""`affidavit quota`."""

from pathlib import Path

import pytest

from affidavit.storage.addresses import place_of
from tests.host.cli.conftest import has_store


def test_a_quota_is_set_listed_with_its_use_and_removed(cli, shop):
    options = "--usd", "0.03", "--calls", 9, "--per", "customer", "--where", "plan=free"
    assert "unused  0 of 9 calls · $0 of $0.03" in cli("quota", "set", "each", *options).out
    for customer, status in [("a", 0), ("a", 1), ("[b]", 0)]:
        labels = "--label", f"customer={customer}", "--label", "plan=free"
        printed = cli("run", shop, *labels)
        assert (printed.status, "quota 'each' for 'a'" in printed.out) == (status, bool(status))
    assert cli("quota", "list", "--limit", 1).out.splitlines() == [
        "each  all time · per customer · where plan=free · then runs fail",
        "  customer=[b]  1 of 9 calls · $0.02 of $0.03",
        "  and 1 more. Use --limit N, or --label KEY=VALUE.",
    ]
    [report] = cli("quota", "list", *labels, "--json").json
    assert report["quota"]["where"] == {"plan": "free"}
    assert report["use"] == [{"value": "[b]", "calls": 1, "tokens": 0, "usd": "0.02"}]
    assert cli("quota", "remove", "each", "--json").json == {"removed": "each"}
    assert cli("quota", "list", "--json").json == []


def test_a_quota_that_is_set_where_there_was_no_store_comes_with_a_warning(cli):
    first, second = (cli("quota", "set", "stop", "--calls", 0, "--json") for _ in range(2))
    assert f"there was no store at {place_of(None)}," in first.err
    assert (first.json["quota"]["calls"], second.err) == (0, "")


def test_a_parked_run_says_which_quota_it_waits_for(cli, shop):
    cli("quota", "set", "stop", "--calls", 0, "--on-exhaustion", "wait")
    assert cli("run", shop).status == 4
    said = 'Waiting for room in a quota to call pay  in step payment\n    quota = "stop"'
    assert said in cli("show", "last", "--html", "run.html").out
    assert said in cli("requests", "--kind", "quota").out
    shown = cli("show", "last").out
    assert "needs 1 call, and quota 'stop' has used 0 of 0" in shown
    assert "Raise or remove the quota:\n  affidavit quota list" in shown
    assert "Waiting for room in a quota" in Path("run.html").read_text()
    assert cli("quota", "set", "stop", "--calls", 1, "--json").json["quota"]["calls"] == 1
    assert cli("resume", "last").status == 0


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ([], "option.invalid"),
        (["set", "empty"], "quota.invalid"),
        (["set", "odd", "--usd", "lots"], "quota.invalid"),
        (["set", "odd", "--calls", "1", "--where", "free"], "option.invalid"),
        (["set", "odd", "--calls", "1", "--where", "plan = free"], "name.invalid"),
        (["set", "odd", "--calls", "1", "--per", "label:customer"], "quota.invalid"),
        (["remove", "absent"], "store.invalid"),
    ],
)
def test_a_mistake_is_refused_and_makes_no_store(cli, words, code):
    printed = cli("quota", *words, "--json")
    assert (printed.status, printed.json["code"], has_store()) == (2, code, False)
