"""Importing the user's modules from their source as it is now, and reporting how that failed."""

import importlib
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from hashlib import sha256
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType

from affidavit.contracts.refusals import Refusal, suggestion


class _SourceLoader(machinery.SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps a file's size and second."""

    text: bytes | None = None

    def get_code(self, fullname: str | None) -> CodeType:
        self.text = self.get_data(self.path)
        linecache.cache.pop(self.path, None)
        return compile(self.text, self.path, "exec", dont_inherit=True)

    def is_stale(self) -> bool:
        return Path(self.path).is_file() and self.get_data(self.path) != self.text


class _Siblings(machinery.FileFinder):
    """Finds the modules beside a flow. An `email.py` there must not hide the standard one."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = None if fullname in sys.stdlib_module_names else super().find_spec(fullname, target)
        for folder in (spec and spec.submodule_search_locations) or ():
            sys.path_importer_cache[folder] = _Siblings(folder)
        return spec


def forget_edited() -> None:
    """If a module that was loaded here has been edited, load it and its importers anew."""
    loaded = _loaded()
    if any(loader.is_stale() for loader in loaded.values()):
        for name in loaded:
            del sys.modules[name]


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
    with _users_code(str(path)):
        if root != path.parent:
            _search(path.parent)
        _search(root, keep=name)
        if _leads_to(name, path):
            return importlib.import_module(name)
        return _import_apart(path)


def import_named(name: str, folder: Path) -> ModuleType:
    """An installed module, or one in `folder`."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise missing_file(folder / name)
    _search(folder)
    with _users_code(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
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


def _loaded() -> dict[str, _SourceLoader]:
    # Not getattr: that would wake lazy modules.
    return {
        name: loader
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and isinstance(loader := vars(module).get("__loader__"), _SourceLoader)
    }


def _search(folder: Path, keep: str = "") -> None:
    """Put `folder` first on the path, for good: a step may import a sibling when it runs."""
    entry = str(folder)
    sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
    finder = sys.path_importer_cache[entry] = _Siblings(entry)
    # Another flow's `tools.py` must not stand in for this one's.
    loaded = _loaded()
    for name, loader in loaded.items():
        if "." in name or name == keep:
            continue
        if (own := finder.find_spec(name)) and own.origin not in (None, loader.path):
            for shadowed in [key for key in loaded if key.partition(".")[0] == name]:
                del sys.modules[shadowed]
            if apart := sys.modules.get(_name_apart(Path(own.origin or ""))):
                sys.modules[name] = apart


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


def _name_apart(path: Path) -> str:
    return f"{path.stem.replace('.', '_')}_{sha256(bytes(path)).hexdigest()[:8]}"


def _import_apart(path: Path) -> ModuleType:
    """For a file whose own name means another module."""
    name = _name_apart(path)
    if name not in sys.modules:
        loader = _SourceLoader(name, str(path))
        spec = machinery.ModuleSpec(name, loader, origin=str(path))
        spec.has_location = True
        module = sys.modules[name] = util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _users_code(what: str) -> Iterator[None]:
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
