"""Importing the user's modules with `importlib`, and reporting how that failed.

Python keeps one module of each name for the life of a process, and nothing here replaces one. A
file that is asked for by its path gets another name if its own is taken. Where an `import` would
give another folder's module, or one that has been edited since, loading is refused.
"""

import importlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from glob import glob
from hashlib import sha256
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType

from affidavit.contracts.class_names import COPY_MARK, stored_module
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.flows.checkouts import Checkout
from affidavit.flows.sources import imported_among, is_installed

_importing = ContextVar("importing", default=False)
_isolating = ContextVar("isolating", default=False)
_loaded_by_modules: set[str] = set()
"""The files that a module has loaded by their paths, and whose old code it may therefore hold."""


class _SourceLoader(machinery.SourceFileLoader):
    """Keeps the text that it ran. It reads no .pyc, which can miss an edit within one second."""

    text: bytes | None = None

    def get_code(self, fullname: str | None) -> CodeType:
        self.text = self.get_data(self.path)
        linecache.cache.pop(self.path, None)
        return compile(self.text, self.path, "exec", dont_inherit=True)

    def is_edited(self) -> bool:
        return Path(self.path).is_file() and self.get_data(self.path) != self.text


class _FolderFinder(machinery.FileFinder):
    """Finds the modules in a flow's folder. An `email.py` there doesn't hide the standard one."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
        )
        self.aliases: dict[str, str] = {}
        """The files that can't be imported by their own names, by the names made up for them."""

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if file := self.aliases.get(fullname):
            loader = _SourceLoader(fullname, file)
            return util.spec_from_file_location(fullname, file, loader=loader)
        spec = None if fullname in sys.stdlib_module_names else super().find_spec(fullname, target)
        for package in (spec and spec.submodule_search_locations) or ():
            _finder_of(package)
        return spec


def absolute(name: str, folder: Path = Path()) -> Path:
    """Each ".." is dropped before any link is followed."""
    return Path(os.path.abspath(folder / os.path.expanduser(name)))


def import_file(path: Path) -> ModuleType:
    """`path` is absolute. Its siblings can be imported, and so can its package if it has one."""
    if not os.path.isfile(path):
        raise missing_file(path)
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts, root = [root.name, *parts], root.parent
    name = ".".join(parts)
    if checkout := _checkout_at(root):
        if "." in path.stem:
            raise Refusal(
                "flow.invalid", f"{path} can't be isolated. Leave the dot out of its name."
            )
        with _users_code(str(path)):
            return checkout.import_module(name)
    if root != path.parent:
        _put_on_path(path.parent)
    _put_on_path(root, wanted=None if root == path.parent else parts[0])
    if _importing.get():
        _loaded_by_modules.add(str(path))
    _refuse_edited([root, path.parent], wanted=None if root == path.parent else parts[0])
    with _users_code(str(path)):
        if (alias := _free_name(name, path)) != name:
            _finder_of(str(path.parent)).aliases[alias] = str(path)
        return importlib.import_module(alias)


@contextmanager
def isolating() -> Iterator[None]:
    """Within it, a folder that isn't on `sys.path` stays off it, and gets modules of its own."""
    outer = _isolating.set(True)
    try:
        yield
    finally:
        _isolating.reset(outer)


def _checkout_at(root: Path) -> Checkout | None:
    is_apart = _isolating.get() and str(root) not in sys.path
    return Checkout(root) if is_apart else None


def _free_name(name: str, path: Path) -> str:
    """`name`, unless that means another module or an earlier text of this file."""
    if not _leads_to(name, path):
        if "." not in name and name != "__main__" and _imported_from(name):
            return _name_of_copy(name, path)
        name = f"{path.stem.replace('.', '_')}_{sha256(bytes(path)).hexdigest()[:8]}"
    loader = _attribute(sys.modules.get(name), "__loader__")
    is_stale = isinstance(loader, _SourceLoader) and loader.is_edited()
    return _name_of_copy(name, path) if is_stale else name


def _name_of_copy(name: str, path: Path) -> str:
    return f"{name}{COPY_MARK}{sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"


