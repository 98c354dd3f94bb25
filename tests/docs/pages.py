"""The README and the pages under docs/, as their readers' Markdown renderer sees them."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from tests.paths import ROOT

PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_CODE = ("text", "mermaid")
_CODE_TOKENS = ("fence", "code_block")


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    """Of the fence above the code."""
    language: str
    text: str
    output: str | None
    """The `text` block that follows this one with nothing in between."""

    @property
    def key(self):
        """Its page's file name, and its first line without any comment at the end."""
        return self.path.name, self.text.partition("\n")[0].partition("  #")[0].strip()

    def __str__(self):
        return f"{self.path.name}:{self.line}"


def _tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def blocks_of(path):
    tokens, blocks = _tokens(path), []
    for token, after in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type in _CODE_TOKENS and token.info not in NOT_CODE:
            output = after.content if after and after.info == "text" else None
            blocks.append(Block(path, token.map[0] + 1, token.info, token.content, output))
    return blocks


def links_of(path):
    parts = (part for token in _tokens(path) for part in token.children or ())
    return [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]


def anchors_of(path):
    """As GitHub makes them from headings."""
    tokens, seen = _tokens(path), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1
