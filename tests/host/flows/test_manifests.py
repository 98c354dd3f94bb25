import json
import tomllib
from decimal import Decimal

import pytest

from affidavit.contracts.refusals import Refusal
from affidavit.flows.loader import load_flow

SHOP = """
from affidavit.flows.tools import tool

class Declined(Exception): ...

@tool(effect="read", timeout=2)
def get_order(order_id: str) -> dict: ...

def refund(cents: int) -> str: ...
def large(cents): return cents > 5
def order(order_id: str) -> dict: return get_order(order_id)
def payment(order: dict) -> str: return order.refund
def small(order: dict): return True
def once(call, calls): return not calls
"""
HASH = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
TOML = f"""
name = "refund"
state = "frozen"
python = ">=3.11"
budget = {{ seconds = 1.5, usd = 0.25 }}
policy = {{ required_checks = ["small"], effects = ["write", "read"] }}

[[datasets]]
id = "prices"
version = "1"
hash = "{HASH}"
location = "prices.csv"

[[tools]]
function = "shop.py:get_order"
effect = "read"
timeout = 2

[[tools]]
name = "pay_back"
function = "shop:refund"
effect = "write"
approval = "shop.py:large"
approval_timeout = 3600
reserve = {{ usd = 1 }}
raises = ["KeyError", "shop.py:Declined"]
retry = {{ attempts = 2, backoff_seconds = 0.5 }}

[[steps]]
function = "shop.py:order"
tools = ["get_order"]
kind = "retrieval"

[[steps]]
id = "pay"
function = "shop.py:payment"
tools = ["pay_back"]
retry = 2

[[checks]]
function = "shop.py:small"
blocking = false

[[guards]]
function = "shop.py:once"
tools = ["pay_back"]
"""
PYTHON = f"""
from affidavit.contracts.budgets import Budget, Cost, Retry
from affidavit.contracts.plans.manifest import Dataset, Policy
from affidavit.flows.flow import Flow
from shop import *

pay_back = tool(
    effect="write", name="pay_back", approval=large, reserve=Cost(usd="1"),
    raises=(Declined, KeyError), retry=Retry(2, backoff_seconds=0.5), approval_timeout=3600,
)(refund)
flow = Flow(
    "refund", state="frozen", python=">=3.11", budget=Budget(seconds=1.5, usd="0.25"),
    policy=Policy(required_checks=["small"], effects=["read", "write"]),
    datasets=[Dataset("prices", version="1", hash="{HASH}", location="prices.csv")],
)
flow.step(order, tools=[get_order], kind="retrieval")
flow.step(payment, id="pay", tools=[pay_back], retry=2)
flow.check(small, blocking=False)
flow.guard(once, tools=[pay_back])
"""
JSON = json.dumps(tomllib.loads(TOML), indent=1)


@pytest.fixture
def load(write):
    def load(name, text, shop=SHOP):
        write("app/shop.py", shop)
        write("app/prices.csv", "a")
        return load_flow(write(f"app/{name}", text))

    return load


def refused(load, *arguments):
    with pytest.raises(Refusal) as refusal:
        load(*arguments)
    return refusal.value


def test_python_toml_and_json_give_the_same_plan(load):
    python, toml, js = (
        load(*file).program() for file in (("f.py", PYTHON), ("f.toml", TOML), ("f.json", JSON))
    )
    assert python.plan == toml.plan == js.plan
    assert python.stored_plan == toml.stored_plan == js.stored_plan


def test_a_manifests_paths_start_at_its_folder(load, tmp_path):
    flow = load("f.toml", TOML)
    assert flow.dataset_problems() == []
    assert flow.program().origin == str(tmp_path / "app/f.toml")


