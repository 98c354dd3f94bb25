from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

import attrs
import pydantic
import pytest

from affidavit import Refusal, schemas
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.schemas import schema, schema_of, schema_problem

T = TypeVar("T")


@schema("invoice", version=3)
@attrs.define
class AttrsInvoice:
    cents: list[int]


@schema("invoice", version=3)
@dataclass
class DataInvoice:
    cents: list[int]


@schema("invoice", version=3)
class ModelInvoice(pydantic.BaseModel):
    cents: list[int]


@dataclass
class Plain:
    n: int


INVOICES = [AttrsInvoice, DataInvoice, ModelInvoice]


@pytest.mark.parametrize("cls", INVOICES)
def test_a_declared_schema_names_its_values_and_lists_of_them(cls):
    assert schema_of(cls(cents=[1])) == ("invoice", 3)
    assert schema_of([cls(cents=[1]), cls(cents=[2])]) == ("list[invoice]", 3)
    assert schema_problem(cls(cents=[1])) is None


def test_other_values_are_named_after_their_type():
    values = [Plain(1), [Plain(1)], [Plain(1), 2], [], {}, "a", None]
    names = ["Plain", "list[Plain]", "list", "list", "dict", "str", "None"]
    assert [schema_of(value) for value in values] == [(name, 1) for name in names]


def test_a_subclass_does_not_pass_for_its_parents_schema():
    @dataclass
    class Longer(DataInvoice):
        note: str = ""

    assert schema_of(Longer([1])) == ("Longer", 1)


def test_a_generic_model_keeps_its_schema_when_given_arguments():
    @schema("box", version=2)
    class Box(pydantic.BaseModel, Generic[T]):
        item: T

    assert schema_of(Box[int](item=1)) == ("box", 2)


@pytest.mark.parametrize("cls", INVOICES)
def test_a_field_spoiled_after_construction_is_found_and_not_quoted(cls):
    invoice = cls(cents=[1])
    invoice.cents.append("hunter2")
    assert schema_problem(invoice).startswith("$.cents")
    assert schema_problem([cls(cents=[]), invoice]).startswith("$[1].cents")
    assert schema_problem({"due": invoice}).startswith("$.due.cents")
    assert schema_problem({"due": [(1, invoice)]}).startswith("$.due[0][1].cents")
    assert "hunter2" not in schema_problem(invoice)


def test_looking_for_typed_values_ends_in_a_cycle_and_in_shared_parts():
    cycle, shared = [], [Plain("1")]
    cycle += [cycle, cycle]
    for _ in range(60):
        shared = [cycle, shared, shared]
    assert schema_problem(cycle) is None
    assert schema_problem(shared).endswith("[1][0].n: expected int, got str")


def test_a_model_built_without_a_required_field_is_found():
    assert schema_problem(ModelInvoice.model_construct()) == "$.cents: it is missing"


def test_a_model_is_held_to_its_own_configuration():
    class Colour(Enum):
        RED = "red"

    @schema("paint")
    class Paint(pydantic.BaseModel, use_enum_values=True):
        colour: Colour

    assert schema_problem(Paint(colour=Colour.RED)) is None


@pytest.mark.parametrize(
    "declare",
    [
        lambda: schema(Plain),
        lambda: schema(""),
        lambda: schema("a", version=0),
        lambda: schema("a", version="2"),
        lambda: schema("a")(type("Bare", (), {})),
    ],
)
def test_a_wrong_declaration_is_refused(declare):
    with pytest.raises(Refusal, match="schema"):
        declare()


FILE = schemas.File("a.py", "0" * 64, 10)
HOLE = schemas.Vulnerability("Injection", "high", "a.py", 3)
CATALOG = {
    "repository_map": schemas.RepositoryMap("shop", "abc", [schemas.Module("a.py", "Pays")]),
    "file_set": schemas.FileSet([FILE]),
    "ui_map": schemas.UIMap([schemas.Screen("/", "Home", leads_to=["/"])]),
    "change_plan": schemas.ChangePlan("Fix", [schemas.Change("1", "Escape it", ["a.py"])]),
    "patch_set": schemas.PatchSet("abc", [schemas.Patch("a.py", "-a\n+b\n")]),
    "test_report": schemas.TestReport("pytest", 0, [schemas.TestCase("t", "passed", 0.5)]),
    "security_review": schemas.SecurityReview(["a.py"], "blocked", [HOLE]),
    "failure_diagnosis": schemas.FailureDiagnosis("Hangs", "A lock", confidence=0.5),
    "verification_bundle": schemas.VerificationBundle(["r~a"], [schemas.Verification("t", True)]),
    "operator_summary": schemas.OperatorSummary("Fixed", done=["Escaped it"]),
    "release_notes": schemas.ReleaseNotes("1.1", [schemas.ReleaseEntry("fixed", "Escapes")]),
    "memory_candidate": schemas.MemoryCandidate("Tests need a database", ["r~a"]),
}


@pytest.mark.parametrize("name", CATALOG)
def test_each_ready_made_schema_is_named_immutable_and_storable(name):
    value = CATALOG[name]
    assert schema_of(value) == (name, 1)
    assert schema_problem(value) is None
    assert {decode(encode(value, type(value)), type(value))} == {value}


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("repository_map", {"modules": []}, "modules is empty"),
        ("repository_map", {"entry_points": 3}, "entry_points doesn't fit"),
        ("file_set", {"files": [FILE, FILE]}, "same path"),
        ("file_set", {"files": [{"path": "a"}]}, "expected File"),
        ("ui_map", {"screens": [schemas.Screen("/", "Home", leads_to=["/x"])]}, "not in the map"),
        ("change_plan", {"changes": [schemas.Change("1", "a", after=["1"])]}, "not before it"),
        ("patch_set", {"base_revision": " "}, "is empty"),
        ("test_report", {"exit_code": "0"}, "expected int"),
        ("security_review", {"verdict": "approved"}, "high or critical"),
        ("security_review", {"verdict": "fine"}, "changes_needed"),
        ("failure_diagnosis", {"confidence": float("nan")}, "from 0 to 1"),
        ("verification_bundle", {"verifications": []}, "is empty"),
        ("operator_summary", {"done": "one thing"}, "must be a list"),
        ("release_notes", {"entries": [schemas.ReleaseEntry("removed", "a", True)]}, "breaking"),
        ("memory_candidate", {"artifact_ids": []}, "is empty"),
    ],
)
def test_a_ready_made_schema_refuses_what_makes_no_sense(name, changes, complaint):
    with pytest.raises(Refusal, match=complaint):
        attrs.evolve(CATALOG[name], **changes)


@pytest.mark.parametrize("path", ["", "/etc/hosts", "../a", "a/../../b", "C:\\a", "..\\a"])
def test_a_patch_stays_inside_its_repository(path):
    with pytest.raises(Refusal, match="relative path"):
        schemas.Patch(path, "+a")


@pytest.mark.parametrize(
    ("exit_code", "outcomes", "passed"),
    [
        (0, ["passed", "skipped"], True),
        (0, ["passed", "failed"], False),
        (0, ["skipped"], False),
        (0, [], False),
        (1, ["passed"], False),
    ],
)
def test_a_test_report_passes_only_if_something_passed_and_nothing_failed(
    exit_code, outcomes, passed
):
    cases = [schemas.TestCase("t", outcome) for outcome in outcomes]
    assert schemas.TestReport("pytest", exit_code, cases).passed is passed
