import copy
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx2

import affidavit as af
from tests.examples.support import stories
from tests.examples.support.service import PATIENT, Customer, Service
from tests.waiting import eventually

SHARED_OUT = [
    stories.the_customer_talks_on_while_a_large_refund_waits,
    stories.another_conversation_gets_no_second_refund_before_the_approval_or_after,
]


class Balancer:
    """Gives each request of one customer to the next host."""

    def __init__(self, hosts):
        self._hosts, self.shop = itertools.cycle(hosts), hosts[0].shop

    def request(self, *arguments):
        return next(self._hosts).request(*arguments)


def play(hosts, numbers, *chosen):
    customers = [Customer(Balancer(hosts), next(numbers)) for _ in chosen]
    with ThreadPoolExecutor(len(chosen)) as threads:
        expected = list(threads.map(lambda story, customer: story(customer), chosen, customers))
    assert [customer.ending() for customer in customers] == expected


def test_three_hosts_share_each_conversation_and_finish_the_order_of_one_that_is_killed(
    postgres_url, tmp_path
):
    settings = PATIENT | {"AFFIDAVIT_STORE": postgres_url, "SUPPORT_LEASE_SECONDS": "3"}
    service, numbers = Service(tmp_path / "support", settings), itertools.count(2)
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread, ExitStack() as its_life:
        doomed = its_life.enter_context(service.running())
        others = [stack.enter_context(copy.copy(service).running()) for _ in range(2)]
        play([doomed, *others], numbers, *SHARED_OUT)

        runtime = stack.enter_context(af.open_sync_runtime(postgres_url))
        with closing(sqlite3.connect(service.folder / "shop.sqlite", timeout=60)) as shop:
            shop.execute("BEGIN IMMEDIATE")  # So the order's first write can't end.
            path = "/customers/c1/conversations/web/orders/A-1"
            request = thread.submit(doomed.client.put, path, json={"item": "kettle"})
            eventually(lambda: runtime.runs(labels={"customer": "c1"}))
            next(
                e
                for e in runtime.follow("order-A-1")
                if e.tool == "add_order" and e.kind == "call.intent"
            )
            its_life.close()
        assert isinstance(request.exception(), httpx2.TransportError)

        customer = Customer(Balancer(others), 1)
        customer.waits_to_read("Please pay")
        assert "run.taken" in [event.kind for event in runtime.follow("order-A-1")]
        ending = stories.a_small_refund_is_paid_at_once_and_only_once(customer)
        assert customer.ending() == ending
        assert runtime.audit().ok
