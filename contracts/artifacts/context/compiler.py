"""The Context Compiler: bounded excerpts of a step's inputs, and references to the rest."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from affidavit.contracts.artifacts.context.excerpts import Gap, Part, Scale, shown
from affidavit.contracts.artifacts.context.selection import Selector, nothing_of
from affidavit.contracts.names import checked_name
from affidavit.contracts.plans.step_kinds import Passage
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.contracts.values.display import readable
from affidavit.contracts.values.schemas import schema

_GAPS_NAMED = 2
"""How many of a source's gaps the text spells out. `omitted` has them all."""


@frozen
class Source:
    name: str
    artifact_id: str | None
    value: object


@frozen
class Excerpt:
    name: str
    artifact_id: str | None
    value: Passage | Any
    """In the source's own structure. Typed values, passages aside, are dicts of their fields."""


@frozen
class Omission:
    """`count` of the `total` units at `path` in a source are not in its excerpt."""

    name: str
    artifact_id: str | None
    path: str
    count: int
    total: int
    unit: str


@schema("context_package")
@frozen
class ContextPackage:
    text: str
    excerpts: tuple[Excerpt, ...]
    omitted: tuple[Omission, ...]
    id: str = ""

    def __getitem__(self, name: str) -> Any:
        """What was selected of the source of that name."""
        values = {excerpt.name: excerpt.value for excerpt in self.excerpts}
        if name not in values:
            hint = suggestion(str(name), values)
            raise KeyError(f"The context has no source {name!r}. It has {list(values)}.{hint}")
        return values[name]

    def __contains__(self, name: object) -> bool:
        return any(excerpt.name == name for excerpt in self.excerpts)


def compile_context(
    sources: Sequence[Source], *, limit: int, measure: Callable[[str], int] | None = None
) -> ContextPackage:
    """A package whose text measures at most `limit`: in UTF-8 bytes, unless `measure` is given."""
    _check(sources, limit)
    size_of = _utf8_bytes if measure is None else _checked(measure)
    try:
        return _fitted(sources, limit, Scale(size_of, size_of("")))
    except RecursionError:
        raise Refusal(
            "value.unsupported",
            "The context can't be compiled: a source is inside itself, or is nested too deeply. "
            "Break the cycle, or flatten it.",
        ) from None


def _fitted(sources: Sequence[Source], limit: int, scale: Scale) -> ContextPackage:
    """Tokens don't add up, and notes on gaps take room, so measure the whole and try again."""
    values, selector = [source.value for source in sources], Selector(scale)
    room, factor = limit - scale.of_text("".join(map(_heading, sources))), 1
    while True:
        parts = selector.share(values, room) if room > 0 else [None] * len(sources)
        text = "\n".join(map(_section, sources, parts))
        excess = scale.measure(text) - limit
        if excess <= 0:
            return _package(text, sources, parts)
        if room <= 0:
            raise Refusal(
                "option.invalid",
                f"A context limit of {limit} is too small: the references to its sources alone "
                f"measure {limit + excess}. Raise the limit, or compile fewer inputs.",
            )
        used = min(room, sum(part.size for part in parts if part))
        room = max(min(room - excess * factor, used - 1), used // 2)
        factor *= 2


def _package(text: str, sources: Sequence[Source], parts: Sequence[Part | None]) -> ContextPackage:
    excerpts: list[Excerpt] = []
    omitted: list[Omission] = []
    for source, selected in zip(sources, parts, strict=True):
        part, reference = selected or nothing_of(source.value), (source.name, source.artifact_id)
        excerpts.append(Excerpt(*reference, part.value))
        omitted += (Omission(*reference, f"${g.path}", g.count, g.total, g.unit) for g in part.gaps)
    return ContextPackage(text, tuple(excerpts), tuple(omitted))


def _heading(source: Source) -> str:
    # An artifact's id holds its run's. In a prompt, that would make a fork's calls all new.
    return f"## {source.name}\n"


def _section(source: Source, part: Part | None) -> str:
    if part is None:
        return _heading(source) + "[left out]\n"
    body = _fenced(part.value) if isinstance(part.value, str) else shown(part.value)
    return f"{_heading(source)}{body}\n{_note(part.gaps)}"


def _fenced(text: str) -> str:
    """The fence is longer than any in the text, which therefore can't close it."""
    fence = "`" * max((len(run) + 1 for run in re.findall("```+", text)), default=3)
    return f"{fence}\n{readable(text)}\n{fence}"


def _note(gaps: Sequence[Gap]) -> str:
    named = [
        f"{gap.count} of {gap.total} {gap.unit}" + (f" at ${gap.path}" if gap.path else "")
        for gap in gaps[:_GAPS_NAMED]
    ]
    more = [f"{len(gaps) - _GAPS_NAMED} more"] if len(gaps) > _GAPS_NAMED else []
    return f"[left out: {'; '.join(named + more)}]\n" if gaps else ""


def _check(sources: Sequence[Source], limit: object) -> None:
    if type(limit) is not int or limit < 1:
        raise Refusal(
            "option.invalid", f"{limit!r:.40} can't be a context limit. Use a whole number, from 1."
        )
    names = Counter(checked_name("the name of a context source", one.name) for one in sources)
    for name, count in names.items():
        if count > 1:
            raise Refusal(
                "option.invalid", f"Two sources of the context are named {name!r}. Rename one."
            )


def _utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _checked(measure: Callable[[str], Any]) -> Callable[[str], int]:
    def size_of(text: str) -> int:
        size = measure(text)
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
            raise Refusal(
                "option.invalid",
                f"The counter returned a {type(size).__name__} that is not a count. Return the "
                "number of tokens, as in `lambda text: len(encode(text))`.",
            )
        return operator.index(size)

    return size_of
