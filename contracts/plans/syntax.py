"""A digest of a function's syntax that doesn't depend on layout or on the version of Python."""

import ast
from collections.abc import Iterator
from hashlib import sha256
from typing import TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_SPELLING = frozenset({"kind", "type_comment", "ctx", "simple"})
_OUTSIDE = _SPELLING | {"name", "decorator_list"}


def syntax_digest(definition: Definition) -> str:
    """Covers the signature, docstring and body, but not the name or decorators."""
    words: list[str] = []
    pending: list[object] = [definition]
    while pending:
        match pending.pop():
            case ast.Expr(value=ast.Constant(value=str(docstring))):
                words.append("doc " + ascii(docstring.split()))
            case ast.Constant(value=value):
                # hex() has no limit on digits, and ascii() doesn't consult the Unicode tables.
                words.append("constant " + (hex(value) if type(value) is int else ascii(value)))
            case ast.JoinedStr() | ast.FormattedValue() as text:
                words.append("text")
                pending.append(list(_pieces(text)))
            case ast.AST() as node:
                present = _fields(node, _OUTSIDE if node is definition else _SPELLING)
                words.append(f"{type(node).__name__} {' '.join(present)}")
                pending.extend(present.values())
            case list(items):
                words.append(f"list {len(items)}")
                pending.extend(items)
            case other:
                words.append(ascii(other))
    return sha256("\n".join(words).encode()).hexdigest()


def _fields(node: ast.AST, left_out: frozenset[str]) -> dict[str, object]:
    # Newer versions add fields, which are empty for syntax that older ones accept.
    return {
        name: value
        for name in sorted(node._fields)
        if name not in left_out and (value := getattr(node, name, None)) not in (None, [])
    }


def _pieces(text: ast.expr) -> Iterator[object]:
    """An f-string's parts. Versions differ in how they split and nest its literal text."""
    literal = ""
    for part in text.values if isinstance(text, ast.JoinedStr) else [text]:
        match part:
            case ast.Constant(value=str(more)):
                literal += more
            case ast.FormattedValue(value=value, conversion=conversion, format_spec=spec):
                yield literal
                yield [value, conversion, list(_pieces(spec)) if spec else [""]]
                literal = ""
            case _:
                yield part
    yield literal
