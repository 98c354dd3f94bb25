"""Importing another checkout's modules beside those of the same names that this process has.

Each is imported under its name with the mark of a copy, which stored names leave out. Their own
`import` statements lead to those copies, even inside a function that runs much later.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import Any

from affidavit.contracts.class_names import COPY_MARK
from affidavit.flows.sources import is_installed


class Checkout:
    """The modules in one folder, and their finder for `sys.meta_path`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._mark = COPY_MARK + sha256(bytes(root)).hexdigest()[:8]
        self._has = cache(self._look_for)
        self._builtins = vars(builtins) | {"__import__": self._import}

    def _look_for(self, name: str) -> bool:
        if name == "affidavit" or name in sys.stdlib_module_names:
            return False
        here = machinery.PathFinder.find_spec(name, [str(self._root)])
        if here is None or here.origin is not None:
            return here is not None
        # As in Python, a folder with no `__init__.py` hides no package.
        other = util.find_spec(name)
        return other is None or not (
            other.origin or any(map(is_installed, other.submodule_search_locations or ()))
        )

    def import_module(self, name: str) -> ModuleType:
        """What it does to `sys.path` is undone, so that no other flow can import its code."""
        if not any(type(one) is Checkout and one._root == self._root for one in sys.meta_path):
            sys.meta_path.insert(0, self)
        path, before = list(sys.path), set(sys.modules)
        try:
            return importlib.import_module(self._copy_of(name))
        finally:
            sys.path[:] = path
            for added in sys.modules.keys() - before:
                if self._mark not in added and self._holds(sys.modules[added]):
                    del sys.modules[added]

    def _holds(self, module: object) -> bool:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        return bool(file and Path(file).is_relative_to(self._root) and not is_installed(file))

    def _copy_of(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        return f"{top}{self._mark}{dot}{rest}" if self._has(top) else name

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        return __import__(name if level else self._copy_of(name), globals, locals, fromlist, level)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if not fullname.partition(".")[0].endswith(self._mark):
            return None
        last = fullname.rpartition(".")[2].removesuffix(self._mark)
        if (found := machinery.PathFinder.find_spec(last, path or [str(self._root)])) is None:
            return None
        if found.origin is None:
            spec = machinery.ModuleSpec(fullname, None, is_package=True)
            folders = path or [str(self._root)]
            spec.submodule_search_locations = [str(Path(folder, last)) for folder in folders]
            return spec
        is_source = isinstance(found.loader, machinery.SourceFileLoader)
        loader = _Loader(fullname, found.origin, self._builtins) if is_source else None
        return util.spec_from_file_location(fullname, found.origin, loader=loader)


class _Loader(machinery.SourceFileLoader):
    def __init__(self, fullname: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(fullname, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
