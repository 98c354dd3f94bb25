"""Classes of the standard library, pydantic and numpy, each stored as a plain value.

A class is looked for among the modules that are loaded. None is imported.
"""

import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from attrs import frozen

from affidavit.contracts.limits import MAX_ITEMS
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.locations import Fault, Unfit

TAG = "$library"


class Parts(NamedTuple):
    value: Any
    """What a reader with no annotation gets, and what redaction searches."""
    details: Any = None
    """Plain JSON that rebuilding also needs. It holds none of the user's data."""


@frozen
class Conversion:
    """How the instances of one class become a plain value, and come back."""

    module: str
    name: str
    take_apart: Callable[[Any], tuple[Any, Any]]
    put_together: Callable[[Any, Any, Any], Any]
    """Takes the class, the value and the details."""
    sample: Any = None
    """The value of a plain instance, if JSON or TOML data may give one as its value."""

    @property
    def label(self) -> str:
        return f"{self.module.partition('.')[0]}.{self.name}"

    @property
    def cls(self) -> Any:
        return getattr(sys.modules.get(self.module), self.name, None)

    @property
    def is_secret(self) -> bool:
        return self.put_together is _secret

    def rebuilt(self, value: Any, details: Any = None) -> Any:
        if (cls := self.cls) is None:
            raise Unfit(
                f"it is a {self.label}, and {self.module} isn't loaded. Import that at the top "
                "of the flow's module"
            )
        try:
            return self.put_together(cls, value, details)
        except Exception:  # Each class has its own errors, and they quote the value.
            raise Fault(f"it is not a valid {self.label}") from None


# The standard library, and pydantic's URLs


def _called(cls: Any, value: Any, _: Any) -> Any:
    return cls(value)


def _from_text(cls: Any, text: Any, _: Any) -> Any:
    return cls(_exactly(str, text))


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _text_parts(value: Any) -> Parts:
    return Parts(str(value))


def _url_parts(url: Any) -> Parts:
    """Parsing gives an empty path a slash, unless a model's configuration said not to."""
    text = str(url)
    for details in (None, "empty path"):
        with suppress(ValueError):
            if str(_url(type(url), text, details)) == text:
                return Parts(text, details)
    raise Fault(f"this {type(url).__name__} would come back as another. Store its text")


def _url(cls: Any, text: Any, has_empty_path: Any) -> Any:
    if not has_empty_path:
        return cls(_exactly(str, text))
    core = sys.modules["pydantic_core"]
    parser = core.MultiHostUrl if hasattr(cls, "hosts") else core.Url
    parsed = parser(text, preserve_empty_path=True)
    return parsed if cls is parser else cls(parsed)


_FACTORIES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (list, set, dict, tuple, frozenset, int, float, bool, str, bytes, Decimal)
} | {kind.__name__: kind for kind in (Counter, OrderedDict, deque)}


def _defaultdict_parts(mapping: Any) -> Parts:
    factory = mapping.default_factory
    name = getattr(factory, "__name__", None)
    if factory is not None and _FACTORIES.get(name or "") is not factory:
        raise Fault(
            "it is a defaultdict whose default_factory is code, which is never stored. Use a "
            "built-in type such as list or int, or convert it to a dict"
        )
    return Parts(dict(mapping), name)


def _defaultdict(cls: Any, items: Any, factory: Any) -> Any:
    return defaultdict(None if factory is None else _FACTORIES[factory], _exactly(dict, items))


def _counter_parts(counter: Any) -> Parts:
    if vars(counter):
        raise Fault("this Counter has attributes, which would be lost. Convert it to a dict")
    return Parts(dict(counter))


# numpy

_EXACT_DTYPE = re.compile(r"[<>|](?:b1|[iu][1248]|f[248]|c8|c16|O|[US]\d{1,7}|[Mm]8(?:\[\w+\])?)")
"""Those whose items Python's own types hold without loss."""

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def _is_numpy_scalar(kind: Any) -> bool:
    base = getattr(sys.modules.get("numpy"), "generic", ())
    return isinstance(kind, type) and issubclass(kind, base) and kind.__module__ == "numpy"


def number_type(kind: type) -> type:
    """Python's own type for one of numpy's numbers. Any other class is given back."""
    if not _is_numpy_scalar(kind):
        return kind
    try:
        return _PYTHON_TYPES.get(sys.modules["numpy"].dtype(kind).kind, kind)
    except TypeError:  # An abstract one, such as `floating`.
        return kind


def _array_parts(array: Any) -> tuple[Any, Any]:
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


def _array(_: Any, nested: Any, details: Any) -> Any:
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


def _scalar_parts(scalar: Any) -> tuple[Any, Any]:
    value, details = _array_parts(sys.modules["numpy"].asarray(scalar))
    return value, {"dtype": details["dtype"]}


def _scalar(cls: Any, value: Any, details: Any) -> Any:
    return _array(cls, value, {"dtype": details["dtype"], "shape": []})[()]


# pydantic's secret types

SECRET_LABEL = "secret-field"
MASK = f"[redacted:{SECRET_LABEL}]"


def _secret_parts(secret: Any) -> tuple[Any, None]:
    """The value in the clear, if it is still known."""
    return MASK if isinstance(secret, _StandIn) else secret.get_secret_value(), None


def masked_secret(value: Any) -> Any:
    """An empty one gives nothing away, and code may ask whether it was set."""
    return value if type(value) in (str, bytes) and not value else MASK


