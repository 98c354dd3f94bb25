"""A write whose result could have no receipt is refused before anything runs."""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
import pydantic
import pytest
from numpy.typing import NDArray

import affidavit as af

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio"


class Response:
    pass


class Shape:
    pass


@dataclass
class Circle(Shape):
    inner: "list[Circle]"
    response: Response | None
    opened: socket.socket = None


@dataclass
class Sent:
    response: Response


class Keyed(TypedDict):
    sent: list[Sent]


class Named(Protocol):
    name: str


class Ticket(pydantic.BaseModel):
    link: pydantic.HttpUrl
    at: pydantic.AwareDatetime
    address: pydantic.IPvAnyAddress


def flow_returning(annotation, sent, effect="write"):
    @af.tool(effect=effect)
    async def send() -> annotation:
        sent.append(1)

    async def work():
        await send()

    flow = af.Flow("job")
    flow.step(work, tools=[send])
    return flow


@pytest.mark.parametrize(
    "annotation",
    [Response, Response | None, dict[str, Response], Sent, Keyed, Iterator[int], Callable[[], int]],
)
async def test_a_write_that_returns_what_cannot_be_stored_is_never_sent(runtime, annotation):
    sent = []
    with pytest.raises(af.Refusal, match=r"Write 'send' returns .* can't be stored") as refused:
        await runtime.run(flow_returning(annotation, sent))
    assert (refused.value.code, sent, await runtime.runs()) == ("tool.invalid", [], [])
    assert (await runtime.run(flow_returning(annotation, sent, "read"))).status == "accepted"


@pytest.mark.parametrize(
    "annotation",
    [
        *(None, Any, object, "Unknown", Literal["a"], Number, Path, Iterable[int], tuple[int, ...]),
        *(Mapping[str, Any], Shape, Circle, Named, Response | str, Ticket, af.Secret, af.Effect),
        *(NDArray[np.float32], np.floating, np.int64, tuple[()], dict[str, list[Shape]]),
    ],
    ids=str,
)
async def test_an_annotation_that_has_a_storable_value_passes(runtime, annotation):
    assert (await runtime.run(flow_returning(annotation, []))).status == "accepted"
