import itertools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import affidavit as af
from tests.docs.pages import blocks_of
from tests.examples.support import stories
from tests.examples.support.service import EXAMPLE, IMPATIENT, PATIENT, Customer, Service
from tests.waiting import eventually

NUMBERS = itertools.count(2)  # The README has order A-1.


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    settings = PATIENT | {"SUPPORT_APPROVERS": "eli:one dana:two", "SUPPORT_READERS": "sam:three"}
    with Service(tmp_path_factory.mktemp("patient") / "support", settings).running() as service:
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


def test_staff_sign_in_to_the_console_and_an_approver_pays_a_refund_there(patient):
    customer, client = Customer(patient, next(NUMBERS)), patient.client
    customer.has_paid_for_a_desk()
    customer.says(f"Please refund {customer.order_id}.")
    *_, run_id, request = customer.link().split("/")
    for login in None, ("dana", "one"), ("", ""):
        refused = client.get("/console/inbox", auth=login)
        assert refused.status_code == 401 and "Basic" in refused.headers["WWW-Authenticate"]
    assert customer.order_id in client.get("/console/inbox", auth=("sam", "three")).text
    form, here = {"run": run_id, "request": request, "action": "approve"}, "same-origin"
    for login, status in (("sam", "three"), 403), (("dana", "two"), 303):
        sent = client.post(
            "/console/answer", data=form, auth=login, headers={"Sec-Fetch-Site": here}
        )
        assert sent.status_code == status
    query = "SELECT cents FROM refunds WHERE order_id = ?"
    assert eventually(lambda: patient.shop(query, customer.order_id)) == [25_000]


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


def test_an_order_whose_run_fails_gives_its_stock_back_unless_it_is_sold(tmp_path):
    service = Service(tmp_path / "support", PATIENT)
    service.edit(
        "await ctx.call(set_status,", 'assert order_id != "A-1"\n        await ctx.call(set_status,'
    )
    service.edit('if status == "paid":', "if 1 / 0:")
    unsold, sold = Customer(service, 1), Customer(service, 2)
    with service.running():
        for customer, answer in ((unsold, 409), (sold, 204)):
            customer.orders("desk")
            assert customer.stock() == ["desk"]
            event = {"event_id": "evt", "order_id": customer.order_id}
            assert service.client.post("/webhooks/payments", json=event).status_code == answer
            customer.link()
        failed = "staff: A run ended as failed: affidavit show order-A-1"
        assert unsold.ending()[-2:] == [failed, "order: cancelled"]
        assert sold.ending()[-3:] == [failed, "order: paid", "stock: desk"]


def test_an_allowance_is_one_customers_and_is_never_passed(patient):
    talker, other = (Customer(patient, next(NUMBERS)) for _ in range(2))
    long = stories.ESSAY * (len(stories.talk_until_stopped(talker)) // 2 + 2)
    assert talker.on_the_phone().says(long)["reply"] == stories.USED_UP
    assert other.says(long)["status"] == "accepted"
    with af.open_sync_runtime(patient.store) as runtime:
        assert 0 < runtime.spending(labels={"customer": talker.name}).total.usd <= Decimal("0.20")


def test_a_message_too_long_for_a_whole_allowance_goes_to_the_staff(patient):
    customer = Customer(patient, next(NUMBERS))
    answer = customer.says(stories.ESSAY * 12)
    assert answer["status"] == "failed" and "told our staff" in answer["reply"]
    assert customer.link() == f"chat-{customer.name}-web-1"


def test_two_conversations_that_ask_at_once_get_one_refund(patient):
    customer = Customer(patient, next(NUMBERS))
    stories.purchase(customer, "kettle", "$49.00")
    with ThreadPoolExecutor() as threads:
        both = (customer, customer.on_the_phone())
        answers = threads.map(lambda one: one.says(f"Refund {one.order_id}."), both)
    replies = {f"shop: {answer['reply']}" for answer in answers}
    assert replies == {
        stories.ALREADY,
        f"shop: We have refunded $49.00 on order {customer.order_id}.",
    }
    assert patient.shop("SELECT cents FROM refunds WHERE order_id = ?", customer.order_id) == [4900]


def test_a_repeated_message_is_answered_once_and_sees_no_other_customers_order(patient):
    other = Customer(patient, next(NUMBERS))
    other.has_paid_for_a_desk()
    path, message = (
        "/customers/eve/conversations/web/messages/1",
        {"text": f"Refund {other.order_id}."},
    )
    replies = [patient.client.put(path, json=message).json()["reply"] for _ in range(2)]
    assert replies == ["Which of your orders is this about?"] * 2
    assert len(patient.client.get("/customers/eve/conversations/web").json()) == 2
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
        text = f"{ask.text.splitlines()[0]}\n{block.text}"  # Its first line sets a variable.
        text = text.replace("localhost:8000", str(patient.client.base_url).rstrip("/"))
        text = text.replace("curl ", "curl --silent --fail --noproxy '*' ").replace("$LINK", link)
        return subprocess.check_output(["sh", "-ec", text], text=True, timeout=60)

    def transcript():
        return patient.client.get("/customers/ana/conversations/web").json()

    ask, approve, ask_again = (b for b in blocks_of(EXAMPLE / "README.md") if "curl" in b.text)
    follow(ask)
    [post] = eventually(lambda: patient.shop("SELECT text FROM posts WHERE text LIKE '%-ana-%'"))
    follow(approve, post.split()[-1])
    eventually(lambda: "shop: We have refunded $120.00 on order A-1." in transcript())
    assert "has a refund already" in follow(ask_again)
