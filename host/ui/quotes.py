"""Links from quotes and file names, wherever a value has them, to their passages."""

import json
from collections.abc import Iterator, Sequence

import affidavit as af
from affidavit.ui.addresses import link

_MOST_PHRASES = 500
_SHORTEST_QUOTE = 8
"""A shorter one would turn up in text that doesn't quote it."""


def file_link(origin: af.Origin, **query: object) -> str:
    where = {"id": origin.artifact_id, "dataset": origin.dataset, "location": origin.location}
    return link("source", **where, **query)


def quote_link(origin: af.Origin, quote: str) -> str:
    """It gives the quote's place and not its words, which would end up in servers' logs."""
    at = origin.text.find(quote)
    place = {"at": at, "length": len(quote)} if at >= 0 else {}
    return file_link(origin, passage=origin.hash, **place) + "#passage"


class Links:
    def __init__(self, origins: Sequence[af.Origin]) -> None:
        self._addresses: dict[str, str] = {}
        for origin in origins:
            for quote in origin.quotes:
                if len(quote.strip()) >= _SHORTEST_QUOTE:
                    self._add(quote, quote_link(origin, quote))
        for origin in sorted(origins, key=lambda origin: not origin.cited):
            self._add(origin.location, file_link(origin))

    def _add(self, words: str, address: str) -> None:
        """As it is and on one line, each also as JSON spells it."""
        for form in (words, " ".join(words.split())):
            for spelled in (form, json.dumps(form, ensure_ascii=False)[1:-1]):
                if spelled and len(self._addresses) < _MOST_PHRASES:
                    self._addresses.setdefault(spelled, address)

    def __call__(self, text: str) -> Iterator[tuple[str, str | None]]:
        """`text` in pieces, each with its address if it has one."""
        found = ((at, words) for words in self._addresses for at in _places(words, text))
        done = 0
        for at, words in sorted(found, key=lambda pair: (pair[0], -len(pair[1]))):
            if at >= done:
                yield text[done:at], None
                yield words, self._addresses[words]
                done = at + len(words)
        yield text[done:], None


def _places(words: str, text: str) -> Iterator[int]:
    """Not within a longer name: `a.md` is not in `data.md` or `old/a.md`."""
    at, is_name = text.find(words), " " not in words
    while at >= 0:
        end = at + len(words)
        beside = text[max(at - 1, 0) : at] + text[end : end + 1]
        if not (is_name and any(each.isalnum() or each in "/_-" for each in beside)):
            yield at
        at = text.find(words, end)
