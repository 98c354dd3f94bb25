"""Classes of the standard library, pydantic and numpy, as steps and tools pass them."""

import enum
import operator
import re
import subprocess
import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Interface, ip_network

import numpy as np
import pydantic
import pytest
from numpy.typing import NDArray

import affidavit as af
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import decode, decode_plain, encode, read, readable, write
from affidavit.contracts.values.difference import first_difference

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


@dataclass(frozen=True)
class Line:
    cents: int


class Site(pydantic.BaseModel):
    home: pydantic.HttpUrl
    database: pydantic.PostgresDsn = pydantic.PostgresDsn("postgres://a:1,b:2/app")
    address: pydantic.IPvAnyAddress
    quota: pydantic.ByteSize
    filter: re.Pattern


class Bare(pydantic.BaseModel, url_preserve_empty_path=True):
    home: pydantic.AnyUrl


class Order(pydantic.BaseModel):
    class Status(enum.Enum):
        OPEN = "open"

    status: Status


class Payment(pydantic.BaseModel):
    class Status(enum.Enum):
        OPEN = "open"

    status: Status


VALUES = [
    (Site(home="https://é.example/a b?c", address="::1", quota="2KiB", filter="(?i)a+"), Site),
    (Bare(home="https://example.com"), Bare),
    (pydantic.NameEmail("Ann, Jr", "ann@example.com"), pydantic.NameEmail),
    ({IPv4Address("10.0.0.1"): {ip_network("10.0.0.0/8")}, 1: IPv6Interface("::1/64")}, dict),
    (defaultdict(list, {2: [Line(1)], 1: []}), defaultdict[int, list[Line]]),
    (defaultdict(Counter, a=Counter("abb")), dict),
    (Counter({Line(1): -2}), Counter[Line]),
    (deque([1, (2,)], maxlen=3), deque),
    ([Fraction(1, 3), complex(1, -0.0)], list),
    ([Order(status="open"), Payment(status="open")], list[Order | Payment]),
    (np.float32(0.1), float),
    (np.int64(2**60), int),
    (np.True_, bool),
    ([np.float64(1), np.str_("a"), np.datetime64("2024-01-01"), np.timedelta64(3, "ns")], list),
    (np.array([[0.1, np.nan], [-0.0, np.inf]], "float32").T, NDArray[np.float32]),
    ([np.zeros((2, 0, 3), "uint8"), np.array(7, ">i2"), np.array([1j], "complex64")], list),
    ([np.array(["a", "bcd"]), np.array([b"a"]), np.array(["NaT", "2024-01-01"], "M8[ns]")], list),
    (np.fromiter([[1], None, "a"], object), np.ndarray),
]


@pytest.mark.parametrize(("value", "annotation"), VALUES, ids=range(len(VALUES)))
async def test_a_value_comes_back_the_same_from_a_write_a_resume_and_a_replay(
    runtime, value, annotation
):
    seen = []

    @af.tool(effect="write")
    async def echo(given: annotation) -> annotation:
        seen.append(given)
        return given

    flow = af.Flow("echo")

    @flow.step(tools=[echo])
    async def work(given: annotation, ctx: af.Context) -> annotation:
        back = await echo(given)
        await ctx.ask("Go on?")
        return back

    run = await runtime.run(flow, {"given": value})
    await runtime.answer(run.id, "yes", by="ops")
    run = await runtime.resume(run.id, flow)
    assert run.status == "accepted", run.reason
    for back in (*seen, run.outputs["work"]):
        assert (type(back), repr(back)) == (type(value), repr(value))
    assert (len(seen), (await runtime.replay(run.id, flow)).differences) == (1, ())


async def test_a_dry_run_makes_up_a_model_with_a_url(runtime):
    class Ticket(pydantic.BaseModel):
        link: pydantic.HttpUrl

    @af.tool(effect="write")
    async def open_ticket() -> Ticket: ...

    async def work():
        return (await open_ticket()).link.host

    flow = af.Flow("ticket")
    flow.step(work, tools=[open_ticket])
    assert (await runtime.run(flow, mode="dry-run")).outputs == {"work": "example.com"}


