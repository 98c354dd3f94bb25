"""An answer or a resolved result is held to its type while the request is still open."""

from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import anyio
import pydantic
import pytest

import affidavit as af
from affidavit.contracts.answers.expectations import Expected, Notation, Written

pytestmark = pytest.mark.anyio


class Size(Enum):
    SMALL = auto()
    LARGE = auto()


class Colour(Enum):
    RED = "red"


@dataclass(frozen=True)
class Receipt:
    id: str
    amount: Decimal
    size: Size = Size.SMALL


@dataclass
class Tree:
    name: str
    below: "list[Tree]" = field(default_factory=list)


class Point(NamedTuple):
    x: int
    y: float


class Row(TypedDict):
    day: date


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0, alias="n")

    @pydantic.field_validator("count")
    @classmethod
    def is_even(cls, count):
        if count % 2:
            raise ValueError("they come in pairs")
        return count


@pytest.fixture
def asking(flow_of):
    def build(seen, **options):
        async def work(ctx: af.Context):
            seen.append(await ctx.ask("Which?", **options))

        return flow_of(work)

    return build


@pytest.fixture
def cut(flow_of):
    def build(seen, returns):
        @af.tool(effect="write")
        async def wire() -> returns:
            raise ConnectionError("the line went dead")

        async def work():
            seen.append(await wire())

        return flow_of(work, wire)

    return build


CASES = [
    (str, [7, None, Written("")], Written("884213"), "884213"),
    (int, ["7", True, 7.5, Written("1,000"), Written("1_000")], Written(" 12\n"), 12),
    (float, ["1", Written("nan"), Written("1e999")], 3, 3.0),
    (bool, [1, Written("maybe")], Written("No"), False),
    (Decimal, [1.1, Written("NaN")], Written("1.10"), Decimal("1.10")),
    (date | None, [Written("31/01/25")], Written("2025-01-31"), date(2025, 1, 31)),
    (int | None, [Written("x")], Written(""), None),
    (int | str, [1.5], Written("007"), "007"),
    (Size, [3, "LARGE", Colour.RED], Written("LARGE"), Size.LARGE),
    (list[Size], [[3], Written("1")], Written("[2]"), [Size.LARGE]),
    (Literal["a", 1], ["1", True], Written("1"), 1),
    (tuple[int, str], [[1], ["a", 1]], Written('[1, "a"]'), (1, "a")),
    (dict[int, date], [{"x": "2025-01-31"}], {"7": "2025-01-31"}, {7: date(2025, 1, 31)}),
    (set[int], [["1"]], {1}, {1}),
    (dict, [[], Written("{")], Written('{"a": 1.5}'), {"a": 1.5}),
    (Annotated[int, pydantic.Field(le=5)], [6, Written("6")], 5, 5),
    (Annotated[str, pydantic.Field(pattern=r"^R-\d+$")], ["R-x"], Written("R-7"), "R-7"),
    (Row, [{}, {"day": 1}], {"day": "2025-01-31"}, {"day": date(2025, 1, 31)}),
    (Point, [{"x": 1}], Written('{"x": 1, "y": 2}'), Point(1, 2.0)),
    (Order, [{"n": 0}, {"count": 2}], {"n": 2}, Order(n=2)),
    (Order, [Point(1, 2.0)], Order(n=4), Order(n=4)),
    (Tree, [{"name": 1}], {"name": "a", "below": [{"name": "b"}]}, Tree("a", [Tree("b")])),
    (
        Receipt,
        [{"id": "R"}, {"id": "R", "amount": "1", "sise": 2}, Receipt(7, Decimal(1))],
        Written('{"id": "R", "amount": "1.10", "size": 2}'),
        Receipt("R", Decimal("1.10"), Size.LARGE),
    ),
]


async def test_what_does_not_fit_is_refused_and_the_step_gets_its_type(
    runtime, asking, cut, refused, replays
):
    def answer(run, value):
        return runtime.answer(run.id, value, by="ops")

    def resolve(run, value):
        return runtime.resolve(run.id, happened=True, result=value, by="ops")

    for annotation, unfit, given, wanted in CASES:
        seen = []
        for flow, give in (asking(seen, type=annotation), answer), (cut(seen, annotation), resolve):
            run = await runtime.run(flow)
            for value in unfit:
                with refused("answer.invalid"):
                    await give(run, value)
            await give(run, given)
            assert (await runtime.resume(run.id, flow)).status == "accepted", annotation
            await replays(runtime, run, flow)
        assert list(map(repr, seen)) == [repr(wanted)] * 4


