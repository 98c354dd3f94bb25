"""What a step's `except` code finds on its copy of a tool's error."""

import dataclasses
import enum
import errno
import json
import subprocess
import sys
import textwrap
import threading
import urllib.error
import urllib.request

import anyio
import attrs
import httpx
import pydantic
import pytest
import requests
from pydantic_core import PydanticCustomError

import affidavit as af
from affidavit.actors.usercode.errors.payloads import rebuild_error
from tests.actors.usercode.errors import not_kept, raised_by, raising

pytestmark = pytest.mark.anyio


class Reason(enum.Enum):
    FUNDS = 51


@dataclasses.dataclass
class Card:
    last_digits: str
    reason: Reason


@dataclasses.dataclass(slots=True)
class Declined(Exception):
    card: Card
    retry_after: int | None = None


@attrs.frozen
class Frozen(Exception):
    reason: Reason


class Private(Exception):
    __slots__ = ("_code",)

    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__("private")
        self._code = code

    @property
    def code(self):
        return self._code


class Busy(Exception):
    lock = None

    def __init__(self):
        super().__init__()
        self.lock, self._pool, self.tries = threading.Lock(), threading.Lock(), 2

    @property
    def pool(self):
        return self._pool

    def __str__(self):
        return f"locked: {self.lock.locked()}"


ORIGINALS = {
    "dataclass": (Declined(Card("42", Reason.FUNDS)), "card retry_after"),
    "attrs": (Frozen(Reason.FUNDS), "reason"),
    "property": (Private(code=7), "code"),
    "os": (OSError(errno.EXDEV, "Cross", "a", None, "b"), "errno strerror filename filename2"),
    "os without a file": (ConnectionResetError(errno.ECONNRESET, "Reset"), "errno filename"),
    "json": (raised_by(json.loads, "{"), "msg doc pos lineno"),
    "requests' json": (requests.JSONDecodeError("Bad", "{", 1), "msg pos response"),
    "unicode": (raised_by(b"a\xff".decode), "encoding object start end reason"),
    "import": (ModuleNotFoundError("No x", name="x"), "name path msg"),
    "syntax": (raised_by(compile, "1 +", "f.py", "eval"), "lineno offset text"),
    "key": (KeyError(("a", 1)), ""),
    "subprocess": (
        subprocess.CalledProcessError(3, ["ls"], b"o", b"e"),
        "returncode stdout stderr",
    ),
}


@pytest.mark.parametrize("kind", ORIGINALS)
async def test_a_copy_has_the_class_text_and_values_of_the_original(copies, kind):
    original, names = ORIGINALS[kind]
    for copy in await copies(raising(original)):
        assert (type(copy), str(copy)) == (type(original), str(original))
        for name in ("args", *names.split()):
            assert getattr(copy, name) == getattr(original, name)


async def test_an_attribute_that_was_not_kept_says_so_and_hides_the_default(copies):
    for copy in await copies(raising(Busy())):
        assert (isinstance(copy, Busy), str(copy), copy.tries) == (True, "locked: False", 2)
        with not_kept("Busy.lock"):
            _ = copy.lock
        with not_kept("Busy._pool"):
            _ = copy.pool


async def test_a_copy_that_passes_through_another_tool_loses_nothing_more(runtime, flow_of):
    inner = af.tool(effect="read", name="inner")(raising(Busy()))
    outer = af.tool(effect="read", name="outer")(lambda: inner())

    def work():
        with pytest.raises(Busy) as caught:
            outer()
        with not_kept("Busy.lock"):
            _ = caught.value.lock
        return [str(caught.value), caught.value.tries]

    run = await runtime.run(flow_of(work, inner, outer))
    assert run.outputs == {"work": ["locked: False", 2]}


async def test_a_registry_of_subclasses_never_hears_of_a_copy(copies):
    registered = []

    class Base(Exception):
        def __init_subclass__(cls, *, code):
            registered.append(code)

    class Gone(Base, code=410): ...

    error = Gone()
    error.lock = threading.Lock()
    assert all(isinstance(copy, Gone) for copy in await copies(raising(error)))
    assert registered == [410]


