"""A stored error of ours is caught as the same class, wherever that class has moved since.

`format1_errors.jsonl` has what the first release recorded for each of its error classes.
"""

import json
from pathlib import Path

import pytest

import affidavit as af
from affidavit.actors.usercode.errors.classes import is_copy_class, value_class, with_subclasses
from affidavit.actors.usercode.errors.payloads import rebuild_error, record_error
from affidavit.actors.usercode.questions import Question
from affidavit.contracts.class_names import is_ours, stored_as, stored_name
from affidavit.extras import MissingExtra
from affidavit.flows.tools import granted
from affidavit.workers.protocol import WireCodec

RECORDS = {
    "{module}.{type}".format(**json.loads(line)).removeprefix("affidavit."): line
    for line in Path(__file__).with_name("format1_errors.jsonl").read_bytes().splitlines()
}
CORE = {
    "actors.links.WorkerLost": af.WorkerLost,
    "contracts.calls.Denied": af.Denied,
    "contracts.calls.ToolError": af.ToolError,
    "contracts.refusals.Refusal": af.Refusal,
    "extras.MissingExtra": MissingExtra,
}


def _classes_of_integrations():
    from affidavit.integrations.clients.exchange import Declined as HttpDeclined
    from affidavit.integrations.clients.exchange import Failed
    from affidavit.integrations.frameworks.calls import NoAnswer
    from affidavit.integrations.langgraph.tools import Declined as LangGraphDeclined
    from affidavit.integrations.mcp import ServerError
    from affidavit.integrations.pydantic_ai.toolset import Declined as PydanticDeclined

    return {
        "integrations.clients.exchange.Declined": HttpDeclined,
        "integrations.clients.exchange.Failed": Failed,
        "integrations.frameworks.roster.NoAnswer": NoAnswer,
        "integrations.langgraph.tools.Declined": LangGraphDeclined,
        "integrations.mcp.calling.ServerError": ServerError,
        "integrations.pydantic_ai.toolset.Declined": PydanticDeclined,
    }


def _check_old_and_new_records(name, cls):
    copy = rebuild_error(RECORDS[name])
    assert (type(copy), str(copy)) == (cls, "no")
    assert isinstance(rebuild_error(record_error(copy)), cls)


@pytest.mark.parametrize(("name", "cls"), CORE.items(), ids=CORE)
def test_a_format_1_error_is_caught_as_its_class(name, cls):
    _check_old_and_new_records(name, cls)


@pytest.mark.slow
def test_a_format_1_error_of_an_integration_is_caught_as_its_class():
    classes = _classes_of_integrations()
    assert classes.keys() == {name for name in RECORDS if name.startswith("integrations.")}
    for name, cls in classes.items():
        _check_old_and_new_records(name, cls)
    ours = {
        cls
        for cls in with_subclasses(Exception)
        if is_ours(cls.__module__) and not is_copy_class(cls)
    }
    names = list(map(stored_name, ours))
    assert all(names.count(stored_name(cls)) == 1 for cls in (CORE | classes).values())


@pytest.mark.parametrize("name", RECORDS)
def test_a_format_1_error_keeps_its_text_and_a_refusal_its_code_even_if_its_class_is_gone(name):
    fields = json.loads(RECORDS[name])
    for stored in (fields, fields | {"type": "Gone"}):
        copy = rebuild_error(json.dumps(stored).encode())
        assert fields["text"] in str(copy)
        if "code" in fields:
            assert isinstance(copy, af.Refusal)
            assert copy.code == fields["code"]


def test_a_new_record_names_no_module_of_ours():
    class NotToday(af.Denied):
        pass

    error = NotToday("no")
    error.status, error.__cause__ = af.Status.FAILED, MissingExtra("extra.missing", "no")
    fields = json.loads(bytes(record_error(error)))
    del fields["traceback"]  # As Python prints it, and only ever shown.
    assert "affidavit." not in json.dumps(fields)
    copy = rebuild_error(record_error(error))
    assert copy.status is af.Status.FAILED
    assert copy.__cause__.problems == error.__cause__.problems


def test_what_is_sent_to_a_worker_names_no_module_of_ours():
    value = [af.Status.FAILED, af.Cost(tokens=1)]
    packed = WireCodec().pack(value, "input")
    assert "affidavit." not in json.dumps(packed)
    assert WireCodec().unpack(json.loads(json.dumps(packed))) == value


def test_a_pinned_class_is_found_after_a_rename_and_a_move():
    @stored_as("affidavit.integrations.example", "Before")
    class After(Exception):
        pass

    old = json.loads(RECORDS["contracts.calls.ToolError"])
    old |= {"module": "affidavit.integrations.example.tools", "type": "Before"}
    assert type(rebuild_error(json.dumps(old).encode())) is After
    error = After("no")
    error.unstorable = object()  # Its copy is then of a subclass, which must keep the name.
    again = record_error(rebuild_error(record_error(error)))
    assert json.loads(bytes(again))["type"] == "Before"
    assert isinstance(rebuild_error(again), After)


@pytest.mark.parametrize("module", ["__main__", "affidavit_tools"])
def test_a_users_class_with_the_name_of_one_of_ours_stays_the_users(module):
    ours = RECORDS["actors.links.WorkerLost"]
    old = json.dumps(json.loads(ours) | {"module": module}).encode()
    assert not isinstance(rebuild_error(old), af.WorkerLost)
    theirs = type("WorkerLost", (Exception,), {"__module__": module})
    tool = granted(af.tool(effect="read", name="t", raises=theirs)(lambda: None)).tool
    for record in (old, record_error(theirs("no"))):
        copy = rebuild_error(record, tool)
        assert isinstance(copy, theirs)
        assert not isinstance(copy, af.WorkerLost)
    for record in (ours, record_error(af.WorkerLost("no"))):
        assert type(rebuild_error(record, tool)) is af.WorkerLost


def test_a_loaded_class_whose_module_is_no_string_hides_no_other():
    odd = type("Odd", (Exception,), {"__module__": property()})
    assert stored_name(odd)[1] == "Odd"
    assert type(rebuild_error(RECORDS["contracts.calls.Denied"])) is af.Denied
    assert value_class("affidavit", "Question") is Question
