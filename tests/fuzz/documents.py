"""Ways to spoil a JSON or TOML document, in its text or in its structure."""

import copy

from hypothesis import settings
from hypothesis import strategies as st

costly = settings(max_examples=max(1, settings().max_examples // 4))

TOKENS = [
    *"{}[]\",:=.#'\\\n\r\t\0 \ufeff\u0301",
    *('"""', "'''", "[[", "]]", "\\ud800", "\\u0000", "null", "true", "NaN", "inf", "-", "0x", "_"),
    *("1e999", "1e-" + "9" * 30, "9" * 400, "9" * 5000, "[" * 300, ".a" * 300),
    *("1979-05-27", "07:32:00", "T23:59:60Z"),
]
AWKWARD = [
    *("", " ", "a/b", "~", "~\0", "\0", "\ud800", "x" * 300, "e\u0301", "$int", "**a", "{", "[]"),
    *("sha256:" + "0" * 64, "check:x", "map:0", "1e400", "0e-99999999", "NaN", "-1", "²"),
    *(-1, 0, 2**53, 2**63, 2**64, 10**400, 1e308, -0.0, 0.5),
]


def parts(value):
    """Every value in a document, and every key."""
    yield value
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts(item)


def values(*examples, words=()):
    """Any JSON, mostly made of pieces of the examples so that it gets past the first checks."""
    pieces = [*(part for example in examples for part in parts(example)), *words]
    known = sorted({piece for piece in pieces if isinstance(piece, str)})
    keys = st.sampled_from(known) | st.sampled_from(AWKWARD[:13])
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
    leaves = st.one_of(keys, st.sampled_from(pieces), st.sampled_from(AWKWARD), scalars)
    trees = st.lists(leaves, max_size=3) | st.dictionaries(keys, leaves, max_size=3)
    return keys, st.one_of(leaves, leaves, trees)


def reshaped(*examples, words=()):
    """One of the examples with a few members replaced, removed, renamed, repeated or added."""
    keys, anything = values(*examples, words=words)

    @st.composite
    def strategy(draw):
        document = copy.deepcopy(draw(st.sampled_from(examples)))
        for _ in range(draw(st.integers(1, 3))):
            holders = [part for part in parts(document) if isinstance(part, dict | list)]
            holder = holders[draw(st.integers(0, len(holders) - 1))]
            members = list(holder) if isinstance(holder, dict) else range(len(holder))
            change = draw(st.sampled_from(["replace", "add", "remove", "repeat", "move"]))
            member = draw(st.sampled_from(members)) if members else None
            if change == "replace" and members:
                holder[member] = copy.deepcopy(draw(anything))
                continue
            if change == "add" or not members:
                value = draw(anything)
            else:
                value = holder[member] if change == "repeat" else holder.pop(member)
            if change != "remove" and isinstance(holder, dict):
                holder[draw(keys)] = copy.deepcopy(value)
            elif change != "remove":
                holder.insert(draw(st.integers(0, len(holder))), copy.deepcopy(value))
        return document

    return strategy()


@st.composite
def retyped(draw, text):
    """The bytes of `text`, with a few stretches cut or overwritten."""
    data = text.encode()
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        inserted = draw(st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=3))
        data = data[:start] + inserted + data[start + draw(st.integers(0, 6)) :]
    return data


noise = st.binary(max_size=60) | st.lists(st.sampled_from([*TOKENS, "a", "1"]), max_size=20).map(
    lambda tokens: "".join(tokens).encode()
)

TYPED = [
    *(text for text in (*TOKENS, *AWKWARD) if isinstance(text, str)),
    *("0", "1", "+5", "007", "1.50", "1,5", "$5", "1_000", "1e3", "٣", " 5 ", "-0", "9" * 19),
    *("yes", "None", '"a"', '"\\udc80"', "[1]", '{"a": 1}', '{"$a": [{}]}', "a=b", "=", "a=1=2"),
    *("2025-01-31", "2025-02-30", "2025-01-31T09:00Z", "2025-01-31 09:00+23:59", "09:00", "7d"),
    *("0001-01-01", "0001-01-01T00:00+05:00", "9999-12-31T23:59:59-05:00", "9999-12-31T23:59:59"),
    *("%", "_%", "\\", "*", "../x", "a~b", "a:b", "label:", "last", "\udc80", "\x1b[2J", "[/b]"),
    *("<b>", "x" * 256, "x" * 257, "\U0001f600" * 256, "\u00a0", "a\u202eb"),
]
typed = st.one_of(
    st.sampled_from(TYPED),
    st.sampled_from(TYPED),
    st.text(max_size=8),
    st.lists(st.sampled_from(TYPED), min_size=2, max_size=3).map("".join),
)
"""What a person, a shell or a program that quotes badly might put in one field."""