async def test_errors_inside_an_error_are_copied_and_a_cycle_is_cut(copies):
    error = urllib.error.URLError(ConnectionRefusedError(errno.ECONNREFUSED, "Refused"))
    error.itself, error.__cause__ = error, KeyError("host")
    error.add_note("a note")
    for copy in await copies(raising(error)):
        assert (copy.reason.errno, copy.__notes__) == (errno.ECONNREFUSED, ["a note"])
        assert repr(copy.__cause__) == "KeyError('host')"
        with not_kept("itself"):
            _ = copy.itself


async def test_a_group_keeps_its_members_nested_as_they_were(copies):
    group = ExceptionGroup("all", [KeyError(1), ExceptionGroup("one", [Frozen(Reason.FUNDS)])])
    for copy in await copies(raising(group)):
        assert repr(copy) == repr(group)


async def test_a_task_group_with_one_failure_gives_that_failure(copies):
    async def fail():
        async with anyio.create_task_group():
            raise KeyError(1)

    assert [repr(copy) for copy in await copies(fail)] == ["KeyError(1)"] * 3


async def test_a_group_with_a_class_of_its_own_stays_one_with_a_single_member(copies):
    class BatchFailed(ExceptionGroup):
        def __new__(cls, errors, batch):
            return super().__new__(cls, "batch", errors)

        def __init__(self, errors, batch):
            self.batch = batch

    for copy in await copies(raising(BatchFailed([KeyError(1)], 7))):
        assert isinstance(copy, BatchFailed)
        assert (copy.batch, repr(copy.exceptions)) == (7, "(KeyError(1),)")


async def test_a_member_of_a_copied_group_does_not_say_that_a_write_did_nothing(runtime, flow_of):
    group = ExceptionGroup("both", [af.ToolError("a"), af.ToolError("b")])
    look = af.tool(effect="read", name="look")(raising(group))

    @af.tool(effect="write")
    def pay():
        try:
            look()
        except ExceptionGroup as copy:
            raise copy.exceptions[0] from None

    run = await runtime.run(flow_of(lambda: pay(), look, pay))
    assert [request.kind for request in run.waiting_on] == ["unknown_outcome"]


def class_for(status):
    class StatusError(Exception):
        code = status

    return StatusError


async def test_classes_of_one_name_are_told_apart_by_their_constants(copies):
    missing, twin, conflict = class_for(404), class_for(404), class_for(409)
    for copy in await copies(raising(missing())):
        assert [isinstance(copy, cls) for cls in (missing, twin, conflict)] == [True, True, False]


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)
    name: str
    email: str
    note: str

    @pydantic.field_validator("name")
    def _named(cls, value):
        raise ValueError("no such name")

    @pydantic.field_validator("email")
    def _addressed(cls, value):
        raise PydanticCustomError("value_error", "not an address: {why}", {"why": "no @"})


async def test_a_validation_error_keeps_its_errors(copies):
    original = raised_by(Order.model_validate_json, '{"count": 0, "name": "", "email": ""}')
    for copy in await copies(raising(original)):
        assert type(copy) is pydantic.ValidationError
        assert (repr(copy.errors()), str(copy)) == (repr(original.errors()), str(original))


@pytest.mark.parametrize(("given", "hidden"), [(threading.Lock(), False), ("a password", True)])
async def test_an_unstorable_or_hidden_input_is_left_out_of_errors(copies, given, hidden):
    adapter = pydantic.TypeAdapter(int, config={"hide_input_in_errors": hidden})
    original = raised_by(adapter.validate_python, given)
    for copy in await copies(raising(original)):
        assert isinstance(copy, pydantic.ValidationError) and str(copy) == str(original)
        assert copy.errors() == [original.errors()[0] | {"input": "<not kept>"}]


