"""What retrieval, reasoning and agent steps return.

None of these validates itself: a false record must be kept as it was given, and then judged.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Generic, Self, TypeVar

from attrs import frozen

from affidavit.contracts.artifacts.schemas import schema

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
