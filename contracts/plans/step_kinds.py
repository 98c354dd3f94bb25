"""Retrieval, reasoning and agent steps: what each returns, and the contract that it is held to.

A passage, claim or result doesn't validate itself: a false one must be kept, and then judged.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Generic, Self, TypeVar, assert_never

import attrs
from attrs import frozen

from affidavit.contracts.secrets.rules import holds_mask
from affidavit.contracts.values.schemas import schema
from affidavit.contracts.values.typecheck import mismatch
from affidavit.contracts.vocabulary import Owner, Result, StepKind

_Output = TypeVar("_Output")


def exact_bytes(text: str) -> bytes:
    """UTF-8, with bytes that were read with `surrogateescape` put back as they were."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def text_hash(text: str) -> str:
    return sha256(exact_bytes(text)).hexdigest()


@schema("citation")
@frozen
class Citation:
    passage: str
    """The hash of the passage that holds the quote."""
    quote: str


@schema("passage")
@frozen
class Passage:
    """A piece of a dataset, as a retrieval step found it."""

    dataset: str
    location: str
    """A path within the dataset."""
    text: str
    hash: str
    """The hex SHA-256 of `text` in UTF-8."""
    score: float
    """Higher is better."""
    start: int | None = None
    """Where `text` begins at `location`, in bytes."""
    end: int | None = None

    @classmethod
    def of(
        cls,
        dataset: str,
        location: str,
        text: str,
        score: float = 1.0,
        *,
        start: int | None = None,
        end: int | None = None,
    ) -> Self:
        """A passage with its hash worked out, and its `end` too if it has a `start`."""
        if end is None and start is not None:
            end = start + len(exact_bytes(text))
        return cls(dataset, location, text, text_hash(text), score, start, end)

    def cite(self, quote: str) -> Citation:
        return Citation(self.hash, quote)


@schema("claim")
@frozen
class Claim:
    statement: str
    citations: Sequence[Citation] = ()
    subject: str | None = None
    """With `predicate` and `value`, the statement in a form that can be compared with others."""
    predicate: str | None = None
    value: Any = None


@schema("agent_result")
@frozen
class AgentResult(Generic[_Output]):
    """How an agent's loop ended. Annotate a typed output as `AgentResult[ItsClass]`."""

    output: _Output
    trace: Sequence[Any] = ()
    """The agent's own account of its turns, an entry for each."""
    stop_reason: str = ""
    completed: bool = True


EVIDENCE, CLAIM_SUPPORT, AGENT_TRACE = "evidence", "claim_support", "agent_trace"

RULES: Mapping[StepKind, tuple[str, ...]] = {
    StepKind.STEP: (),
    StepKind.RETRIEVAL: (EVIDENCE,),
    StepKind.REASONING: (CLAIM_SUPPORT,),
    StepKind.AGENT: (AGENT_TRACE,),
}

CONTRACT_TYPES: Mapping[StepKind, Any] = {
    StepKind.STEP: Any,
    StepKind.RETRIEVAL: Sequence[Passage] | Passage,
    StepKind.REASONING: Sequence[Claim] | Claim,
    StepKind.AGENT: AgentResult,
}

_Record = TypeVar("_Record")
_Faults = Iterator[tuple[Result, str]]


@frozen
class Objection:
    rule: str
    result: Result
    """`ERROR` for evidence that is missing or malformed, `FAILED` for evidence that is false."""
    owner: Owner
    reason: str


class _Malformed(Exception):
    """Carries the rest of a sentence whose subject is the record."""


def judge(
    kind: StepKind,
    output: object,
    *,
    passages: Sequence[Passage],
    datasets: Collection[str],
    calls: int,
) -> list[Objection]:
    """All that is wrong with a step's output. A passage, claim or result may be given as a dict."""
    match kind:
        case StepKind.STEP:
            return []
        case StepKind.RETRIEVAL:
            rule, owner, faults = EVIDENCE, Owner.INDEX, _retrieval(output, datasets)
        case StepKind.REASONING:
            rule, owner, faults = CLAIM_SUPPORT, Owner.REASON, _reasoning(output, passages)
        case StepKind.AGENT:
            rule, owner, faults = AGENT_TRACE, Owner.AGENT, _agent(output, calls)
        case _:
            assert_never(kind)
    return [Objection(rule, result, owner, reason) for result, reason in faults]


def passages_in(output: object) -> list[Passage]:
    """The well-formed passages that a retrieval step returned."""
    return [passage for item in _items(output) if (passage := as_passage(item))]


def claims_in(output: object) -> Iterator[tuple[int, Claim]]:
    """The well-formed claims that a reasoning step returned, with their numbers."""
    for number, item in enumerate(_items(output), 1):
        with suppress(_Malformed):
            yield number, _claim(item)


def as_passage(item: object) -> Passage | None:
    try:
        return _passage(item)
    except _Malformed:
        return None


def source_objections(
    passages: Sequence[Passage], read: Callable[[Passage], bytes | None]
) -> list[Objection]:
    """`read` gives all the bytes at a location: `b""` if it is absent, `None` if it can't tell."""
    return [
        Objection(
            EVIDENCE,
            Result.FAILED,
            Owner.INGEST,
            f"The text of passage {number} is not at its location in the dataset. Index the "
            "dataset again, and keep its bytes as they are, line endings included.",
        )
        for number, passage in enumerate(passages, 1)
        if (source := read(passage)) is not None and not _is_in(passage, source)
    ]


