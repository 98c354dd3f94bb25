from pathlib import Path

import pytest


@pytest.fixture
def echo(write_flow):
    """A flow whose one output is the `repr` of its one input."""

    def write(annotation):
        return write_flow(f"""
            from dataclasses import dataclass
            from datetime import date
            from decimal import Decimal
            from pathlib import Path
            from typing import Literal

            @dataclass
            class Line:
                sku: str
                count: int

            flow = af.Flow("echo")
            @flow.step
            async def seen(value{annotation and ": "}{annotation}) -> str:
                return repr(value)
        """)

    return write


@pytest.mark.parametrize(
    ("annotation", "typed", "seen"),
    [
        ("str", "007", "'007'"),
        ("str", "a=b", "'a=b'"),
        ("str", "", "''"),
        ("str", "true", "'true'"),
        ("", "007", "'007'"),
        ("", "[1]", "'[1]'"),
        ("int", "007", "7"),
        ("int", "-12345678901234567890123", "-12345678901234567890123"),
        ("float", "2", "2.0"),
        ("float", ".5", "0.5"),
        ("float", "1e3", "1000.0"),
        ("float", "-.5E-1", "-0.05"),
        ("bool", "False", "False"),
        ("bool", "1", "True"),
        ("bool | None", "0", "False"),
        ("bool | int", "1", "1"),
        ("int | None", "null", "None"),
        ("int | None", "-007", "-7"),
        ("str | None", "007", "'007'"),
        ("str | None", "none", "'none'"),
        ("int | str", "007", "'007'"),
        ("float | int", "7", "7"),
        ("Literal[1, 2]", "2", "2"),
        ("Literal['auto'] | int", "5", "5"),
        ("Literal['no', False]", "no", "'no'"),
        ("str", "e\u0301", "'e\u0301'"),
        ("Decimal", "0.10", "Decimal('0.10')"),
        ("date", "2024-05-15", "datetime.date(2024, 5, 15)"),
        ("Literal['1', 'b']", "1", "'1'"),
        ("list[int]", "[1, 2]", "[1, 2]"),
        ("Line", '{"sku": "007", "count": 2}', "Line(sku='007', count=2)"),
    ],
)
def test_an_input_is_read_by_its_parameters_type(cli, echo, annotation, typed, seen):
    printed = cli("run", echo(annotation), "--input", f"value={typed}", "--json")
    assert printed.json["outputs"] == {"seen": seen}


@pytest.mark.parametrize(
    ("annotation", "typed"),
    [
        ("int", "1.5"),
        ("int", "1,000"),
        ("int", "true"),
        ("int", ""),
        ("float", "NaN"),
        ("Decimal", "NaN"),
        ("Decimal | None", "-Infinity"),
        ("list[Decimal]", '["1", "sNaN"]'),
        ("float", "1e999"),
        pytest.param("float", "9" * 400 + ".5", id="float-past its range"),
        ("float", "1,5"),
        ("int | None", ""),
        ("Path", ""),
        ("bool", "2"),
        ("Literal[1, 2]", "true"),
        pytest.param("list", "[" * 100_000, id="list-too deep"),
        ("bool", "maybe"),
        ("list[int]", "[1, "),
        ("dict", '{"a": 1, "a": 2}'),
        ("Line", '{"sku": 7, "count": 2}'),
    ],
)
def test_an_input_that_does_not_fit_is_refused_by_name(cli, echo, annotation, typed):
    printed = cli("run", echo(annotation), "--input", f"value={typed}", "--json")
    assert (printed.status, printed.json["code"]) == (2, "input.invalid")
    assert "--input value=" in printed.json["message"]


def test_a_refusal_does_not_repeat_a_key_that_was_typed(cli, echo):
    key = "sk-proj-" + "a1B2" * 12
    printed = cli("run", echo("int"), "--input", f"value={key}", "--json")
    assert printed.status == 2 and key[8:24] not in printed.out + printed.err


@pytest.mark.parametrize(("pairs", "cause"), [(["to"], "KEY=VALUE"), (["to=a", "to=b"], "twice")])
def test_a_malformed_or_repeated_pair_is_refused(cli, shop, pairs, cause):
    printed = cli("run", shop, *(f"--input={pair}" for pair in pairs))
    assert printed.status == 2
    assert cause in printed.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.json", '{"to": "café", "cents": 7}'.encode()),
        ("in.json", '{\r\n"to": "café",\r\n"cents": 7}\r\n'.encode("utf-8-sig")),
        ("in.json", '{"to": "café", "cents": 7}'.encode("utf-16")),
        ("in.toml", 'to = "café"\ncents = 7'.encode()),
        ("IN.TOML", 'to = "café"\r\ncents = 7\r\n'.encode("utf-8-sig")),
    ],
)
def test_an_inputs_file_is_read_as_people_save_it(cli, shop, sent, name, content):
    Path(name).write_bytes(content)
    assert cli("run", shop, "--inputs", name).status == 0
    assert sent() == ["café 7"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.json", b'{"cents": 1, "cents": 2}', "'cents' appears twice"),
        ("in.toml", b"cents = 1\ncents = 2\n", "line 2"),
        ("in.json", b'{"cents": 1,\n}', "line "),
        ("in.json", b"[1]", "one object"),
        ("in.json", '{"cents":\u00a07}'.encode(), r"The character there is '\xa0'"),
        ("in.toml", 'to = "a"\r\ncents =\u00a07'.encode(), r"The character there is '\xa0'"),
        ("in.json", b'{"to": [1, NaN]}', "in.json, to[1]: NaN is not a JSON number"),
        ("in.toml", b"cents = 1e999", "in.toml, cents: The number 1e999 is out of range"),
        ("in.json", '{"\u00e9": 1, "e\u0301": 2}'.encode(), "\u00e9 is given twice"),
        ("in.json", b"", "not valid JSON"),
        ("in.json", b'{"cents": "7"}', "cents in in.json"),
        ("in.toml", 'to = "café"'.encode("cp1252"), "in.toml, line 1: This is not UTF-8"),
        ("in.json", None, "No such file"),
    ],
)
def test_a_bad_inputs_file_is_refused_with_the_cause(cli, shop, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    printed = cli("run", shop, "--inputs", name)
    assert printed.status == 2
    assert cause in printed.err


def test_a_pair_overrides_the_file(cli, shop, sent):
    Path("in.json").write_text('{"to": "file", "cents": 7}')
    cli("run", shop, "--inputs", "in.json", "--input", "to=pair")
    assert sent() == ["pair 7"]