PROGRAM = """
    import sys
    import botocore.session
    from botocore.stub import Stubber
    import affidavit as af

    def client():
        return botocore.session.Session().create_client(
            "s3", region_name="eu-west-1", endpoint_url="http://127.0.0.1:9",
            aws_access_key_id="unused", aws_secret_access_key="unused",
        )

    ours, theirs = client(), client()

    @af.tool(effect="read")
    def download():
        with Stubber(ours) as stub:
            stub.add_client_error("get_object", "NoSuchKey", http_status_code=404)
            ours.get_object(Bucket="files", Key="absent")

    @af.tool(effect="read")
    def parse():
        import parser_of_ours
        raise parser_of_ours.Unparsable("line 3")

    flow = af.Flow("errors")

    @flow.step(tools=[download, parse])
    async def work(ctx: af.Context):
        try:
            await ctx.call(download)
        except ours.exceptions.NoSuchBucket:
            print("no bucket")
        except ours.exceptions.NoSuchKey as error:
            print(error.response["Error"]["Code"])
        try:
            await ctx.call(parse)
        except ValueError as error:
            print(type(error).__name__, error, "parser_of_ours" in sys.modules)
        await ctx.ask("Done?")

    async def main():
        async with af.open_runtime("store") as runtime:
            if sys.argv[1] == "run":
                await runtime.run(flow, run_id="r")
            elif sys.argv[1] == "resume":
                await runtime.answer("r", "yes", by="ops")
                print((await runtime.resume("r", flow)).status)
            else:
                print((await runtime.replay("r", flow)).verdict)

    import trio
    trio.run(main)
"""


def test_a_new_process_catches_classes_that_it_has_yet_to_make_and_imports_nothing(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    (tmp_path / "parser_of_ours.py").write_text("class Unparsable(ValueError): ...")
    said = [
        subprocess.check_output([sys.executable, "program.py", command], cwd=tmp_path, text=True)
        for command in ("run", "resume", "replay")
    ]
    assert said == [
        "NoSuchKey\nUnparsable line 3 True\n",
        "NoSuchKey\nUnparsable line 3 False\naccepted\n",
        "NoSuchKey\nUnparsable line 3 False\nacceptable\n",
    ]


FORMAT_1 = [
    (
        rb"""{"message":"FileNotFoundError: [Errno 2] No such file: 'a.txt'","traceback":"""
        rb""""FileNotFoundError: [Errno 2] No such file: 'a.txt'\n","module":"builtins","type":"""
        rb""""FileNotFoundError","text":"[Errno 2] No such file: 'a.txt'","args":{"$tuple":"""
        rb"""[2,"No such file","a.txt",null,null]},"state":{}}""",
        FileNotFoundError,
        {"args": (2, "No such file"), "errno": 2, "filename": "a.txt"},
    ),
    (
        rb"""{"message":"Denied: no","traceback":"affidavit.contracts.calls.Denied: no\n","""
        rb""""module":"affidavit.contracts.calls","type":"Denied","text":"no","args":"""
        rb"""{"$tuple":["no"]},"state":{"tool":["pay"],"by":["ops"]}}""",
        af.Denied,
        {"args": ("no",), "tool": "pay", "by": "ops"},
    ),
    (
        rb"""{"message":"masked","traceback":"affidavit.contracts.refusals.Refusal: masked\n","""
        rb""""module":"affidavit.contracts.refusals","type":"Refusal","text":"masked","args":"""
        rb"""{"$tuple":["masked"]},"state":{"code":["call.masked"],"message":["masked"]},"""
        rb""""code":"call.masked"}""",
        af.Refusal,
        {"code": "call.masked", "message": "masked"},
    ),
    (
        rb"""{"message":"HTTPStatusError: 404","traceback":"httpx.HTTPStatusError: 404\n","""
        rb""""module":"httpx","type":"HTTPStatusError","text":"404","args":{"$tuple":["404"]},"""
        rb""""state":{}}""",
        httpx.HTTPStatusError,
        {"args": ("404",)},
    ),
    (
        rb"""{"message":"ExceptionGroup: two (2 sub-exceptions)","traceback":"  | """
        rb"""ExceptionGroup: two (2 sub-exceptions)\n  +-+---------------- 1 ----------------\n"""
        rb"""    | KeyError: 1\n    +---------------- 2 ----------------\n    | KeyError: 2\n"""
        rb"""    +------------------------------------\n","module":"builtins","type":"""
        rb""""ExceptionGroup","text":"two (2 sub-exceptions)","args":null,"state":{}}""",
        af.ToolError,
        {"args": ("ExceptionGroup: two (2 sub-exceptions)",)},
    ),
]


@pytest.mark.parametrize(("stored", "cls", "values"), FORMAT_1, ids=range(len(FORMAT_1)))
def test_an_error_stored_in_format_1_gives_what_it_gave_then(stored, cls, values):
    copy = rebuild_error(stored)
    assert (type(copy), {name: getattr(copy, name) for name in values}) == (cls, values)