@pytest.mark.parametrize(
    ("name", "text"), [("f.toml", TOML), ("F.JSON", JSON)], ids=["toml", "json"]
)
def test_bare_money_is_exact_in_a_file_saved_on_windows(load, name, text):
    amount = "0.1000000000000000000001"
    flow = load(name, "\ufeff" + text.replace("0.25", amount).replace("\n", "\r\n"))
    assert flow.budget.usd == Decimal(amount)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ('"frozen"', "frozen", "line 3"),
        ('"frozen"', '"frozn"', "Did you mean 'frozen'"),
        ('name = "refund"', "", "'name' is missing"),
        ("kind =", "knd =", "steps[0]: 'knd' is not a known key. Did you mean 'kind'"),
        ('"retrieval"', '"search"', "'search' can't be a step's kind"),
        ("usd = 0.25", "uds = 0.25", "budget.uds: unknown key 'uds'. Did you mean 'usd'"),
        ("usd = 0.25", "usd = -1", "zero or more"),
        ("usd = 0.25", "usd = 0e-99999", "zero or more"),
        ("blocking = false", 'blocking = "no"', "checks[0], blocking: expected bool, got str 'no'"),
        ("[[guards]]", "[guards]", "[[guards]]"),
        ('"shop.py:order"', '"shop.py:ordr"', "Did you mean 'order'"),
        ('"shop.py:order"', '"order"', "'file.py:name'"),
        ('"shop:refund"', '"shpo.py:refund"', "Did you mean 'shop.py'"),
        ('["get_order"]', '["get_ordr"]', "Did you mean 'get_order'"),
        ('effect = "write"', "", "not an @af.tool"),
        ('effect = "read"', 'effect = "write"', "'write' here, and 'read' in its @af.tool"),
        ("timeout = 2", "approval = true", "True here, and False in its @af.tool"),
        ("approval_timeout = 3600", "approval_timeout = -1", "approval_timeout=-1"),
        ('"KeyError"', '"Exception"', "tools[1] ('pay_back'): raises=Exception"),
        ('id = "prices"', 'id = ""', "dataset's id"),
    ],
)
def test_one_fault_gives_one_problem_with_its_file_place_and_cause(load, before, after, said):
    [problem] = refused(load, "f.toml", TOML.replace(before, after)).problems
    assert problem.message.startswith("f.toml") and said in problem.message


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (JSON.replace('"id": "pay"', '"id": "a", "id": "b"'), "steps[1]: The key 'id' appears twi"),
        (JSON.replace('"frozen",', '"frozen"'), "line 4"),
        ("[]", "one object"),
        (JSON.replace('"attempts": 2', f'"attempts": {2**64}'), "('pay_back'), retry: The value"),
        (JSON.replace("prices.csv", "\\ud800"), "('prices'), location: The value"),
        (JSON.replace("prices.csv", "~\\u0000"), "datasets: '~\\x00' is no path"),
        (JSON.replace("shop.py:order", "~\\u0000.py:order"), "steps[0]: '~\\x00.py:order' names"),
    ],
    ids=[
        "repeated key",
        "syntax",
        "list",
        "huge",
        "surrogate",
        "NUL in a location",
        "NUL in a file",
    ],
)
def test_faults_of_json_are_named(load, text, said):
    assert said in refused(load, "f.json", text).message


def test_faults_of_the_file_and_of_the_flow_are_listed_together(load):
    text = TOML.replace("kind =", "needs = ['pay']\nknd =").replace('["get_order"]', '["x"]')
    codes = [problem.code for problem in refused(load, "f.toml", text).problems]
    assert codes == ["manifest.invalid", "tool.unknown", "step.cycle"]


@pytest.mark.parametrize(
    "use",
    [
        "refund(1)",
        "[refund(n) for n in order]",
        "indirect()\ndef indirect(): refund(1)",
        "alias(1)\nalias = refund",
        "shop.refund(1)\nimport shop",
        "TABLE['r'](1)\nTABLE = {'r': refund}",
    ],
)
def test_a_step_that_could_call_a_plain_tool_directly_is_refused(load, use):
    refusal = refused(load, "f.toml", TOML, SHOP.replace("order.refund", use))
    assert refusal.code == "tool.invalid" and "ctx.call('pay_back'" in refusal.message


def test_a_module_is_refused_if_another_flow_has_taken_its_name(load, write):
    load_flow(
        write(
            "other/shop.py", "import affidavit as af\nf = af.Flow('f')\nf.step(lambda: 1, id='s')"
        )
    )
    refusal = refused(load, "f.toml", TOML, SHOP)
    assert refusal.code == "flow.invalid" and "are both the module 'shop'" in refusal.message
