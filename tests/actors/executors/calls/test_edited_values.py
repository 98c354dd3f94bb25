"""An edit that is typed sends what the person meant, in the tool's own types, or sends nothing."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field

import affidavit as af
from affidavit.contracts.answers.expectations import Notation, Written

pytestmark = pytest.mark.anyio

NOON = datetime(2027, 1, 5, 12, tzinfo=UTC)


@dataclass
class Card:
    cents: int


@dataclass
class Gift:
    cents: int


class Money(BaseModel):
    cents: Annotated[int, AfterValidator(lambda cents: cents + -cents % 100)] = Field(alias="Cents")
    fee: int = 99


async def edited(runtime, annotation, asked, text):
    sent = []

    @af.tool(effect="write", approval=True)
    async def pay(what: annotation) -> None:
        sent.append(what)

    flow = af.Flow("paying")

    @flow.step(tools=[pay])
    async def payment() -> None:
        await pay(asked)

    run, entry = await runtime.run(flow), Written(text, Notation.COMMAND_LINE)
    await runtime.approve(run.id, by="ann", arguments={"what": entry})
    return sent, await runtime.resume(run.id, flow)


@pytest.mark.parametrize(
    ("annotation", "asked", "text", "meant"),
    [
        (
            dict,
            {"fee": Decimal("10.10"), "on": (date(2027, 1, 5),), 7: "a"},
            '{"fee": "10.10", "on": ["2027-01-05", "2027-01-06"], "7": "b"}',
            {"fee": Decimal("10.10"), "on": (date(2027, 1, 5), date(2027, 1, 6)), 7: "b"},
        ),
        (Any, Decimal("5.10"), '"4.10"', Decimal("4.10")),
        (Decimal | str, Decimal("5.10"), "4.10", Decimal("4.10")),
        (Card | Gift, Gift(5), '{"cents": 4}', Gift(4)),
        (timedelta, timedelta(days=1), "PT60S", timedelta(minutes=1)),
        (Money, Money(Cents=500, fee=99), '{"Cents": 400}', Money(Cents=400)),
        (list[Money], [Money(Cents=500)], '[{"cents": 400, "fee": 1}]', [Money(Cents=400, fee=1)]),
    ],
)
async def test_an_entry_keeps_the_types_of_what_it_replaces(
    runtime, annotation, asked, text, meant
):
    sent, run = await edited(runtime, annotation, asked, text)
    assert (run.status, sent) == ("accepted", [meant])


@pytest.mark.parametrize(
    ("annotation", "asked", "text", "objection"),
    [
        (Money, Money(Cents=500, fee=0), '{"Cents": 101, "fee": 0}', "make what.cents 200"),
        (Money, Money(Cents=500, fee=0), '{"Cents": 400}', "make what.fee 99"),
        (list[Card | Gift], [Gift(5)], '[{"cents": 4}]', "what[0] is a Gift"),
        (dict[str, Gift | dict], {"by": Gift(5)}, '{"by": {"other": 4}}', "what.by is a Gift"),
    ],
)
async def test_what_the_person_did_not_see_is_not_sent(runtime, annotation, asked, text, objection):
    sent, run = await edited(runtime, annotation, asked, text)
    assert sent == [] and objection in run.waiting_on[0].objection


async def test_a_field_is_not_given_by_both_its_name_and_its_alias(runtime):
    with pytest.raises(af.Refusal, match="the only fields are"):
        await edited(runtime, Money, Money(Cents=500), '{"cents": 400, "Cents": 300}')


async def test_a_time_does_not_lose_its_zone(runtime):
    with pytest.raises(af.Refusal, match="no time zone"):
        await edited(runtime, datetime, NOON, "2027-01-06T10:00")


async def test_spread_arguments_are_edited_as_a_list(runtime):
    sent, flow = [], af.Flow("tagging")

    @af.tool(effect="write", approval=True)
    async def tag(*tags: str) -> None:
        sent.append(tags)

    @flow.step(tools=[tag])
    async def tagged() -> None:
        await tag("a", "b")

    run = await runtime.run(flow)
    with pytest.raises(af.Refusal, match="doesn't fit"):
        await runtime.approve(run.id, by="ann", arguments={"tags": "vip"})
    await runtime.approve(run.id, by="ann", arguments={"tags": ["a", "vip"]})
    await runtime.resume(run.id, flow)
    assert sent == [("a", "vip")]
