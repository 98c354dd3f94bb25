import itertools
import shutil
import subprocess

import pytest

from tests.docs.pages import blocks_of
from tests.examples.support import stories
from tests.examples.support.service import EXAMPLE, IMPATIENT, PATIENT, Customer, Service
from tests.waiting import eventually

NUMBERS = itertools.count(2)  # The README has order A-1.


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("patient") / "support", PATIENT).running() as service:
        yield service


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("impatient") / "support", IMPATIENT).running() as service:
        yield service


@pytest.mark.parametrize("story", [*stories.ANSWERED, *stories.UNANSWERED])
def test_undisturbed(story, request):
    service = request.getfixturevalue("patient" if story in stories.ANSWERED else "impatient")
    customer = Customer(service, next(NUMBERS))
    expected = story(customer)
    assert customer.ending() == expected


def test_a_late_approval_is_refused_and_pays_nothing(impatient):
    customer = Customer(impatient, next(NUMBERS))
    expected = stories.a_refund_that_no_one_approves_expires(customer)
    late = impatient.client.post(customer.link(), json={"by": "dana", "approved": True})
    assert (late.status_code, late.json()["code"]) == (409, "request.answered")
    assert customer.ending() == expected


def test_a_late_payment_is_refused(impatient):
    customer = Customer(impatient, next(NUMBERS))
    customer.orders("kettle")
    customer.waits_to_read("cancelled")
    event = {"event_id": "late", "order_id": customer.order_id}
    assert impatient.client.post("/webhooks/payments", json=event).status_code == 409
    assert customer.ending()[-1] == "order: cancelled"


def test_a_repeated_message_is_answered_once_and_sees_no_other_customers_order(patient):
    other = Customer(patient, next(NUMBERS))
    other.has_paid_for_a_desk()
    path, message = "/conversations/eve/messages/1", {"text": f"Refund {other.order_id}."}
    replies = [patient.client.put(path, json=message).json()["reply"] for _ in range(2)]
    assert replies == ["Which of your orders is this about?"] * 2
    assert len(patient.client.get("/conversations/eve").json()) == 2
    assert patient.client.put(path, json={"text": "Hello"}).status_code == 409


def test_a_mistaken_webhook_is_refused_and_changes_nothing(patient):
    customer, post = Customer(patient, next(NUMBERS)), patient.client.post
    customer.has_paid_for_a_desk()
    customer.says(f"Refund {customer.order_id}.")
    link, yes = customer.link(), {"by": "dana", "approved": True}
    assert post("/webhooks/payments", json={"event_id": "e", "order_id": "Z-1"}).status_code == 404
    assert post(f"{link}0", json=yes).status_code == 404
    assert post(link, json=yes | {"by": ""}).status_code == 400
    assert post(link, json=yes | {"cent": 100}).status_code == 422
    assert [post(link, json=yes).status_code for _ in range(2)] == [204, 409]


@pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
def test_the_readmes_requests_do_what_it_says(patient):
    def follow(block, link=""):
        text = block.text.replace("localhost:8000", str(patient.client.base_url).rstrip("/"))
        text = text.replace("curl ", "curl --silent --fail --noproxy '*' ").replace("$LINK", link)
        subprocess.run(["sh", "-ec", text], check=True, timeout=60)

    def transcript():
        return patient.client.get("/conversations/ana").json()

    ask, approve = (b for b in blocks_of(EXAMPLE / "README.md") if "curl" in b.text)
    follow(ask)
    [post] = eventually(lambda: patient.shop("SELECT text FROM posts WHERE text LIKE '%-ana-%'"))
    follow(approve, post.split()[-1])
    eventually(lambda: "shop: We have refunded $120.00 on order A-1." in transcript())
