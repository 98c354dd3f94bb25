"""The names by which records and messages to workers refer to a class.

A user's class goes by its module and qualified name. One of Affidavit's goes by its package in
place of its module: `affidavit.integrations.<name>` for an integration's, and `affidavit` for any
other. So our modules can be moved without changing what a step catches from an old record.
"""

import re
import sys
from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)

_PINNED = "__affidavit_name__"

COPY_MARK = "__copy_"
"""A flow's file whose module name is taken is imported with this and a hash after that name.
Stored names leave both out, so that they don't depend on what else a process has loaded."""
_COPY_SUFFIX = re.compile(rf"{COPY_MARK}[0-9a-f]{{8}}(?=\.|\Z)")


def stored_name(cls: type) -> tuple[str, str]:
    # An extension's class may have no `__module__`, or one that is not a string.
    module = getattr(cls, "__module__", "")
    module = module if isinstance(module, str) else ""
    return vars(cls).get(_PINNED) or (stored_module(module), cls.__qualname__)


def stored_module(module: str) -> str:
    """Readers apply it too, because format 1 stored the whole path of our modules."""
    if not is_ours(module):
        return _COPY_SUFFIX.sub("", module)
    parts = module.split(".")
    return ".".join(parts[: 3 if parts[1:2] == ["integrations"] else 1])


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "affidavit"


def public_class(module: str, name: str) -> type | None:
    """The class that `affidavit` exports under a stored name. It loads each at its first use."""
    found = getattr(sys.modules[module], name, None) if module == "affidavit" else None
    return found if isinstance(found, type) else None


def stored_as(package: str, name: str) -> Callable[[C], C]:
    """Pin a class's stored name, so that it can also be renamed or moved to another package.

    Use it on each private class that a tool can raise. A public class's name can't change anyway.
    """

    def pin(cls: C) -> C:
        setattr(cls, _PINNED, (package, name))
        return cls

    return pin
