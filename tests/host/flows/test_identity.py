import ast
import importlib
import os
import subprocess
import sys

import pytest
from attrs import evolve

from affidavit.contracts.plans.changes import environment_changes, plan_changes
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.plans.plan import policy_fingerprint
from affidavit.flows.loader import load_flow
from affidavit.flows.sources import source_digest, syntax_digest

IMPORTS = """
from dataclasses import dataclass
from affidavit.contracts.budgets import Budget, Cost
from affidavit.contracts.plans.manifest import Dataset, Policy
from affidavit.flows.flow import Flow
from affidavit.flows.tools import tool
"""
HEAD = """
data = Dataset("d", version="1", hash="aa", location="here")
flow = Flow("f", budget=Budget(usd="0.50"), datasets=[data], policy=Policy())

@dataclass
class Order:
    cents: int

@tool(effect="write", approval=lambda cents: cents > 5, cost=Cost(usd="1"))
def refund(cents): return "done"
"""
ORDER = """
@flow.step
def order(n=1) -> Order:
    '''Find the
    order.'''
    return Order(n + 2)
"""
REST = """
@flow.step(tools=[refund])
def payment(order): return refund(order.cents)

@flow.check
def small(order): return order.cents < 9

@flow.guard(tools=[refund])
def once(call, calls): return not calls
"""
FLOW = IMPORTS + HEAD + ORDER + REST


@pytest.fixture
def plan(write):
    return lambda text, name="flow.py": load_flow(write(name, text)).program().plan


@pytest.mark.parametrize(
    "text",
    [
        FLOW.replace("Order(n + 2)", "Order(  # why\n\n (n+0x2),\n)"),
        FLOW.replace('"done"', "'do' 'ne'").replace("the\n    order", "the\n        order"),
        FLOW.replace("@flow.step\n", "@flow.step(id='order')\n@(lambda f: f)\n"),
        FLOW.replace('"here"', '"there"').replace('"aa"', '"sha256:AA"').replace("0.50", "0.5"),
        IMPORTS + HEAD + REST + ORDER,
    ],
    ids=["comments", "spelling", "decorators", "equal values", "order"],
)
def test_what_is_not_behaviour_leaves_the_plan_as_it_is(plan, text):
    old, new = plan(FLOW), plan(text, "elsewhere/other.py")
    assert (new.fingerprint, plan_changes(old, new)) == (old.fingerprint, [])


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("n + 2", "n + 3", "step 'order': source changed"),
        ("n + 2", "n + 2.0", "step 'order': source changed"),
        ("n=1", "n=2", "step 'order': source changed"),
        ('"done"', '"sent"', "step 'payment': tool 'refund': source changed"),
        ("> 5", "> 6", "step 'payment': tool 'refund': source changed"),
        ('usd="1"', 'usd="2"', "step 'payment': tool 'refund': cost.usd: 1 -> 2"),
        ('"write"', '"read"', "step 'payment': tool 'refund': effect: write -> read"),
        ("< 9", "< 8", "check 'small': source changed"),
        ("not calls", "calls", "guard 'once': source changed"),
        ("0.50", "1.00", "budget.usd: 0.50 -> 1.00"),
        ('budget=Budget(usd="0.50"), ', "", "budget.usd: 0.50 -> none"),
        ('"aa"', '"bb"', "dataset 'd': hash: aa -> bb"),
        ("Policy()", "Policy(checked_steps='order')", "policy.checked_steps: [] -> [order]"),
        ("@flow.check\n", "", "check 'small': removed"),
        ("check\n", "check(blocking=False)\n", "check 'small': blocking: true -> false"),
    ],
)
def test_a_change_of_plan_changes_the_fingerprint_and_is_named(plan, before, after, change):
    old, new = plan(FLOW), plan(FLOW.replace(before, after))
    assert new.fingerprint != old.fingerprint
    assert plan_changes(old, new) == [change]


def test_under_a_version_an_edit_is_only_drift(plan):
    versioned = FLOW.replace('Flow("f",', 'Flow("f", version="7",')
    old, new = plan(versioned), plan(versioned.replace("n + 2", "n").replace("> 5", "> 6"))
    assert new.fingerprint == old.fingerprint != plan(versioned.replace('"7"', '"8"')).fingerprint
    assert len(plan_changes(old, new)) == 2