def _is_in(passage: Passage, source: bytes) -> bool:
    data = exact_bytes(passage.text)
    if passage.start is None:
        return data in source
    end = passage.start + len(data) if passage.end is None else passage.end
    return end <= len(source) and source[passage.start : end] == data


def _retrieval(output: object, datasets: Collection[str]) -> _Faults:
    if not (items := _items(output)):
        yield Result.ERROR, "The step returned no evidence. Return a list of af.Passage."
    for number, item in enumerate(items, 1):
        try:
            passage = _passage(item)
        except _Malformed as fault:
            yield Result.ERROR, f"Passage {number} {fault}."
            continue
        if passage.hash != text_hash(passage.text):
            yield _altered(number, passage)
        if passage.dataset not in datasets:
            declared = ", ".join(map(repr, sorted(datasets))) or "none"
            yield (
                Result.FAILED,
                f"Passage {number} is from a dataset that the flow doesn't declare. "
                f"It declares {declared}.",
            )


def _altered(number: int, passage: Passage) -> tuple[Result, str]:
    if holds_mask(exact_bytes(passage.text)):
        return Result.ERROR, (
            f"A secret in passage {number} was redacted, so its hash can't be checked. "
            "Take the secret out of the dataset, or leave that passage out."
        )
    return Result.FAILED, f"The text of passage {number} doesn't have the hash it states."


def _passage(item: object) -> Passage:
    passage = _record(item, Passage)
    for name in ("dataset", "location", "text", "hash"):
        if not getattr(passage, name):
            raise _Malformed(f"has an empty {name}")
    parts = passage.location.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or "\0" in passage.location:
        raise _Malformed("has a location outside its dataset. Give a path within it")
    if isinstance(passage.score, float) and not math.isfinite(passage.score):
        raise _Malformed("has a score that is not a finite number")
    start, end = passage.start, passage.end
    if (start or 0) < 0 or (end is not None and (start is None or end <= start)):
        raise _Malformed("has offsets that mark no bytes. Give 0 <= start < end, or neither")
    return passage


def _reasoning(output: object, passages: Sequence[Passage]) -> _Faults:
    texts = {one.hash: one.text for one in passages if one.hash == text_hash(one.text)}
    if not (items := _items(output)):
        yield Result.ERROR, "The step returned no claims. Return a list of af.Claim."
    for number, item in enumerate(items, 1):
        try:
            claim = _claim(item)
        except _Malformed as fault:
            yield Result.ERROR, f"Claim {number} {fault}."
            continue
        for place, cited in enumerate(claim.citations, 1):
            if unsupported := _unsupported(cited, texts):
                result, reason = unsupported
                yield result, f"Citation {place} of claim {number} {reason}."


def _claim(item: object) -> Claim:
    claim = _record(item, Claim, unchecked="citations")
    if not claim.statement.strip():
        raise _Malformed("states nothing")
    if not _items(claim.citations):
        raise _Malformed("cites no evidence. Give it a citation of a retrieved passage")
    return attrs.evolve(claim, citations=_items(claim.citations))


def _unsupported(item: object, texts: Mapping[str, str]) -> tuple[Result, str] | None:
    try:
        citation = _record(item, Citation)
    except _Malformed as fault:
        return Result.ERROR, str(fault)
    if citation.passage not in texts:
        return Result.FAILED, "names a passage that no retrieval step before this one returned"
    if not citation.quote.strip():
        return Result.FAILED, "quotes nothing"
    if citation.quote not in texts[citation.passage]:
        return Result.FAILED, "has a quote that is not in the cited passage"
    return None


def _agent(output: object, calls: int) -> _Faults:
    try:
        result = _record(output, AgentResult)
    except _Malformed as fault:
        yield Result.ERROR, f"The step's output {fault}."
        return
    if not isinstance(result.trace, list | tuple) or not result.trace:
        yield (
            Result.ERROR,
            f"The agent gave no trace of its turns (calls recorded: {calls}). "
            "Give a list with an entry for each turn.",
        )
    if not result.stop_reason.strip():
        yield Result.ERROR, "The agent gave no reason for stopping. Set stop_reason."
    if not result.completed:
        yield Result.FAILED, "The agent declared that it didn't complete. See its stop_reason."


def _items(output: object) -> Sequence[Any]:
    if output is None:
        return ()
    return output if isinstance(output, list | tuple) else (output,)


def _record(item: object, cls: type[_Record], *, unchecked: str = "") -> _Record:
    """`item` as a `cls` whose fields have their declared types."""
    fields = attrs.fields(cls)  # type: ignore[arg-type]
    if isinstance(item, Mapping):
        for field in fields:
            if field.default is attrs.NOTHING and field.name not in item:
                raise _Malformed(f"has no {field.name}")
        item = cls(**{field.name: item[field.name] for field in fields if field.name in item})
    if not isinstance(item, cls):
        raise _Malformed(f"is of type {type(item).__name__}. Return an af.{cls.__name__}")
    for field in fields:
        if field.name != unchecked and (wrong := mismatch(getattr(item, field.name), field.type)):
            raise _Malformed(f"has a malformed {field.name}: {wrong.partition(': ')[2]}")
    return item