def import_named(name: str, folder: Path) -> ModuleType:
    """An installed module, or one in `folder`."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise missing_file(folder / name)
    if (checkout := _checkout_at(folder)) is None:
        _put_on_path(folder, wanted=name.partition(".")[0])
        _refuse_edited([folder], wanted=name.partition(".")[0])
    with _users_code(name):
        try:
            return (checkout or importlib).import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{stored_module(str(error.name))}."):
                raise
    raise Refusal(
        "flow.not_found",
        f"There is no module {name!r}, installed or in {str(folder)!r}. A file's name ends in .py."
        + suggestion(name, (file.stem for file in folder.glob("*.py"))),
    )


def missing_file(path: Path) -> Refusal:
    beside = glob("*", root_dir=path.parent) if os.path.isdir(path.parent) else []
    return Refusal(
        "flow.not_found",
        f"There is no file {str(path)!r}.{suggestion(path.name, set(beside) - {path.name})}",
    )


def _refuse_edited(folders: list[Path], wanted: str | None) -> None:
    """Refuse if code in `folders` could reach a module that has been edited since it was loaded.

    `wanted` is a top-level module that is about to be imported by its name.
    """
    loaders = (_attribute(module, "__loader__") for module in list(sys.modules.values()))
    ours = [loader for loader in loaders if isinstance(loader, _SourceLoader)]
    if not (edited := [loader for loader in ours if loader.is_edited()]):
        return
    # The modules in `folders`, and those that they import from other flows' folders.
    code = [path for folder in folders for path in _modules_in(folder).values()]
    unreached = {loader.name.partition(".")[0] for loader in ours}
    while reached := {name for name in unreached if name == wanted or _is_imported(name, code)}:
        unreached -= reached
        code += filter(None, map(_imported_from, reached))
    for loader in edited:
        if loader.name.partition(".")[0] not in unreached or loader.path in _loaded_by_modules:
            raise Refusal(
                "flow.invalid",
                f"{loader.path} has been edited since this process imported it, so the old code "
                "would run. Restart the process.",
            )


def _attribute(module: object, name: str) -> object:
    """Not `getattr`, which would wake a lazy module."""
    return vars(module).get(name) if type(module) is ModuleType else None


def _finder_of(folder: str) -> _FolderFinder:
    finder = sys.path_importer_cache.get(folder)
    if not isinstance(finder, _FolderFinder):
        finder = sys.path_importer_cache[folder] = _FolderFinder(folder)
    finder.invalidate_caches()
    return finder


def _put_on_path(folder: Path, wanted: str | None = None) -> None:
    """Put `folder` first on `sys.path`, for good: a step may import a sibling when it runs.

    `wanted` is a top-level module that is about to be imported by its name.
    """
    _refuse_clash(folder, wanted)
    entry = str(folder)
    sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
    _finder_of(entry)


def _refuse_clash(folder: Path, wanted: str | None) -> None:
    """Refuse if an import could mean either a module in `folder` or another of the user's."""
    own = _modules_in(folder)
    rivals: list[tuple[Path | None, str, dict[str, Path]]] = [
        (_imported_from(name), name, {}) for name in own
    ]
    for entry in sys.path:
        if isinstance(sys.path_importer_cache.get(entry), _FolderFinder):
            theirs = _modules_in(Path(entry))
            rivals += [(theirs[name], name, theirs) for name in own if name in theirs]
    for rival, name, beside in rivals:
        if rival is None or rival.resolve() == own[name].resolve():
            continue
        if name == wanted or _is_imported(name, [*own.values(), *beside.values()]):
            raise Refusal(
                "flow.invalid",
                f"{own[name]} and {rival} are both the module {name!r}, and a process can have "
                "only one. Rename one, or load the two flows in separate processes.",
            )


def _modules_in(folder: Path) -> dict[str, Path]:
    """The file or the package of each name that an import would find there."""
    files = (
        Path(name) for pattern in ("*.py", "*/*.py") for name in glob(pattern, root_dir=folder)
    )
    found = {file.parts[0].removesuffix(".py"): folder / file.parts[0] for file in files}
    return {name: path for name, path in found.items() if name not in sys.stdlib_module_names}


def _imported_from(name: str) -> Path | None:
    """The file or the package that `name` already means, unless that is an installed one."""
    file = _attribute(sys.modules.get(name), "__file__")
    if not isinstance(file, str) or name == "affidavit" or is_installed(file):
        return None
    return Path(file).parent if Path(file).stem == "__init__" else Path(file)


def _is_imported(name: str, modules: list[Path]) -> bool:
    files = (file for one in modules for file in (one.rglob("*.py") if one.is_dir() else [one]))
    return any(imported_among([name], file) for file in files)


def _leads_to(name: str, path: Path) -> bool:
    if "." in path.stem or name == "__main__":
        return False
    try:
        spec = util.find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise
    return (
        spec is not None
        and spec.origin is not None
        and Path(spec.origin).resolve() == path.resolve()
    )


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    outer = _importing.set(True)
    try:
        yield
    except (Exception, SystemExit) as error:
        code = error.code if isinstance(error, Refusal) else "flow.invalid"
        advice = ""
        if isinstance(error, SystemExit):
            advice = '\nPut what only a script should do under `if __name__ == "__main__":`.'
        raise Refusal(
            code, f"Importing {what} failed:\n{_users_traceback(error)}{advice}"
        ) from None
    finally:
        _importing.reset(outer)


def _users_traceback(error: BaseException) -> str:
    packages = ("affidavit", "affidavit.actors", "affidavit.contracts", "importlib")
    ours = (
        *(f"{folder}/" for name in packages for folder in sys.modules[name].__path__),
        "<frozen importlib",
        "<attrs generated",
        contextmanager.__code__.co_filename,
    )
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(ours)]
        pending.extend(filter(None, (part.__cause__, part.__context__, *(part.exceptions or ()))))
    return "".join(report.format()).rstrip()
