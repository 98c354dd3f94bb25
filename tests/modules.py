"""Standing in for a new process, in tests that load flows in this one."""

import sys
from types import ModuleType

from affidavit.flows.modules import _SourceLoader


def forget_flow_modules(keep=frozenset()):
    """Drops the modules that `load_flow` imported, so that it reads their files anew."""
    for name in sys.modules.keys() - keep:
        module = sys.modules[name]
        if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), _SourceLoader):
            del sys.modules[name]
