"""Masking secrets that arrive a few characters at a time."""

from collections import deque
from collections.abc import Iterable, Iterator

from attrs import define, field, frozen

from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.secrets.rewriter import Rewriter, Trail
from affidavit.contracts.secrets.rules import Span, masked
from affidavit.contracts.values.jsontext import Json, dumps

WINDOW = 256
"""Characters held back for users' rules, and so the longest match that they are sure to see."""

# A field that comes once, such as a role or a model's name, must not hold up the whole stream.
# So a path that has been silent for this many chunks gives up its window, or a harmless few
# characters. It is still joined to what comes later.
WINDOW_PATIENCE = 64
HARMLESS_PATIENCE = 4
HARMLESS_LENGTH = 3

_TELLING_LENGTH = 8


@define
class _Joined:
    """The text at one path, joined across chunks. Positions count from the start of the stream."""

    text: str = ""
    offset: int = 0
    """Where `text` starts. What came before it can no longer matter."""
    decided: int = 0
    """No more text can change what is masked before here."""
    open_from: int = 0
    """Where a known secret or key may have started."""
    last_chunk: int = 0
    spans: deque[Span] = field(factory=deque)
    undecided: list[Span] = field(factory=list)

    @property
    def end(self) -> int:
        return self.offset + len(self.text)

    def decide_up_to(self, position: int) -> None:
        for span in self.undecided:
            if span.start < position < span.end:
                position = span.start
        if position <= self.decided:
            return
        for start, end, name in self.undecided:
            if self.decided < end <= position:
                self.spans.append(Span(max(start, self.decided), end, name))
        self.decided = position
        if (surplus := position - WINDOW - self.offset) > 0:
            self.text = self.text[surplus:]
            self.offset += surplus


@frozen
class _Piece:
    """What one chunk added to the text at one path."""

    joined: _Joined
    start: int
    text: str

    @property
    def is_decided(self) -> bool:
        return not self.text or self.start + len(self.text) <= self.joined.decided

    def release(self, fired: set[str]) -> str:
        """The mask goes in the piece where its secret starts. Later pieces just lose their part."""
        spans, end = self.joined.spans, self.start + len(self.text)
        inside, skipped = [], 0
        while self.text and spans and (span := spans[0]).start < end:
            if span.start < self.start:
                skipped = span.end - self.start
            else:
                origin = self.start + skipped
                inside.append(Span(span.start - origin, span.end - origin, span.name))
                fired.add(span.name)
            if span.end > end:
                break
            spans.popleft()
        return masked(self.text[skipped:], inside)


class _Reader(Rewriter):
    bytes_as = "latin-1"  # A chunk may end inside a character.

    def __init__(self) -> None:
        self.found: list[tuple[Trail, str]] = []

    def text(self, text: str, path: Trail) -> str:
        self.found.append((path, text))
        return text


class _Writer(Rewriter):
    bytes_as = _Reader.bytes_as

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = iter(texts)

    def text(self, text: str, path: Trail) -> str:
        return next(self.texts)


class StreamRedactor:
    """Joins the text at each path across chunks. Every chunk comes out once, and in order.

    `redactor` may be replaced between chunks, by one that knows more secrets.
    """

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._paths: dict[Trail, _Joined] = {}
        self._held: deque[tuple[Json, list[_Piece]]] = deque()
        self._count = 0
        self._fired: set[str] = set()

    @property
    def fired(self) -> tuple[str, ...]:
        """The names on the masks in the chunks released so far."""
        return tuple(sorted(self._fired))

    def feed(self, tree: Json) -> list[Json]:
        """Takes one encoded chunk, and gives those that are now safe to store and deliver."""
        self._count += 1
        reader = _Reader()
        reader.tree(tree)
        self._held.append((tree, [self._append(path, text) for path, text in reader.found]))
        return list(self._release())

    def close(self) -> list[Json]:
        """Gives the rest. Call it when the stream fails, too."""
        for joined in self._paths.values():
            self._scan(joined)
            self._mask_cut_secret(joined)
            joined.decide_up_to(joined.end)
        return list(self._release())

    def _append(self, path: Trail, text: str) -> _Piece:
        joined = self._paths.get(path) or self._paths.setdefault(path, _Joined())
        piece = _Piece(joined, joined.end, text)
        if text:
            joined.text += text
            joined.last_chunk = self._count
            self._scan(joined)
            window = WINDOW if self.redactor.rules else 0
            joined.decide_up_to(min(joined.open_from, joined.end - window))
        return piece

    def _scan(self, joined: _Joined) -> None:
        text, offset = joined.text, joined.offset
        spans = self.redactor.spans(text)
        joined.undecided = [Span(start + offset, end + offset, name) for start, end, name in spans]
        starts = [self.redactor.defaults.unfinished_at(text)]
        starts += [_cut_at(text, secret.spellings) for secret in self.redactor.registered]
        if spans and spans[-1].end == len(text):
            starts.append(spans[-1].start)
        joined.open_from = offset + min(starts)

    def _mask_cut_secret(self, joined: _Joined) -> None:
        for secret in self.redactor.registered:
            start = joined.offset + _cut_at(joined.text, secret.spellings)
            shortest = min(map(len, secret.spellings))
            if joined.end - start >= min(_TELLING_LENGTH, shortest * 3 // 4):
                before = [span for span in joined.undecided if span.end <= start]
                start = min([start, *(span.start for span in joined.undecided[len(before) :])])
                joined.undecided = [*before, Span(start, joined.end, secret.label)]

    def _release(self) -> Iterator[Json]:
        while self._held and all(map(self._is_free, self._held[0][1])):
            tree, pieces = self._held.popleft()
            texts = [piece.release(self._fired) for piece in pieces]
            if texts != [piece.text for piece in pieces]:
                tree = _Writer(texts).tree(tree)
            if self.redactor.rules or self.redactor.redact(dumps(tree))[1]:
                tree, fired = self.redactor.redact_tree(tree)  # Keys and sets aren't joined.
                self._fired.update(fired)
            yield tree

    def _is_free(self, piece: _Piece) -> bool:
        joined = piece.joined
        patience = WINDOW_PATIENCE if self.redactor.rules else HARMLESS_PATIENCE
        if not piece.is_decided and self._count - joined.last_chunk >= patience:
            harmless = joined.end - joined.open_from <= HARMLESS_LENGTH
            joined.decide_up_to(joined.end if harmless else joined.open_from)
        return piece.is_decided


def _cut_at(text: str, words: Iterable[str]) -> int:
    """Where the longest end of `text` starts that one of `words` goes on from, else its length."""
    earliest = len(text)
    for word in words:
        if text[-1:] not in word:
            continue
        at = max(0, len(text) - len(word) + 1)
        while (at := text.find(word[0], at, earliest)) >= 0:
            if word.startswith(text[at:]):
                earliest = at
            at += 1
    return earliest
