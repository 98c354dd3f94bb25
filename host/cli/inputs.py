"""A flow's inputs from `--input` and `--inputs`, read by the types of its parameters."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from affidavit.contracts.limits import Limits
from affidavit.contracts.names import composed
from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Problem, Refusal
from affidavit.contracts.values.converter import structure_input
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.strict_json import LONGEST_NUMBER, parse_json
from affidavit.flows.documents import read_table

_WHOLE = re.compile(rf"[+-]?[0-9]{{1,{LONGEST_NUMBER}}}")
_FRACTION = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)(e[+-]?[0-9]++)?")
_WORDS: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("true", "yes"), (True,)),
    **dict.fromkeys(("false", "no"), (False,)),
    **dict.fromkeys(("null", "none"), (None,)),
    "1": (1, True),
    "0": (0, False),
}


def read_inputs(
    program: Program, pairs: Sequence[str], file: str | None, limits: Limits
) -> dict[str, Any]:
    """The pairs, over the file. Unknown names are left for the resolution gate to refuse."""
    ports = {port.name for port in program.plan.inputs}
    typed = _by_name(map(_split, pairs), "--input")
    saved = {}
    if file is not None:
        table = read_table(file, limits, "input.invalid", example='{"order_id": "A-1"}')
        saved = _by_name(table.items(), f"{file}: The input")
    inputs = saved | typed
    problems = []
    for name in [name for name in inputs if name in ports]:
        read = _from_text if name in typed else _from_data
        try:
            inputs[name] = read(inputs[name], program.types[name])
        except Refusal as refusal:
            given = f"--input {name}={typed[name]!r:.80}" if name in typed else f"{name} in {file}"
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


def _split(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not (name and equals):
        raise Refusal("input.invalid", f"--input {pair!r:.80} is not of the form KEY=VALUE.")
    return name, value


def _by_name(pairs: Iterable[tuple[str, Any]], source: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in pairs:
        if (name := composed(written)) in values:
            raise Refusal("input.invalid", f"{source} {name} is given twice. Give it once.")
        values[name] = value
    return values


def _from_data(data: Any, annotation: Any) -> Any:
    """Text stays as it was written, unless only its accents keep it from a choice or a key."""
    with suppress(Refusal):
        return structure_input(data, annotation)
    return structure_input(composed(data), annotation)


def _from_text(text: str, annotation: Any) -> Any:
    """The text itself if the type takes it, as dates and decimals do; else what it spells."""
    word = text.strip().lower()
    with suppress(Refusal):
        value = _from_data(text, annotation)
        # An empty value is usually an unset shell variable, and `Path` would read it as ".".
        if text or not isinstance(value, PurePath):
            return value
    for meaning in _WORDS.get(word, ()):
        with suppress(Refusal):
            return structure_input(meaning, annotation)
    if not word:
        raise Refusal("input.invalid", f"it is empty, and must be {describe(annotation)}.")
    try:
        return _from_data(_spelled(text, word), annotation)
    except (ValueError, RecursionError) as error:
        raise Refusal("input.invalid", f"it is not valid JSON: {error}.") from None


def _spelled(text: str, word: str) -> Any:
    if _WHOLE.fullmatch(word):
        return int(word)
    if _FRACTION.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    return parse_json(text) if word.startswith(("{", "[", '"')) else text
