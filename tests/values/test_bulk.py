"""Large values are handled in slices, with the very result that handling them whole gives."""

import base64
import hashlib
import random
from dataclasses import dataclass

import orjson
import pytest
import rfc8785

import affidavit as af
from affidavit.contracts.secrets.masks import holds_mask
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values import bulk, bulkjson, jsontext
from affidavit.contracts.values.codec import read, write

AWKWARD = ['"', "\\", "\n", "\x01", "é", "€", "😀", "],[", '",', "{", "}", "a", "u", ":"]


@pytest.fixture
def tiny_slices(monkeypatch):
    monkeypatch.setattr(bulk, "LARGE_BYTES", 300)
    for module in (bulk, bulkjson):
        monkeypatch.setattr(module, "SLICE", 48)


def tree_of(draw, depth):
    kind = draw.choice("tnld" if depth else "tn")
    if kind == "t":
        return "".join(draw.choices(AWKWARD, k=draw.choice([0, 3, 400])))
    if kind == "n":
        return draw.choice([None, True, -7, 0.25, 2**53 - 1])
    items = [tree_of(draw, depth - 1) for _ in range(draw.choice([0, 1, 2, 5]))]
    return items if kind == "l" else {f'k"{at}': item for at, item in enumerate(items)}


def test_slices_give_the_same_json_and_the_same_tree(tiny_slices):
    for seed in range(300):
        tree = [tree_of(random.Random(seed), 5), [[[[[[[[[[[1]]]]]]]]]]], list(range(200))]
        data = orjson.dumps(tree)
        assert jsontext.dumps_any_size(tree) == data
        assert orjson.dumps(bulkjson.read(data, orjson.loads)) == data
        assert jsontext.digest(tree) == hashlib.sha256(rfc8785.dumps(tree)).hexdigest()


def test_reading_in_slices_accepts_nothing_that_the_parser_refuses(tiny_slices):
    refused = 0
    for seed in range(1500):
        draw = random.Random(seed)
        data = bytearray(orjson.dumps([tree_of(draw, 3), {"a": [1, 2]}]))
        at = draw.choice([at for at, byte in enumerate(data) if byte in b'[]{},:"'])
        data[at : at + draw.randint(0, 1)] = draw.choice([b"", b",", b" ", b"]", b'"', b"\xe2"])
        try:
            tree = bulkjson.read(bytes(data), orjson.loads)
        except (ValueError, IndexError):
            refused += 1
        else:
            assert tree == orjson.loads(data)
    assert 500 < refused < 1500


@pytest.mark.parametrize("size", [bulk.SLICE - 1, bulk.SLICE, 2 * bulk.SLICE + 1])
def test_bytes_are_stored_as_plain_base64(size):
    value = random.Random(size).randbytes(size)
    assert write(value) == b'{"$bytes":"%b"}' % base64.b64encode(value)
    assert read(write(value)) == value


@pytest.mark.parametrize(
    "secret",
    [
        "AKIA" + "Z7" * 8,
        "sk-" + "aB3" * 10,
        "postgres://app:" + "p" * 600 + "@db",
        "a registered one",
    ],
    ids=["aws", "openai", "url", "registered"],
)
def test_a_secret_is_found_wherever_a_slice_ends(secret):
    redactor = Redactor(secrets={"name": "a registered one"})
    for before in range(bulk.SLICE - 30, bulk.SLICE + 2):
        data, fired = redactor.redact(write(" " * before + secret + " " * 1000))
        assert fired
        assert secret.encode() not in data
        assert holds_mask(data)


@dataclass
class Document:
    body: str


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize(
    "value",
    ["é\n" * 2**21, bytes(range(256)) * 2**14, [{"n": n} for n in range(9000)]],
    ids=["text", "bytes", "rows"],
)
async def test_a_large_value_goes_through_every_part_of_a_run(runtime, value):
    @af.tool(effect="write")
    async def echo(sent):
        return sent

    child, flow = af.Flow("child"), af.Flow("large")
    child.step(lambda given: given, id="same")

    @flow.step(tools=[echo])
    async def passed(given, ctx: af.Context):
        kept = await ctx.artifact(await echo(given))
        return (await ctx.run(child, {"given": kept.payload})).outputs["same"]

    @flow.check
    def unchanged(given, passed: af.Calls) -> bool:
        return passed[0].result == given

    run = await runtime.run(flow, {"given": value})
    assert (run.status, run.outputs["passed"] == value) == ("accepted", True)
    artifact = await runtime.artifact(f"{run.id}~passed")
    assert artifact.content_hash == "sha256:" + hashlib.sha256(write(value)).hexdigest()
    assert (await runtime.replay(run.id, flow)).verdict == "acceptable"


def test_the_size_of_a_typed_value_counts():
    assert bulk.is_large([Document("x" * 2**21)])
    assert not bulk.is_large([Document("x" * 2**10)])
