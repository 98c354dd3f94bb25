"""Reading the user's source: a function's text and digest, and what a file imports."""

import ast
import inspect
import linecache
import os
import site
import sysconfig
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_SPELLING = frozenset({"kind", "type_comment", "ctx", "simple"})
_OUTSIDE = _SPELLING | {"name", "decorator_list"}


PINNED_SOURCE = "__affidavit_source__"
"""On a function of our own, what stands for its source, so that editing it changes no plan."""
_VERSIONS_KEPT = 3


class _File:
    """One version of a source file, parsed once."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self.lines = lines
        self._definitions: dict[tuple[int, str], list[Definition]] = {}
        self._compiled: set[CodeType] = set()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(lines))
                self._compiled.update(codes_in(compile(tree, name, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Lambda):
                self._definitions.setdefault((node.lineno, "<lambda>"), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                self._definitions.setdefault((line, node.name), []).append(node)

    def definition(self, code: CodeType) -> Definition | None:
        """`None` unless this text compiles to `code`: the file may be newer than the import."""
        if code not in self._compiled:
            return None
        found = self._definitions.get((code.co_firstlineno, code.co_name), [])
        if len(found) > 1:
            found = _holding(code, found)
        return found[0] if found else None


# Only caches: what they hold follows from a code object and a file's text.
_files: dict[str, list[_File]] = {}
_digests: dict[int, str | None] = {}


def innermost(call: Callable[..., Any]) -> Any:
    """The function that holds the user's code, behind partials, methods, decorators and objects."""
    while True:
        call = inspect.unwrap(call)
        if isinstance(call, partial):
            call = call.func
        elif inspect.ismethod(call):
            call = call.__func__
        elif inspect.isclass(call):
            return call.__init__ if inspect.isfunction(call.__init__) else call
        elif not inspect.isroutine(call) and inspect.isfunction(type(call).__call__):
            call = type(call).__call__
        else:
            return call


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    pending = [code]
    while pending:
        yield (code := pending.pop())
        pending.extend(const for const in code.co_consts if isinstance(const, CodeType))


def source_digest(call: Callable[..., Any]) -> str:
    if isinstance(pinned := getattr(call, "__dict__", {}).get(PINNED_SOURCE), str):
        return pinned
    function = innermost(call)
    if not isinstance(function, FunctionType):
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return sha256(name.encode()).hexdigest()
    code = function.__code__
    # By id, since two code objects are equal even when their defaults and annotations differ.
    if id(code) not in _digests:
        definition = definition_of(function)
        _digests[id(code)] = syntax_digest(definition) if definition else None
        weakref.finalize(code, _digests.pop, id(code), None)
    return _digests[id(code)] or _from_code(function)


def definition_of(function: FunctionType) -> Definition | None:
    name = function.__code__.co_filename
    linecache.checkcache(name)
    lines = linecache.getlines(name, function.__globals__)
    versions = _files.get(name, [])
    if lines and not (versions and (versions[0].lines is lines or versions[0].lines == lines)):
        versions = _files[name] = [_File(name, lines), *versions[: _VERSIONS_KEPT - 1]]
    return next(filter(None, (each.definition(function.__code__) for each in versions)), None)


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


def _holding(code: CodeType, lambdas: list[Definition]) -> list[Definition]:
    """Of the lambdas that start on one line, those whose body holds `code`, innermost first."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]

    def holds(node: Definition) -> bool:
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        body = node.body if isinstance(node, ast.Lambda) else node.body[0]
        return all(start <= first and last <= end for first, last in spans) and any(
            (body.lineno, body.col_offset) <= first for first, _ in spans
        )

    return sorted(filter(holds, lambdas), key=lambda node: -node.col_offset)


def _from_code(function: FunctionType) -> str:
    """Where there is no text. Bytecode differs between versions of Python, so this does too."""
    defaults = (function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items())))
    return sha256(_spelled((function.__code__, defaults)).encode()).hexdigest()


def _spelled(value: object) -> str:
    match value:
        case CodeType():
            counts = (
                value.co_argcount,
                value.co_kwonlyargcount,
                inspect.CO_COROUTINE & value.co_flags,
            )
            names = (value.co_names, value.co_varnames, value.co_freevars)
            return _spelled(
                (value.co_code, value.co_exceptiontable, value.co_consts, names, counts)
            )
        case tuple():
            return f"({','.join(map(_spelled, value))})"
        case frozenset():
            return f"{{{','.join(sorted(map(_spelled, value)))}}}"
        case bool() | str() | bytes() | float() | complex():
            return ascii(value)
        case int():
            return hex(value)
        case _:
            return type(value).__qualname__


def imported_among(names: Collection[str], file: Path) -> set[str]:
    """Which of these top-level modules a source file imports, inside functions too."""
    try:
        text = file.read_bytes()
        if not any(name.encode() in text for name in names):
            return set()
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported.append(node.module)
    return {name.partition(".")[0] for name in imported}.intersection(names)


def is_installed(path: str) -> bool:
    """Whether it lies in the standard library or in a site-packages folder."""
    return os.path.realpath(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    standard = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
    folders = (*standard, *site.getsitepackages(), site.getusersitepackages())
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