def _secret(cls: Any, value: Any, _: Any) -> Any:
    return object.__new__(_stand_in(cls)) if type(value) is str and value == MASK else cls(value)


def _original_class(kind: Any) -> Any:
    return kind.__bases__[1] if isinstance(kind, type) and _StandIn in kind.__bases__ else kind


class _StandIn:
    """Mixed into one of pydantic's secret types, for a copy whose value was not stored."""

    def get_secret_value(self) -> str:
        # To write a model as JSON, pydantic asks for the value only to see whether it is empty.
        if sys._getframe(1).f_code.co_name == "_serialize_secret_field":
            return MASK
        raise self._no_value()

    def _no_value(self) -> Refusal:
        return Refusal(
            "value.unrebuildable",
            f"The value of this {type(self).__name__} was kept out of the record, so this copy "
            "doesn't have it. Pass af.Secret(name) to the tool that needs it, or have that tool "
            "fetch it.",
        )

    _secret_value = property(get_secret_value)

    def __eq__(self, other: object) -> bool:
        """pydantic's own would call it unequal to any secret that isn't such a copy."""
        if not isinstance(other, _original_class(type(self))):
            return NotImplemented
        raise self._no_value()

    def __hash__(self) -> int:
        raise self._no_value()

    def __bool__(self) -> bool:
        return True

    def _display(self) -> str:
        return "**********"


@cache
def _stand_in(cls: type) -> type:
    return type(cls.__name__, (_StandIn, cls), {})


_IP_SAMPLES = {
    "IPv4Address": "0.0.0.0",
    "IPv4Interface": "0.0.0.0/32",
    "IPv4Network": "0.0.0.0/32",
    "IPv6Address": "::",
    "IPv6Interface": "::/128",
    "IPv6Network": "::/128",
}
_URL_SCHEMES = {
    **dict.fromkeys(("AnyUrl", "AnyHttpUrl", "HttpUrl"), "https"),
    **dict.fromkeys(("AnyWebsocketUrl", "WebsocketUrl"), "wss"),
    "FileUrl": "file",
    "FtpUrl": "ftp",
    "AmqpDsn": "amqp",
    "ClickHouseDsn": "clickhouse",
    "CockroachDsn": "cockroachdb",
    "KafkaDsn": "kafka",
    "MariaDBDsn": "mariadb",
    "MongoDsn": "mongodb",
    "MySQLDsn": "mysql",
    "NatsDsn": "nats",
    "PostgresDsn": "postgres",
    "RedisDsn": "redis",
    "SnowflakeDsn": "snowflake",
}

CONVERSIONS = (
    Conversion("collections", "defaultdict", _defaultdict_parts, _defaultdict),
    Conversion(
        "collections",
        "Counter",
        _counter_parts,
        lambda cls, counts, _: cls(_exactly(dict, counts)),
    ),
    Conversion(
        "collections",
        "deque",
        lambda queue: Parts(list(queue), queue.maxlen),
        lambda cls, items, most: cls(_exactly(list, items), most),
    ),
    Conversion(
        "builtins",
        "complex",
        lambda number: Parts([number.real, number.imag]),
        lambda cls, pair, _: cls(*_exactly(list, pair)),
    ),
    Conversion(
        "fractions",
        "Fraction",
        lambda number: Parts([number.numerator, number.denominator]),
        lambda cls, pair, _: cls(*(_exactly(int, part) for part in pair)),
    ),
    Conversion(
        "re",
        "Pattern",
        lambda regex: Parts(regex.pattern, regex.flags),
        lambda _, pattern, flags: re.compile(pattern, (flags or 0) & ~re.DEBUG),
        "",
    ),
    *(
        Conversion("ipaddress", name, _text_parts, _from_text, sample)
        for name, sample in _IP_SAMPLES.items()
    ),
    *(
        Conversion("pydantic.networks", name, _url_parts, _url, f"{scheme}://example.com/")
        for name, scheme in _URL_SCHEMES.items()
    ),
    *(
        Conversion("pydantic_core", name, _url_parts, _url, "https://example.com/")
        for name in ("Url", "MultiHostUrl")
    ),
    Conversion(
        "pydantic.networks",
        "NameEmail",
        lambda address: Parts([address.name, address.email]),
        lambda cls, pair, _: cls(*_exactly(list, pair)),
    ),
    Conversion("pydantic.types", "ByteSize", lambda size: Parts(int(size)), _called, 0),
    *(
        Conversion("pydantic.types", name, _secret_parts, _secret)
        for name in ("SecretStr", "SecretBytes", "Secret")
    ),
    Conversion("numpy", "ndarray", _array_parts, _array),
    Conversion("numpy", "generic", _scalar_parts, _scalar),
)
BY_LABEL = {conversion.label: conversion for conversion in CONVERSIONS}


@lru_cache(maxsize=1024)
def conversion_of(kind: Any) -> Conversion | None:
    """`None` for a user's subclass too, which would come back as its base."""
    if _is_numpy_scalar(kind):
        return BY_LABEL["numpy.generic"]
    kind = _original_class(kind)
    return next((conversion for conversion in CONVERSIONS if conversion.cls is kind), None)


def loaded_classes() -> Iterator[type]:
    return (cls for conversion in CONVERSIONS if (cls := conversion.cls) is not None)