@pytest.mark.parametrize(
    ("annotation", "text", "wanted"),
    [
        (str, "884213", "884213"),
        (str, '"42"', "42"),
        (str, "{a", "{a"),
        (str, "", ""),
        (Decimal, "1.10", {"$decimal": "1.10"}),
        (str | None, "null", None),
        (Any, "42", 42),
    ],
)
def test_the_command_line_takes_json_only_where_it_fits(annotation, text, wanted):
    written = Written(text, Notation.COMMAND_LINE)
    assert Expected.of(annotation).accept(written, "answer", af.Limits()) == wanted


async def test_a_request_says_what_it_expects(runtime, asking, cut):
    async def expects(flow):
        [request] = (await runtime.run(flow)).waiting_on
        return request.type, request.hint, request.options

    assert await expects(asking([])) == (None, None, ())
    assert await expects(cut([], int)) == ("int", "a whole number", ())
    outline = 'JSON like {"id": str, "amount": Decimal, "size"?: 1 | 2}'
    assert await expects(cut([], Receipt)) == ("Receipt", outline, ())
    assert (await expects(asking([], choices=[1, "1", Size.SMALL])))[2] == (
        "1",
        '"1"',
        "Size.SMALL",
    )


@pytest.mark.parametrize("given", [Size.LARGE, 2, Written("LARGE"), Written("2")])
async def test_an_enum_choice_comes_back_as_its_member(runtime, asking, refused, replays, given):
    flow = asking(seen := [], choices=Size)
    run = await runtime.run(flow)
    with refused("answer.invalid"):
        await runtime.answer(run.id, 3, by="ops")
    await runtime.answer(run.id, given, by="ops")
    await replays(runtime, await runtime.resume(run.id, flow), flow)
    await runtime.fork(run.id, flow)
    assert seen == [Size.LARGE] * 3


async def test_an_answer_that_a_validator_refuses_is_asked_for_again(runtime, asking, replays):
    flow = asking(seen := [], type=Order)
    run = await runtime.run(flow)
    await runtime.answer(run.id, {"n": 3}, by="ops")
    [again] = (await runtime.resume(run.id, flow)).waiting_on
    assert "they come in pairs" in again.arguments["objection"] and seen == []
    await runtime.answer(run.id, {"n": 4}, by="ops", request=again.id)
    await replays(runtime, await runtime.resume(run.id, flow), flow)
    assert seen == [Order(n=4)] * 2


async def test_a_write_cut_by_a_crash_is_held_to_its_type_before_any_resume(
    runtime, flow_of, crash_image, refused
):
    sent = anyio.Event()

    @af.tool(effect="write")
    async def wire() -> Receipt:
        sent.set()
        await anyio.sleep_forever()

    async def work() -> Receipt:
        return await wire()

    run = await runtime.start(flow := flow_of(work, wire))
    await sent.wait()
    async with af.open_runtime(crash_image()) as restarted:
        with refused("answer.invalid"):
            await restarted.resolve(run.id, happened=True, by="ops")
        await restarted.resolve(run.id, happened=True, result={"id": "R", "amount": 1}, by="ops")
        assert (await restarted.resume(run.id, flow)).outputs == {"work": Receipt("R", Decimal(1))}


async def test_an_annotation_that_cannot_be_read_holds_up_no_write(runtime, cut):
    run = await runtime.run(flow := cut(seen := [], dict[str]))
    await runtime.resolve(run.id, happened=True, result={"a": 1}, by="ops")
    assert ((await runtime.resume(run.id, flow)).status, seen) == ("accepted", [{"a": 1}])


async def test_a_def_step_of_a_child_flow_gets_its_type(runtime, flow_of, refused, tmp_path):
    def inner(ctx: af.Context) -> Point:
        return anyio.run(lambda: ctx.ask("Where?", type=Point))

    child = flow_of(inner, name="child", id="inner")

    async def work(ctx: af.Context) -> float:
        return (await ctx.run(child)).outputs["inner"].y

    run = await runtime.run(flow := flow_of(work))
    await runtime.export(run.id, tmp_path / "open.zip")
    with refused("answer.invalid"):
        await runtime.answer(run.id, "here", by="ops")
    await runtime.answer(run.id, {"x": 1, "y": 2.5}, by="ops")
    assert (await runtime.resume(run.id, flow)).outputs == {"work": 2.5}
    await runtime.export(run.id, tmp_path / "sealed.zip")
    assert (await runtime.audit()).ok


