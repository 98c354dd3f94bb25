"""A flow's inputs from `--input` and `--inputs`, read by the types of its parameters."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.typed import parse_json

_WHOLE = re.compile(r"[+-]?[0-9]{1,4000}")
_FRACTION = re.compile(r"[+-]?([0-9]+\.[0-9]*|\.[0-9]+)")
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None}


def read_inputs(
    program: Program,
    pairs: Sequence[str],
    file: str | None,
    recorded: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The pairs, over the file, over any recorded inputs that the flow still takes.

    Unknown names are left for the resolution gate to refuse.
    """
    ports = {port.name: port for port in program.plan.inputs}
    typed = _split(pairs)
    saved = {} if file is None else _read_file(file)
    kept = {name: value for name, value in (recorded or {}).items() if name in ports}
    inputs = kept | saved | typed
    problems = []
    for name in [name for name in inputs if name in ports]:
        read = _from_text if name in typed else structure
        try:
            inputs[name] = read(inputs[name], program.types[name])
        except Refusal as refusal:
            given = f"{name} in {file if name in saved else 'the record'}"
            if name in typed:
                given = f"--input {name}={typed[name]!r:.80}"
            for problem in refusal.problems:
                cause = _cause(name, problem.message)
                problems.append(Problem("input.invalid", f"Can't read {given}: {cause}"))
    if problems:
        raise Refusal.of(problems)
    return inputs


def _cause(name: str, message: str) -> str:
    """The converter's paths start at `$`, which here is the input."""
    cause = message.removeprefix("$: ")
    return name + cause[1:] if cause.startswith("$") else cause


def _split(pairs: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise Refusal("input.invalid", f"--input {pair!r} is not of the form KEY=VALUE.")
        if name in values:
            raise Refusal("input.invalid", f"--input {name} is given twice. Give it once.")
        values[name] = value
    return values


def _from_text(text: str, annotation: Any) -> Any:
    """The text itself if the type takes it, as dates and decimals do; else what it spells."""
    with suppress(Refusal):
        return structure(text, annotation)
    return structure(_spelled(text), annotation)


def _spelled(text: str) -> Any:
    word = text.strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    if _WHOLE.fullmatch(word):
        return int(word)
    if _FRACTION.fullmatch(word):
        return float(word)
    try:
        return parse_json(text)
    except ValueError as error:
        if word.startswith(("{", "[")):
            raise Refusal("input.invalid", f"it is not valid JSON: {error}.") from None
        return text


def _read_file(file: str) -> dict[str, Any]:
    path = Path(file)
    form = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        raw = path.read_bytes()
        data = tomllib.loads(raw.decode("utf-8-sig")) if form == "TOML" else parse_json(raw)
    except OSError as error:
        raise Refusal("input.invalid", f"Can't read --inputs {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        message = f"{file} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        raise Refusal("input.invalid", message) from None
    except (ValueError, RecursionError) as error:
        raise Refusal("input.invalid", f"{file} is not valid {form}: {error}.") from None
    if not isinstance(data, Mapping):
        message = f'{file} must hold one object of inputs by name, such as {{"order_id": "A-1"}}.'
        raise Refusal("input.invalid", message)
    return dict(data)
