"""An experiment's report as a file to attach."""

import anyio

from affidavit.ui.pages.experiment import experiment_file
from tests.experiment_reports import huge, mixed, report_of


def page_of(report):
    return anyio.run(experiment_file, report, 0.0, backend="trio")


def test_writes_lead_and_then_come_rules_and_cost():
    in_order = ["tested nothing new", "05-21", "05-22", "Two certificates", "SEA", "shaky", "$4.50"]
    assert sorted(in_order, key=page_of(mixed()).index) == in_order


def test_the_page_of_ten_thousand_runs_is_small():
    page = page_of(huge())
    assert len(page) < 150_000 and "4,971 more groups" in page


def test_a_page_with_no_run_does_not_look_like_a_pass():
    page = page_of(report_of())
    assert "nothing was tried" in page and 'class="headline doubt"' in page
