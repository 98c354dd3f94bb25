"""Working out the `file.py:name` that would load a flow which was made directly in Python."""

import os
from types import FrameType
from typing import Any


def declaring_modules(caller: FrameType) -> list[tuple[str, dict[str, Any]]]:
    """The file and globals of the code that makes a flow, and of the module that is running it."""
    frame = caller
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    return [
        (os.path.abspath(file), scope)
        for scope in (caller.f_globals, frame.f_globals)
        if isinstance(file := scope.get("__file__"), str) and not file.startswith("<")
    ]


def found_origin(flow: object, modules: list[tuple[str, dict[str, Any]]]) -> str | None:
    for file, scope in modules:
        for name, value in list(scope.items()):
            if value is flow:
                return f"{file}:{name}"
    return modules[0][0] if modules else None
