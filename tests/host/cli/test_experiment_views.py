"""An experiment's report in a terminal and as JUnit XML."""

from xml.etree import ElementTree

import pytest
from attrs import evolve

from affidavit.cli.views.experiments import experiment_view, junit_xml
from affidavit.contracts.experiments.report import ExperimentChange
from tests.experiment_reports import different, failing, huge, mixed, moved, report_of, tried


def shown(report, tolerate=0.0, everything=False):
    view = experiment_view(report, tolerate, lambda *words: " ".join(words), everything=everything)
    return "\n".join(text.plain for text in view)


def test_writes_lead_with_each_runs_own_values_and_then_come_rules_and_cost():
    text = shown(mixed())
    in_order = [
        "6 runs: 1 worse, 2 changed, 1 unstable, 1 inconclusive, 1 same",
        "1 of 6 runs tested nothing new",
        '$.flights[0].date  "2024-05-20" → "2024-05-21"',
        '$.flights[0].date  "2024-05-20" → "2024-05-22"',
        "Two certificates were used",
        'this call to search: {"to": "SEA"}',
        "shaky  ? unstable  3 unstable",
        "The baseline, on the runs that differed: of 30 samples, 0 (0.0%) differed",
        "$4.00",
        "$4.50",
        "~$6.125",
        "+12.5%",
    ]
    assert sorted(in_order, key=text.index) == in_order


def test_a_cost_that_is_too_low_is_not_called_a_saving():
    text = shown(evolve(mixed(), stopped_early=2))
    assert "2 samples stopped before the end" in text and "12.5%" not in text


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (
            ExperimentChange(kind="write", how="new", message="", now={"n": 1}),
            '(nothing) → {"n": 1}',
        ),
        (ExperimentChange(kind="write", how="missing", message="", then={}), "{} → (nothing)"),
        (ExperimentChange(kind="write", how="new", message="It is withheld"), "It is withheld"),
        (different({"a": None}, {}, "$.a"), "$.a  null → (nothing)"),
        (different({"a b": [1]}, {"a b": [1, 2]}, "$['a b'][1]"), "[1]  (nothing) → 2"),
        (different({"a": {1: 2}}, {"a": {1: 3}}, "$.a[1]"), '{"a": {"1": 2}} → {"a": {"1": 3}}'),
        (different({"a": "x" * 999 + "old"}, {"a": "x" * 999 + "new"}, "$.a"), 'xold" → …xxx'),
        (different({"a": 1}, {"a": 1}), "The call to book differs"),
    ],
)
def test_what_differs_in_a_write_is_always_visible(change, wanted):
    assert wanted in shown(report_of(tried("r", "changed", change)))


def test_users_text_cannot_steer_the_terminal_or_break_the_xml():
    text = "\x1b[2J\u202e\x00<&[red]"
    write = different({text: 1}, {text: text}, f"$[{text!r}]", tool=text)
    report = report_of(tried(text, "worse", write, failing(text)), flow=text, id=text)
    assert not {"\x1b", "\u202e", "\x00"} & set(shown(report))
    assert "<&[red]" in ElementTree.fromstring(junit_xml(report, 0)).find(".//failure").text


def test_ten_thousand_runs_fit_a_few_screens_unless_all_is_asked_for():
    text = shown(huge())
    assert text.count("\n") < 90 and len(text) < 10_000
    assert all(words in text for words in ("5,000 runs", "4,989 more groups", "show e1 --all"))
    many = report_of(*(tried(f"r{day}", "changed", moved(day)) for day in range(10, 30)))
    assert "05-29" not in shown(many) and "05-29" in shown(many, everything=True)


@pytest.mark.parametrize(("tolerate", "doubt"), [(0.3, "error"), (0.34, "skipped")])
def test_junit_fails_a_change_and_errs_on_doubt_unless_that_is_tolerated(tolerate, doubt):
    suite = ElementTree.fromstring(junit_xml(mixed(), tolerate)).find("testsuite")
    assert [(case.get("name"), case[0].tag) for case in suite] == [
        *((name, "failure") for name in ("broken", "late", "later")),
        *((name, doubt) for name in ("shaky", "lost")),
        ("calm", "system-out"),
    ]
    assert (suite.get("tests"), suite.get("failures")) == ("6", "3")
    assert '"2024-05-20" → "2024-05-22"' in suite[2][0].text
