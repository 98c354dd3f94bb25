"""Which recoveries count against a run."""

import pytest

from affidavit.contracts.record.crashes import crashes_of
from affidavit.contracts.record.indexes import GIVEN_UP, open_run
from tests.storage.records import Run

EVENTS = {
    "crash": ("run.paused", {"status": "interrupted", "crashed": True}),
    "close": ("run.paused", {"status": "interrupted"}),
    "hold": ("run.paused", {"status": "interrupted", "held": True}),
    "park": ("run.paused", {"status": "waiting"}),
    "diverge": ("run.paused", {"status": "interrupted", "stop": {"code": "resume.diverged"}}),
    "give-up": ("run.paused", {"status": "interrupted", "stop": {"code": GIVEN_UP}}),
    "signal": ("run.paused", {"status": "interrupted", "due_us": 0}),
    "resume": ("run.resumed", {}),
    "answer": ("request.answered", {"id": "q"}),
    "finish": ("step.finished", {"step": "a"}),
    "read": ("call.intent", {"call": {"id": "r", "effect": "read"}}),
    "seen": ("call.receipt", {"id": "r"}),
    "write": ("call.intent", {"call": {"id": "w", "effect": "write"}}),
    "written": ("call.receipt", {"id": "w"}),
}


def entries(story):
    run = Run("a")
    return [run.started(), *(run.event(EVENTS[w][0], **EVENTS[w][1]) for w in story.split())]


@pytest.mark.parametrize(
    ("story", "counts"),
    [
        ("", (0, 0)),
        ("park resume", (0, 0)),
        ("crash resume crash resume", (2, 2)),
        ("crash resume crash resume crash signal", (2, 2)),
        ("close resume write crash resume write", (2, 2)),
        ("crash resume crash resume close", (0, 0)),
        ("crash resume crash resume write written crash resume", (1, 1)),
        ("crash resume crash resume finish", (0, 0)),
        ("crash resume crash answer", (0, 0)),
        ("crash resume read seen crash resume read", (1, 2)),
        ("crash resume crash give-up resume", (2, 2)),
    ],
)
def test_only_a_recovery_that_crashes_without_progress_counts(story, counts):
    assert crashes_of(entries(story))[:2] == counts


@pytest.mark.parametrize(("one", "most"), [("crash resume ", 3), ("crash resume read seen ", 10)])
def test_it_is_stopped_at_the_limit_and_no_sooner(one, most):
    assert crashes_of(entries(one * (most - 1))).stop is None
    assert crashes_of(entries(one * most)).stop.code == GIVEN_UP


@pytest.mark.parametrize("story", ["", "close", "crash answer", "crash signal", "hold resume"])
def test_a_run_that_nothing_meant_to_pause_is_runnable(story):
    assert open_run(entries(story)).runnable


@pytest.mark.parametrize("story", ["park", "hold signal", "diverge", "crash park", "crash give-up"])
def test_any_other_is_not(story):
    assert not open_run(entries(story)).runnable


def test_a_run_that_is_given_up_is_no_longer_due():
    assert open_run(entries("crash signal")).due_us == 0
    assert open_run(entries("crash signal give-up")).due_us is None
