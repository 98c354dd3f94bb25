"""What a worker is told before it claims a job: which code to load, and how to know it."""

import os
import sys
from functools import lru_cache

from affidavit.contracts.plans.plan import code_fingerprint
from affidavit.contracts.plans.program import Program
from affidavit.contracts.values.jsontext import Json


@lru_cache(maxsize=64)
def code_of(program: Program) -> Json:
    """A worker may have the flow's file under its working directory, in place, or installed."""
    origin = program.origin or ""
    file, _, variable = origin.rpartition(":") if ".py:" in origin else (origin, "", "")
    modules = modules_from(file)
    targets = [os.path.relpath(origin), origin] if origin else []
    targets += [f"{name}:{variable}" for name in modules if variable and name != "__main__"]
    return {
        "flow": program.plan.manifest.name,
        "fingerprint": code_fingerprint(program.plan.manifest),
        "targets": targets,
        "is_script": "__main__" in modules,
    }


def modules_from(file: str) -> list[str]:
    return [
        name
        for name, module in list(sys.modules.items())
        if isinstance(own := getattr(module, "__dict__", {}).get("__file__"), str)
        and os.path.abspath(own) == file
    ]