def test_a_change_of_environment_is_named(plan):
    old = plan(FLOW)
    new = evolve(old, environment=evolve(old.environment, python="4.0.0"))
    assert environment_changes(old, new) == [f"python: {old.environment.python} -> 4.0.0"]


def test_a_policys_fingerprint_ignores_order_only():
    one, other = Policy(required_checks=["a", "b"]), Policy(required_checks=["b", "a"])
    assert policy_fingerprint(one) == policy_fingerprint(other)
    assert policy_fingerprint(one) != policy_fingerprint(Policy(checked_steps=["a", "b"]))


LAMBDAS = ["lambda: 1", "lambda: 2", "lambda a=1: a", "lambda a=2: a", "lambda: lambda: 'é'"]
LAMBDAS += ["lambda: None", "lambda a: a if a else [b for b in a]", "lambda a=(lambda: 3): a"]


def digest_of(text):
    [statement] = ast.parse(text).body
    return syntax_digest(getattr(statement, "value", statement))


@pytest.fixture
def imported(write, tmp_path):
    def imported(text):
        write("module.py", text)
        sys.path.insert(0, str(tmp_path))
        return importlib.import_module("module")

    return imported


def test_lambdas_on_one_line_are_told_apart(imported):
    functions = imported(f"functions = [{', '.join(LAMBDAS)}]").functions
    assert list(map(source_digest, functions)) == list(map(digest_of, LAMBDAS))
    assert source_digest(functions[4]()) == digest_of("lambda: 'é'")
    assert source_digest(functions[-1]()) == digest_of("lambda: 3")


def test_an_edit_on_disk_is_never_taken_for_the_code_that_is_loaded(imported, write):
    module = imported("def one(): return 1\ndef two(): return 2")
    assert source_digest(module.one) == digest_of("def one(): return 1")
    write("module.py", "def one(): return 10\ndef two(): return 20")
    assert source_digest(module.two) == digest_of("def two(): return 2")


def test_an_edit_before_the_first_look_is_not_trusted(imported, write):
    module = imported("def one(): return 1")
    write("module.py", "def one(): return 10")
    assert source_digest(module.one) != digest_of("def one(): return 10")


def test_an_edit_that_keeps_size_and_time_is_seen(plan, write):
    stat = os.stat(write("flow.py", FLOW))
    old = load_flow("flow.py").program().plan
    os.utime(write("flow.py", FLOW.replace("n=1", "n=2")), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_flow("flow.py").program().plan.fingerprint != old.fingerprint


def test_without_a_file_the_code_stands_in():
    texts = ["lambda: 1", "\n\nlambda :1 # one", "lambda: 2", "lambda a=1: a", "lambda a=2: a"]
    digests = [source_digest(eval(text)) for text in texts]
    assert digests[0] == digests[1] and len(set(digests)) == 4


def test_a_digest_is_the_same_on_every_version_of_python():
    # Recorded under both 3.11 and 3.13. If it moves, no waiting run can be resumed.
    text = """
async def f(a, /, b: int = 1, *c, d=None, **e) -> "T":
    class K: pass
    def g(): ...
    x = f"{a!r:>{b}} {b=} {a:{b}{d}}{a:} {a:.2f}" "é\\U0001fae8" f"" + u"x"
    match {**e, 1: b"\\0"}:
        case [None, *_] | {"k": K(z=1)}: return [i async for i in a if -1e3j]
"""
    assert digest_of(text) == "b23fc6d607ff436932ab927fa5a7cba7bbcef4d80284378656ff160056fcc96b"


def test_a_script_and_the_loader_give_one_plan_and_origin(write):
    show = "\nif __name__ == '__main__': p = flow.program(); print(p.plan.fingerprint, p.origin)"
    path = write("flow.py", FLOW + show)
    script = subprocess.run([sys.executable, "flow.py"], capture_output=True, text=True, check=True)
    assert script.stdout == f"{load_flow(path).program().plan.fingerprint} {path}:flow\n"
