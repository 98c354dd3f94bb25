"""`ctx.ask` and `ctx.receive` where their caller runs: only there are its classes known."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from attrs import evolve, frozen

from affidavit.contracts.answers.expectations import Expected
from affidavit.contracts.answers.shapes import UNKNOWN
from affidavit.contracts.record.waits import checked_timeout
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import decode, decode_plain
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.hints import describe
from affidavit.contracts.values.jsontext import Json, loads
from affidavit.contracts.values.samples import sample_of
from affidavit.contracts.values.stored.class_index import own_type
from affidavit.contracts.values.typecheck import mismatch


@frozen
class Question:
    text: Any
    choices: list[Any] | None
    type: str | None = None
    returns: str | bytes = UNKNOWN
    """As `Expected.stored` gives it."""
    sample: Any = ""
    """The answer in a dry run that has no simulator for it."""
    objection: str | None = None
    """Why the type's own code refused the last answer."""
    timeout_seconds: float | None = None


@frozen
class Expectation:
    """Of a signal."""

    name: Any
    timeout_seconds: float | None
    sample: Any = None
    """Its value in a dry run that has no simulator for it."""
    returns: str | bytes = UNKNOWN
    """As `Expected.stored` gives it. It is only shown, and is no part of the wait's id."""


@frozen
class GivenAnswer:
    data: bytes
    by_person: bool


async def ask(
    put: Callable[[Question], Awaitable[GivenAnswer]],
    text: object,
    choices: Iterable[Any] | None,
    annotation: Any,
    timeout: object,
    *,
    dry_run: bool,
) -> Any:
    """`put` the question until an answer fits `annotation`.

    A type's validators can't run where the answer is given, so if one objects here, the person is
    asked again.
    """
    question = _question(text, None if choices is None else list(choices), annotation, dry_run)
    question = evolve(question, timeout_seconds=checked_timeout("timeout", timeout))
    while True:
        answer = await put(question)
        try:
            return _value(answer.data, question.choices, annotation)
        except Refusal as refusal:
            if question.choices is not None or annotation is None or not answer.by_person:
                raise
            reasons = (problem.message.removeprefix("$: ") for problem in refusal.problems)
            question = evolve(question, objection=" ".join(reasons))


async def receive(
    wait: Callable[[Expectation], Awaitable[GivenAnswer]],
    name: object,
    annotation: Any,
    timeout: object,
    *,
    dry_run: bool,
) -> Any:
    expectation = Expectation(name, checked_timeout("timeout", timeout))
    if annotation is not None:
        expectation = evolve(expectation, returns=Expected.of(annotation).stored())
    if dry_run and annotation is not None:
        with suppress(Exception):  # As for a question.
            expectation = evolve(expectation, sample=sample_of(annotation))
    signal = await wait(expectation)
    try:
        return _value(signal.data, None, annotation)
    except Refusal as misfit:
        message = f"Signal {name!r} doesn't fit type={describe(annotation)}: {misfit.message}"
        raise Refusal("value.malformed", message) from None


def _question(text: object, choices: list[Any] | None, annotation: Any, dry_run: bool) -> Question:
    question = Question(text, choices, sample=choices[0] if choices else "")
    if annotation is None:
        return question
    expected = Expected.of(annotation)
    if expected.shape == UNKNOWN and choices is None:
        raise Refusal(
            "option.invalid",
            f"A person can't enter a value of type={annotation!r:.80}. Give a plain type, an enum, "
            "a dataclass, an attrs class or a pydantic model, or a list, dict or union of them.",
        )
    if problem := mismatch(choices or [], list[annotation]):
        message = f"The choices don't fit type={describe(annotation)}: {problem}."
        raise Refusal("option.invalid", message)
    if dry_run and not choices:
        with suppress(Exception):  # A constructor may refuse zeros, and a simulator be given.
            question = evolve(question, sample=sample_of(annotation))
    return evolve(question, type=expected.name, returns=expected.stored())


def _value(data: bytes, choices: list[Any] | None, annotation: Any) -> Any:
    tree = loads(data)
    if choices is not None:
        return decode(tree, own_type(choices))
    if annotation is None:
        return decode_plain(tree)
    return typed_value(tree, annotation)


def typed_value(tree: Json, annotation: Any) -> Any:
    """What a person gave, as a value of `annotation`. Refuses if that type's own code objects."""
    value = decode(tree, annotation)
    if mismatch(value, annotation):
        value = structure(value, annotation)
    if problem := mismatch(value, annotation):
        raise Refusal("value.malformed", f"{problem}.")
    return value