def test_a_reader_with_no_annotations_gets_plain_data():
    value = [pydantic.HttpUrl("https://a.example/"), Counter("a"), np.eye(2, dtype=int), np.True_]
    value.append(pydantic.SecretStr("hunter2"))
    plain = ["https://a.example/", {"a": 1}, [[1, 0], [0, 1]], True, "[redacted:secret-field]"]
    assert decode_plain(encode(value)) == readable(value) == plain


@pytest.mark.parametrize("given", [pydantic.SecretStr("hunter2"), pydantic.SecretBytes(b"hunter2")])
def test_a_secret_whose_value_was_not_kept_is_never_said_to_differ_from_another(given):
    copy = read(write(given))
    for one, other in (copy, given), (given, copy), (copy, read(write(given))):
        for compare in operator.eq, operator.ne:
            with pytest.raises(af.Refusal, match="kept out of the record"):
                compare(one, other)
    assert copy not in (None, "hunter2")


def test_a_difference_is_found_inside_an_array_or_in_its_dtype():
    one = encode(np.array([[1, 2]]))
    assert first_difference(one, encode(np.array([[1, 3]]))) == ("$[0][1]", 2, 3)
    assert first_difference(one, encode(np.array([[1, 2]], "int8")))[0] == "$"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.zeros(1, [("a", "i4")]), "dtype"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (np.broadcast_to(0, (10**6, 10**6)), "more than"),
        ({pydantic.SecretStr("hunter2")}, "holds a secret"),
        ({(pydantic.SecretStr("hunter2"),): 1}, "holds a secret"),
    ],
    ids=["structured", "masked", "huge", "member", "key"],
)
def test_what_would_not_come_back_the_same_is_refused(value, cause):
    with pytest.raises(af.Refusal, match=cause):
        encode(value)


def test_a_mask_is_whole_in_an_array_and_makes_an_address_text():
    redactor = Redactor([af.RedactionRule("ip", r"10\.0\.0\.1")])
    array, address = read(
        redactor.redact(write([np.array(["10.0.0.1"]), IPv4Address("10.0.0.1")]))[0]
    )
    assert [*array, address] == ["[redacted:ip]"] * 2


@pytest.mark.parametrize(
    "body",
    [
        {"class": "os.system", "value": "true"},
        {"class": "collections.defaultdict", "value": {}, "details": "exit"},
        {"class": "ipaddress.IPv4Address", "value": 1},
        {"class": "numpy.ndarray", "value": [1], "details": {"dtype": "<i8", "shape": [2]}},
        {"class": "numpy.generic", "value": 1},
    ],
)
def test_a_damaged_form_is_refused(body):
    with pytest.raises(af.Refusal) as refused:
        decode({"$library": body})
    assert refused.value.code == "value.malformed"


def test_numpy_is_never_imported_to_rebuild_an_array():
    program = f"""
import sys, affidavit as af
from affidavit.contracts.values.codec import read
try:
    read({write(np.eye(1))!r})
except af.Refusal as refusal:
    print(refusal.code, "numpy" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "value.unrebuildable False\n", done.stderr


def test_classes_of_one_name_are_stored_by_the_shortest_names_that_differ():
    ours, theirs = (enum.Enum("Status", "OPEN", module=f"app.{m}") for m in ("ours", "theirs"))
    members = [Order.Status.OPEN, ours.OPEN, theirs.OPEN]
    trees = encode(members, Order | ours | theirs)
    names = [tree["$enum"]["class"] for tree in trees]
    assert names == ["Order.Status", "ours.Status", "theirs.Status"]
    assert decode(trees, Order | ours | theirs) == members
    assert encode(Order.Status.OPEN, Order)["$enum"]["class"] == "Status"


async def test_the_annotations_of_args_and_kwargs_apply_to_each_value(runtime):
    @af.tool(effect="write", identity=lambda lines: lines)
    async def total(*lines: Line, **orders: Order) -> int:
        return sum(line.cents for line in lines) * (orders["a"].status is Order.Status.OPEN)

    async def work():
        return await total(Line(1), Line(2), a=Order(status="open"))

    flow = af.Flow("sum")
    flow.step(work, tools=[total])
    assert (await runtime.run(flow)).outputs == {"work": 3}
