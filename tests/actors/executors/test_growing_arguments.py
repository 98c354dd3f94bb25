"""Arguments that go on from an earlier call's cost less, and come out just as they would alone."""

import inspect
import weakref
from collections import OrderedDict
from decimal import Decimal
from enum import StrEnum
from unittest.mock import ANY

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import affidavit as af
from affidavit.actors.executors.arguments import bind
from affidavit.actors.executors.binder import binder_of
from affidavit.actors.executors.call_site import current_site
from affidavit.actors.executors.step_api import Step
from affidavit.actors.executors.vault import Vault
from affidavit.contracts.limits import Limits
from affidavit.contracts.secrets.editions import LATEST_EDITION
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values import heads
from affidavit.flows.tools import granted

KEY = "sk-" + "a1B2" * 8
LATE = "a-value-learned-late"
RULE = af.RedactionRule("ticket", r"^T-\d+$")


def declared(effect="model", **options):
    async def talk(before, transcript, after=None, **rest): ...

    return granted(af.tool(effect=effect, **options)(talk)).tool


TOOLS = [
    *map(declared, ("model", "read", "write")),
    declared(identity=lambda transcript, before: {"of": transcript, "by": before}),
    declared(identity=lambda transcript: transcript),
    declared(identity=lambda before: before),
]


def vault_of(*rules):
    return Vault({"late": LATE}.get, Redactor(rules), ())


def bound(tool, args, vault, kept, limits=Limits(), /, **kwargs):  # noqa: B008
    with pytest.raises(StopIteration) as stop:
        bind(tool, args, kwargs, limits, vault, LATEST_EDITION, kept).send(None)
    return stop.value.value


def outcome(*args, **kwargs):
    try:
        call = bound(*args, **kwargs)
    except af.Refusal as refusal:
        return refusal.code, str(refusal)
    sent, recorded = call.values({"late": LATE}), call.values()
    seen = call.arguments, call.arguments.redactions, call.digest, call.secrets
    shown = repr(sent), repr(recorded)
    spoil(sent)
    return seen, shown


def spoil(value):
    """What a tool does to its copy must reach no later call."""
    if type(value) in (dict, list):
        for part in list(value.values() if type(value) is dict else value):
            spoil(part)
        value.clear()


def messages(count):
    return [{"role": "user", "content": f"{n} " + "word " * 200, "n": 1} for n in range(count)]


class Role(StrEnum):
    USER = "user"


class Unequal:
    def __eq__(self, other):
        raise ValueError("ambiguous")

    def __repr__(self):
        return "Unequal()"


ORDINARY = st.sampled_from(["hi", 'é\n"', "~", "~~", 1, True, None, 0.5, 1e-7, "x" * 300])
HIDDEN = st.sampled_from([KEY, KEY[:9], KEY[9:], LATE, "T-1", "[redacted:openai]", "Basic x=1"])
TAGGED = st.sampled_from(
    [1.0, (1,), KEY.encode(), 2**60, "\ud800", af.Secret("late"), pydantic.SecretStr("p"), object()]
)
NAMES = st.sampled_from(["a", "b", "é", "\U0001f600", "\uffff", "$ref", "authorization", KEY])
VALUES = st.recursive(
    st.one_of(*[ORDINARY.map(lambda v: v) for _ in range(6)], HIDDEN, TAGGED),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
MOVES = st.lists(
    st.tuples(
        st.sampled_from([*["append"] * 6, "set", "drop", "before", "beside", "learn"]),
        st.integers(0, 50),
        VALUES,
    ),
    min_size=4,
    max_size=20,
)


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(TOOLS), st.booleans(), st.none() | NAMES, st.just("hi") | HIDDEN, MOVES)
def test_a_call_is_bound_alike_whatever_came_before_it(tool, has_rule, inside, first, moves):
    vault, kept = vault_of(*[RULE] * has_rule), []
    transcript, before, beside = [first, *messages(6)], 0, {}
    for move, number, value in moves:
        match move:
            case "append":
                transcript += [value, {"content": value}, {"content": "more"}][number % 3 :]
            case "set":
                transcript[number % len(transcript)] = value
            case "drop" if len(transcript) > 1:
                del transcript[number % len(transcript)]
            case "before":
                before = value
            case "beside":
                beside = {("z", "A", 7)[number % 3]: value}
            case "learn":
                vault.learn(["late"])
        args = before, transcript if inside is None else {**beside, inside: transcript}
        assert outcome(tool, args, vault, kept) == outcome(tool, args, vault, [])


def shared_without_end():
    value = []
    for _ in range(80):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "change",
    [
        lambda first: first.update(n=True),
        lambda first: first.update(n=1.0),
        lambda first: first.update(n=Decimal(1)),
        lambda first: first.update(n=ANY),
        lambda first: first.update(n=Unequal()),
        lambda first: first.update(role=Role.USER),
        lambda first: first.update(role=first.pop("role")),
        lambda first: first.update(content=KEY),
        lambda first: OrderedDict(first),
    ],
)
def test_an_earlier_item_that_was_changed_is_seen_even_if_it_is_equal(change):
    tool, vault, kept, transcript = TOOLS[0], vault_of(), [], messages(10)
    unchanged = outcome(tool, (0, transcript), vault, kept)
    transcript[0] = change(transcript[0]) or transcript[0]
    changed = outcome(tool, (0, transcript), vault, kept)
    assert changed == outcome(tool, (0, transcript), vault, []) != unchanged


