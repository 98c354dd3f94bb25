"""Values that are large enough to be encoded, redacted and read in a thread."""

import base64
import hashlib
import random
from dataclasses import dataclass

import pytest

import affidavit as af
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import holds_mask
from affidavit.contracts.values.codec import is_large, read, write


@pytest.mark.parametrize("size", [0, 1, 2**20 + 1])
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
def test_a_secret_is_found_in_a_large_text(secret):
    redactor = Redactor(secrets={"name": "a registered one"})
    data, fired = redactor.redact(write(" " * 2**21 + secret + " " * 1000))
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
    assert is_large([Document("x" * 2**21)])
    assert not is_large([Document("x" * 2**10)])
