"""What other programs write into an inputs file."""

import json
from collections import Counter
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any, Literal

import pydantic
import pytest

import affidavit as af
from affidavit.cli.inputs import read_inputs
from affidavit.contracts.values.converter import structure


@dataclass
class Line:
    cents: int


def read(tmp_path, data, annotation):
    flow = af.Flow("echo")

    @flow.step
    def echo(value: annotation): ...

    (file := tmp_path / "inputs.json").write_text(json.dumps({"value": data}))
    return read_inputs(flow.program(), [], str(file), af.Limits())["value"]


@pytest.mark.parametrize(
    ("data", "annotation", "expected"),
    [
        (1200.0, int, 1200),
        ([{"cents": 1200.0}], list[Line], [Line(1200)]),
        (1200.0, int | None, 1200),
        (2.0, Literal[1, 2], 2),
        (1200.0, int | float, 1200.0),
        (1200.0, Any, 1200.0),
        ("https://example.com", pydantic.HttpUrl, pydantic.HttpUrl("https://example.com")),
        (["10.0.0.1"], list[IPv4Address], [IPv4Address("10.0.0.1")]),
        ({"a": 2}, Counter[str], Counter("aa")),
    ],
)
def test_data_is_read_as_the_value_that_it_spells(tmp_path, data, annotation, expected):
    assert repr(read(tmp_path, data, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("data", "annotation"),
    [(1200.5, int), (1e17, int), (1.0, bool), (1.0, Literal[True]), ("ftp://a", pydantic.HttpUrl)],
)
def test_data_that_spells_no_such_value_exactly_is_refused(tmp_path, data, annotation):
    with pytest.raises(af.Refusal) as refused:
        read(tmp_path, data, annotation)
    assert refused.value.code == "input.invalid"


@dataclass
class Tree:
    branches: list["Tree"]


def test_a_class_that_names_itself_inside_a_type_is_built_at_every_level():
    assert structure({"branches": [{"branches": []}]}, Tree) == Tree([Tree([])])