def test_an_earlier_item_that_has_become_endless_is_not_copied():
    vault, kept, transcript = vault_of(), [], messages(10)
    bound(TOOLS[0], (0, transcript), vault, kept)
    transcript[0]["n"] = shared_without_end()
    assert kept[0].given.cut({"transcript": transcript}) is None


def test_a_secret_that_this_very_call_names_is_masked_in_the_earlier_items():
    vault, kept, transcript = vault_of(), [], [LATE, *messages(10)]
    assert LATE.encode() in bound(TOOLS[0], (0, transcript), vault, kept).arguments.data
    call = bound(TOOLS[0], (af.Secret("late"), transcript), vault, kept)
    assert LATE.encode() not in call.arguments.data


def test_the_limit_on_a_payload_counts_the_earlier_items():
    vault, kept, limits = vault_of(), [], Limits(max_payload_bytes=20_000)
    results = [outcome(TOOLS[0], (0, messages(n)), vault, kept, limits) for n in range(25)]
    assert results == [outcome(TOOLS[0], (0, messages(n)), vault, [], limits) for n in range(25)]
    assert results[-1][0] == "value.limit"


@pytest.mark.parametrize("first", ["hello", KEY])
@pytest.mark.parametrize("rules", [(), (RULE,)])
def test_only_the_last_items_of_each_conversation_are_searched(monkeypatch, first, rules):
    vault, kept, searched, redact = vault_of(*rules), [], [], Redactor.redact
    monkeypatch.setattr(
        Redactor, "redact", lambda self, data: searched.append(len(data)) or redact(self, data)
    )
    for count in range(1, 60):
        for speaker in "abc":
            body = {"tools": list(range(9)), "messages": [first, speaker, *messages(count)]}
            bound(TOOLS[0], (count, None), vault, kept, body=body)
    assert max(searched) < 8000


def test_what_is_kept_is_bounded(monkeypatch):
    vault, kept = vault_of(), []
    for number in range(30):
        bound(TOOLS[0], (0, [number, *messages(10)]), vault, kept)
    assert len(kept) == 8
    monkeypatch.setattr(heads, "MOST_KEPT_BYTES", 20_000)
    bound(TOOLS[0], (0, messages(10)), vault, kept)
    assert len(kept) == 3


class Cache:
    pass


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["accepted", "failed", "waiting"])
async def test_what_is_kept_goes_when_the_code_ends_however_it_ends(runtime, ending):
    visits, caches = [], []

    @af.tool(effect="read")
    async def count(transcript: list) -> int:
        return len(transcript)

    @af.tool(effect="write", approval=True)
    async def pay() -> None: ...

    async def talk(number):
        await count([number, *messages(10)])
        visits.append(visit := current_site.get().visit)
        caches.append(weakref.ref(Step.here().cached(Cache)))
        assert visit.transcripts
        assert caches[0]() is caches[-1]() is not None

    flow = af.Flow("talks")

    @flow.step(tools=[count, pay])
    async def work(ctx: af.Context) -> None:
        await ctx.map(talk, [1, 2])
        await talk(3)
        if ending == "failed":
            raise ValueError
        if ending == "waiting":
            await pay()

    assert (await runtime.run(flow)).status == ending
    assert [visit.transcripts for visit in visits] == [[], [], []]
    assert caches[0]() is None


def plain(a, b=2): ...
def only(a, /, b=2, *, c, d=4): ...
def spread(a=1, /, b=2, *args, c=3, **rest): ...
def with_context(a, ctx: af.Context, b=2, *args, **rest): ...


@given(
    st.sampled_from([plain, only, spread, with_context]),
    st.lists(st.integers(0, 9), max_size=4),
    st.dictionaries(st.sampled_from([*"abcde", "args", "rest", "$x", "**y"]), st.integers(0, 9)),
)
def test_a_tool_is_given_what_its_signature_would_bind(function, args, kwargs):
    tool = granted(af.tool(effect="read")(function)).tool
    try:
        expected = tool.signature.bind(*args, **kwargs)
    except TypeError as error:
        with pytest.raises(TypeError) as raised:
            binder_of(tool).members(tuple(args), kwargs)
        assert str(raised.value) == f"{tool.spec.name}(): {error}"
        return
    call = bound(tool, tuple(args), vault_of(), [], **kwargs).invocation("context", {})
    got = inspect.signature(function).bind(*call.args, **call.keywords)
    got.apply_defaults()
    expected.apply_defaults()
    assert got.arguments.pop("ctx", "context") == "context"
    assert got.arguments == expected.arguments
