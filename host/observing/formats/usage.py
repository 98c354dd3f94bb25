"""Token counts, under their many spellings."""

from collections.abc import Mapping

from attrs import frozen

from affidavit.observing.formats.shapes import whole
from affidavit.observing.gaps import Gaps

_MOST_TOKENS = 10**12


@frozen
class Spellings:
    """Of each group, the first that is present counts."""

    input: tuple[str, ...]
    output: tuple[str, ...]
    total: tuple[str, ...]
    extras: tuple[str, ...] = ()
    """Counts that the input doesn't include."""


IN_SPANS = Spellings(
    ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    ("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total"),
)
IN_MESSAGES = Spellings(
    ("input_tokens", "prompt_tokens"),
    ("output_tokens", "completion_tokens"),
    ("total_tokens",),
    ("cache_creation_input_tokens", "cache_read_input_tokens"),
)


def has_usage(fields: Mapping[str, object], names: Spellings) -> bool:
    return any(fields.get(name) is not None for name in (*names.input, *names.output, *names.total))


def tokens_in(
    fields: Mapping[str, object], names: Spellings, gaps: Gaps, place: str, *, answers: bool = True
) -> int | None:
    """`None` unless the whole count is known. An embedding `answers` with no tokens."""

    def count(*spellings: str) -> int | None:
        for name in spellings:
            if (given := fields.get(name)) is not None:
                if (number := whole(given)) is not None and number <= _MOST_TOKENS:
                    return number
                gaps.add("A token count is unreadable", place)
        return None

    total, read, written = count(*names.total), count(*names.input), count(*names.output)
    extras = [count(name) for name in names.extras if fields.get(name) is not None]
    parts = [read, written if answers else written or 0, *extras]
    known = [part for part in parts if part is not None]
    if total is not None:
        return total
    if len(known) == len(parts):
        return sum(known)
    if read is not None or written is not None:
        gaps.add("Only part of the usage is known, so it is not counted", place)
    return None
