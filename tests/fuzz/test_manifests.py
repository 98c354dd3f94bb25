import json
import sys
import tomllib
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import affidavit as af
from affidavit.contracts.values.strict_json import LONGEST_NUMBER
from affidavit.flows.documents import read_table
from affidavit.flows.manifests import read_policy
from tests.fuzz.documents import costly, noise, reshaped, retyped

MODULE = """
import affidavit as af

class Declined(Exception): ...

@af.tool(effect="read", timeout=2)
def look(card: str) -> int: ...

def pay(cents: int) -> str: ...
def large(cents): return cents > 5
def price(card: str) -> int: return look(card)
def payment(price: int) -> str: ...
def small(price: int): return True
def once(call, calls): return not calls
"""
TOML = """
name = "refund"
version = "1"
state = "frozen"
tenant = "default"
python = ">=3.11"
packages = ["attrs>=1"]
budget = { seconds = 1.5, usd = 0.25, calls = 9, on_exhaustion = "wait" }
policy = { required_checks = ["small"], arbitration = "quorum", quorum = 1, coverage = 0.5 }
determinism = { level = "bounded", clock = 3 }
envelope = { may_differ = ["price.a"], tolerances = { price = "5%" }, samples = 2 }
visibility = { card = "secret" }
datasets = [{ id = "d", version = "1", hash = "00", location = "fuzzed_shop.py" }]
checks = [{ function = "fuzzed_shop.py:small", blocking = false, tools = ["look"] }]
guards = [{ function = "fuzzed_shop.py:once", tools = ["pay"] }]

[[tools]]
function = "fuzzed_shop.py:look"
timeout = 2

[[tools]]
function = "fuzzed_shop:pay"
effect = "write"
approval = "fuzzed_shop.py:large"
reserve = { usd = 1, tokens = 0 }
raises = ["KeyError", "fuzzed_shop.py:Declined"]
unrecorded = []
retry = { attempts = 2, backoff_seconds = 0.5 }
remote = { cpus = 2, resources = { disk = 1 } }

[[steps]]
function = "fuzzed_shop.py:price"
tools = ["look"]
kind = "retrieval"
visibility = "flow"

[[steps]]
id = "paid"
function = "fuzzed_shop.py:payment"
tools = ["pay"]
needs = ["price"]
role = "clerk"
retry = 2
"""
VALID = tomllib.loads(TOML)
WORDS = (
    *("cost", "identity", "reconcile", "idempotent", "deterministic", "effects", "print", "cents"),
    *(f"fuzzed_shop.py:{name}" for name in ("af", "af.Flow", "pay.__call__", "__class__", "")),
    *("builtins:int", "builtins:print", "\0.py:x", "x" * 300 + ".py:x", "~\0.py:x", "/.py:x"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    (folder / "fuzzed_shop.py").write_text(MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        yield folder
    sys.modules.pop("fuzzed_shop", None)


def planned(path, data):
    """The plan, or `None` after a refusal that names the file."""
    path.write_bytes(data)
    try:
        flow = af.load_flow(path)
    except af.Refusal as refusal:
        assert path.name in refusal.message
        return None
    flow.problems("default", {})
    try:
        program = flow.program()
    except af.Refusal:
        return None
    assert len(program.stored_plan.data) < 10 * len(data) + 5000
    return program.plan


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_toml(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def test_the_manifest_that_is_spoiled_is_sound(folder):
    assert len(planned(folder / "f.toml", TOML.encode()).manifest.steps) == 2


@given(st.sampled_from(["f.toml", "f.json"]), noise)
def test_noise_is_no_manifest(folder, name, data):
    assert planned(folder / name, data) is None


@costly
@given(
    st.tuples(st.just("f.toml"), retyped(TOML))
    | st.tuples(st.just("f.json"), retyped(json.dumps(VALID)))
)
def test_a_slip_in_the_text_is_refused_or_read_as_written(folder, case):
    name, data = case
    if plan := planned(folder / name, data):
        loads = tomllib.loads if name == "f.toml" else json.loads
        written = loads(data.decode("utf-8-sig"), parse_float=Decimal)
        usd = written.get("budget", {}).get("usd")
        assert getattr(plan.manifest.budget, "usd", None) == (usd and Decimal(usd))
        assert len(plan.manifest.steps) == len(written["steps"])


@costly
@given(reshaped(VALID, words=WORDS))
def test_any_shape_is_refused_or_gives_one_plan_in_json_and_toml(folder, manifest):
    plan = planned(folder / "f.json", json.dumps(manifest).encode())
    text = "".join(f"{as_toml(key)} = {as_toml(value)}\n" for key, value in manifest.items())
    try:
        data = text.encode()
        tomllib.loads(text)
    except ValueError:  # TOML has no null, and no lone surrogate.
        return
    assert planned(folder / "f.toml", data) == plan


@given(reshaped(VALID["policy"], {"policy": VALID["policy"]}, words=WORDS))
def test_any_policy_file_is_refused_or_read_as_written(folder, written):
    (folder / "p.json").write_text(json.dumps(written))
    try:
        policy = read_policy(str(folder / "p.json"), af.Limits())
    except af.Refusal as refusal:
        assert "p.json" in refusal.message
    else:
        assert policy.coverage == written.get("policy", written).get("coverage", 0)


DIGITS, DOTS = "7" * (LONGEST_NUMBER + 1), ".a" * 300
INSIDE = st.lists(st.sampled_from([DIGITS, DOTS, *"\"'\\#\n =", '\\"', "\\\\"]), max_size=6)
QUOTED = st.builds(
    lambda quote, inside: quote + "".join(inside) + quote,
    st.sampled_from(['"', "'", '"""', "'''"]),
    INSIDE,
)


@given(st.lists(QUOTED, max_size=3), INSIDE, st.sampled_from([f"n = {DIGITS}", f"n{DOTS} = 1"]))
@example([f"'''\na{DOTS}'''", f'",a{DOTS}"'], [",a", DOTS], f"n{DOTS} = 1")
@example(['"""a""""', f'"{DIGITS}"'], [], f"n = {DIGITS}")
def test_toml_strings_hold_anything_and_hide_no_excess_after_them(folder, strings, note, excess):
    comment = "".join(note).replace("\n", "")
    text = "".join(f"k{n} = {string} #{comment}\n" for n, string in enumerate(strings))
    try:
        expected = tomllib.loads(text)
    except ValueError:
        return
    path = folder / "strings.toml"
    path.write_text(text)
    if len(expected) == len(strings):
        assert read_table(path, af.Limits(), "input.invalid", example="") == expected
    path.write_text(text + excess)
    with pytest.raises(
        af.Refusal, match=rf"n: .*digits|line {len(text.splitlines()) + 1}: .*deeply"
    ):
        read_table(path, af.Limits(), "input.invalid", example="")
