import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import affidavit as af
from tests.examples.support.service import IMPATIENT, PATIENT, Customer, Service
from tests.examples.support.stories import (
    ANSWERED,
    UNANSWERED,
    a_customer_past_the_allowance_is_told_so_and_can_still_order,
    an_order_that_cannot_be_filled_is_cancelled,
)
from tests.waiting import eventually

CUSTOMERS_AT_ONCE = len(ANSWERED)
UNACCEPTED = {
    a_customer_past_the_allowance_is_told_so_and_can_still_order: [("waiting", "quota")] * 2,
    an_order_that_cannot_be_filled_is_cancelled: [("failed",)],
}


def unaccepted(runtime):
    runs = (run for run in runtime.runs(limit=1000) if run.status != "accepted")
    return Counter((run.status, *(r.kind for r in runtime.get(run.id).waiting_on)) for run in runs)


@pytest.mark.parametrize(
    ("settings", "stories", "kills"),
    [(PATIENT, ANSWERED, 12), (IMPATIENT, UNANSWERED, 4)],
    ids=["answered", "unanswered"],
)
def test_killed_at_random_under_load_it_ends_every_conversation_as_it_would_undisturbed(
    settings, stories, kills, tmp_path
):
    numbers, enough, expected, left = itertools.count(1), threading.Event(), {}, []

    def load():
        while not enough.is_set():
            number = next(numbers)
            customer = Customer(service, number)
            story = stories[number % len(stories)]
            expected[customer] = story(customer)
            left.extend(UNACCEPTED.get(story, []))

    def kill_after(changes):
        """Kills follow the work done, so that a slow machine still gets on between them."""
        wanted = len(service.changes) + changes
        eventually(lambda: len(service.changes) >= wanted or any(job.done() for job in loads))
        time.sleep(random.uniform(0, 0.1))
        service.kill_and_restart()

    with Service(tmp_path / "support", settings).running() as service:
        with ThreadPoolExecutor(CUSTOMERS_AT_ONCE) as threads:
            loads = [threads.submit(load) for _ in range(CUSTOMERS_AT_ONCE)]
            try:
                for _ in range(kills):
                    kill_after(random.randint(1, 8))
            finally:
                enough.set()
        for job in loads:
            job.result()

        with af.open_sync_runtime(service.store) as runtime:
            eventually(lambda: unaccepted(runtime) == Counter(left), 60, 0.2)
            assert runtime.audit().ok
        assert len(expected) >= CUSTOMERS_AT_ONCE
        assert {customer: customer.ending() for customer in expected} == expected