async def test_a_dry_run_gives_a_value_of_the_type(runtime, asking):
    seen = []
    await runtime.run(asking(seen, type=Point), mode="dry-run")
    await runtime.run(asking(seen, choices=Size), mode="dry-run")
    await runtime.run(asking(seen, type=Size), mode="dry-run", simulators={"ctx.ask": 2})
    assert seen == [Point(0, 0.0), Size.SMALL, Size.LARGE]
    run = await runtime.run(asking(seen, type=int), mode="dry-run", simulators={"ctx.ask": "x"})
    assert run.status == "failed" and "expected int" in run.reason


@pytest.mark.parametrize("options", [{"type": "int"}, {"type": int, "choices": ["1"]}])
async def test_a_question_that_nobody_could_answer_is_not_asked(runtime, asking, options):
    run = await runtime.run(asking([], **options))
    assert run.status.sealed and "type=" in run.reason


async def test_a_late_answer_is_told_who_was_first_and_how(runtime, asking, refused):
    run = await runtime.run(asking([], type=int))
    await runtime.answer(run.id, 12, by="finance")
    for value, by, words in (
        (12, "ops", "was not recorded"),
        (13, "finance", "was not recorded"),
        ("unfit", "ops", "was not recorded"),
        (12, "finance", "already has this answer, which stands"),
    ):
        with refused("request.answered") as late:
            await runtime.answer(run.id, value, by=by)
        assert words in late.value.message
        assert "'finance' answered a question (12) at " in late.value.message


async def test_a_late_answer_is_not_told_what_its_step_withholds(runtime, flow_of, refused):
    async def work(ctx: af.Context):
        await ctx.ask("Your PIN?", type=str)

    run = await runtime.run(flow_of(work, visibility="secret"))
    await runtime.answer(run.id, "pin-4711", by="finance")
    with refused("request.answered") as late:
        await runtime.deny(run.id, by="ops")
    assert "withheld" in late.value.message and "4711" not in late.value.message


class Link(pydantic.BaseModel):
    to: pydantic.HttpUrl


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        (Link, {"to": "no url"}, {"to": "https://shop.test/"}),
        (pydantic.HttpUrl, "no url", "https://shop.test/"),
        (pydantic.AwareDatetime, "2025-01-31T09:00", "2025-01-31T09:00Z"),
        (pydantic.conint(multiple_of=5), 7, 10),
        (pydantic.condecimal(decimal_places=2), "1.234", "1.230"),
    ],
)
async def test_pydantics_own_types_are_checked_while_the_request_is_open(
    runtime, kind, wrong, right
):
    @af.tool(effect="write")
    async def send() -> kind:
        raise ConnectionError

    flow, got = af.Flow("typed"), []

    @flow.step(tools=[send])
    async def work(ctx: af.Context) -> None:
        got[:] = await ctx.ask("which?", type=kind), await send()

    run = await runtime.run(flow)
    for answer in (
        runtime.answer,
        lambda id, given, **how: runtime.resolve(id, happened=True, result=given, **how),
    ):
        how = {"by": "ops", "request": run.waiting_on[0].id}
        with pytest.raises(af.Refusal, match="still open"):
            await answer(run.id, wrong, **how)
        await answer(run.id, right, **how)
        run = await runtime.resume(run.id, flow)
    assert run.status == "accepted", run.reason
    assert got == [pydantic.TypeAdapter(kind).validate_python(right)] * 2


async def test_a_signal_that_spells_no_finite_number_is_no_decimal(runtime):
    flow = af.Flow("waits")

    @flow.step
    async def amount(ctx: af.Context) -> Decimal:
        return await ctx.receive("paid", type=Decimal)

    run = await runtime.run(flow)
    await runtime.signal(run.id, "paid", "NaN")
    run = await runtime.resume(run.id, flow)
    assert run.status == "failed"
    assert "Give a finite number" in run.reason
