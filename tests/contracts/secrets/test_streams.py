import random

import pytest

from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rules import RedactionRule
from affidavit.contracts.secrets.streams import WINDOW, WINDOW_PATIENCE, StreamRedactor
from affidavit.contracts.values.codec import decode, encode
from tests.contracts.secrets.planted import OPENAI, PASSWORD, SHAPES

KNOWING = Redactor(secrets={"DB": PASSWORD})
RULED = Redactor([RedactionRule("card", r"\b\d{4}(?: \d{4}){3}\b")], {"DB": PASSWORD})
MASK = "[redacted:openai]"


def cut(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def through(chunks, redactor=KNOWING):
    stream = StreamRedactor(redactor)
    released = [tree for chunk in chunks for tree in stream.feed(encode(chunk))] + stream.close()
    assert len(released) == len(chunks)
    return [decode(tree) for tree in released], stream.fired


def delta(text, index=0):
    return {"id": "chatcmpl-1", "choices": [{"index": index, "delta": {"content": text}}]}


@pytest.mark.parametrize(("name", "before", "key", "after"), [*SHAPES, ("DB", "", PASSWORD, "")])
def test_a_secret_is_masked_wherever_the_chunks_are_cut(name, before, key, after):
    text, expected = (f"Use {before}{part}{after} now." for part in (key, f"[redacted:{name}]"))
    for size in (1, 2, 7, 1000):
        chunks, fired = through(cut(text, size))
        assert ("".join(chunks), fired) == (expected, (name,))
        assert b"".join(through(cut(text.encode(), size))[0]) == expected.encode()


@pytest.mark.parametrize("redactor", [KNOWING, RULED])
def test_a_stream_is_masked_as_its_joined_text_would_be(redactor):
    draw = random.Random(2)
    parts = ["".join(shape[1:]) for shape in SHAPES]
    parts += [PASSWORD, "4111 1111 1111 1111", "task-list", "word " * 70, "http://host:80"]
    for _ in range(40):
        text = "".join(part + draw.choice(" \n,") for part in draw.choices(parts, k=5))
        chunks, fired = through(cut(text, draw.randint(1, 40)), redactor)
        assert ("".join(chunks), fired) == redactor.redact_text(text)


def test_interleaved_choices_are_joined_apart():
    chunks = [delta(part, index) for part in cut(f"a {OPENAI} b", 5) for index in (0, 1)]
    released, _ = through(chunks)
    for index in (0, 1):
        texts = [chunk["choices"][0]["delta"]["content"] for chunk in released[index::2]]
        assert "".join(texts) == f"a {MASK} b"


def test_an_index_that_only_counts_chunks_does_not_part_them():
    chunks = [{"tokens": [{"index": n, "text": part}]} for n, part in enumerate(cut(OPENAI, 5))]
    assert "".join(chunk["tokens"][0]["text"] for chunk in through(chunks)[0]) == MASK


def test_other_events_inside_a_secret_do_not_part_it():
    pings = [{"type": "ping"}] * 100
    chunks = [{"delta": {"text": OPENAI[:15]}}, *pings, {"delta": {"text": OPENAI[15:]}}]
    assert through(chunks)[0] == [{"delta": {"text": MASK}}, *pings, {"delta": {"text": ""}}]


def test_a_secret_in_a_chunks_keys_is_masked():
    assert through([{OPENAI: 1}]) == ([{MASK: 1}], ("openai",))


def test_ordinary_chunks_are_released_at_once_and_unchanged():
    stream = StreamRedactor(KNOWING)
    for text in ["The ", "task-queue ", "", None, "is ", "done."]:
        assert stream.feed(delta(text)) == [delta(text)]
    assert stream.feed(delta(" s")) == []
    assert stream.feed(delta("o.")) == [delta(" s"), delta("o.")]
    assert (stream.close(), stream.fired) == ([], ())


@pytest.mark.parametrize(("redactor", "most"), [(KNOWING, 4), (RULED, WINDOW_PATIENCE)])
def test_a_field_that_comes_once_does_not_hold_up_the_stream(redactor, most):
    stream = StreamRedactor(redactor)
    chunks = [{"model": "opus"}, *[{"text": "Go on. Go."}] * 100]
    held = 0
    for chunk in chunks:
        held += 1 - len(stream.feed(chunk))
        assert held <= most
    assert held == (WINDOW // 10 + 1 if redactor.rules else 0)


def test_a_stream_that_ends_inside_a_registered_secret_masks_what_came():
    chunks, fired = through(cut(f"It is {PASSWORD[:-1]}", 3))
    assert ("".join(chunks), fired) == ("It is [redacted:DB]", ("DB",))
    assert through(["a ", "tr"]) == (["a ", "tr"], ())
