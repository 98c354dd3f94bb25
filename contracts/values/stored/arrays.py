"""numpy's arrays and scalars as plain lists and numbers. numpy is used only if it is loaded."""

import math
import re
import sys
from typing import Any

from affidavit.contracts.values.bulk import MAX_ITEMS
from affidavit.contracts.values.locations import Fault

_EXACT_DTYPE = re.compile(r"[<>|](?:b1|[iu][1248]|f[248]|c8|c16|O|[US]\d{1,7}|[Mm]8(?:\[\w+\])?)")
"""Those whose items Python's own types hold without loss."""

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def is_scalar_type(kind: Any) -> bool:
    base = getattr(sys.modules.get("numpy"), "generic", ())
    return isinstance(kind, type) and issubclass(kind, base) and kind.__module__ == "numpy"


def number_type(kind: type) -> type:
    """Python's own type for one of numpy's numbers. Any other class is given back."""
    if not is_scalar_type(kind):
        return kind
    try:
        return _PYTHON_TYPES.get(sys.modules["numpy"].dtype(kind).kind, kind)
    except TypeError:  # An abstract one, such as `floating`.
        return kind


def array_parts(array: Any) -> tuple[Any, Any]:
    dtype = array.dtype
    if not _EXACT_DTYPE.fullmatch(dtype.str):
        raise Fault(
            f"its dtype, {dtype.name}, has no stored form. Convert it with astype or tolist"
        )
    if math.prod(size or 1 for size in array.shape) > MAX_ITEMS:
        raise Fault(f"this array has more than {MAX_ITEMS:,} items. Split it, or store it as bytes")
    if dtype.kind in "Mm":  # `tolist` would give dates for some units, and numbers for others.
        native = array.astype(dtype.newbyteorder("="))
        array = native.astype(str if dtype.kind == "M" else "int64")
    return array.tolist(), {"dtype": dtype.str, "shape": list(array.shape)}


def array_of(_: Any, nested: Any, details: Any) -> Any:
    numpy, dtype, shape = sys.modules["numpy"], details["dtype"], details["shape"]
    if not _EXACT_DTYPE.fullmatch(dtype):
        raise ValueError
    items = [nested]
    for _size in shape:
        items = [item for row in items for item in row]
    if dtype[1] == "O":
        return numpy.fromiter(items, dtype, len(items)).reshape(shape)
    if dtype[1] in "US" and any(len(item) > int(dtype[2:]) for item in items):
        dtype = dtype[:2]  # A mask can be longer than the text that it replaced.
    return numpy.array(items, dtype).reshape(shape)


def scalar_parts(scalar: Any) -> tuple[Any, Any]:
    value, details = array_parts(sys.modules["numpy"].asarray(scalar))
    return value, {"dtype": details["dtype"]}


def scalar_of(cls: Any, value: Any, details: Any) -> Any:
    return array_of(cls, value, {"dtype": details["dtype"], "shape": []})[()]
