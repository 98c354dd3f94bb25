"""Classes of the standard library, pydantic and numpy, each stored as a plain value.

A class is looked for among the modules that are loaded. None is imported.
"""

import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from attrs import frozen

from affidavit.contracts.values.locations import Fault, Unfit
from affidavit.contracts.values.stored import arrays, secret_fields

TAG = "$library"


class Parts(NamedTuple):
    value: Any
    """What a reader with no annotation gets, and what redaction searches."""
    details: Any = None
    """Plain JSON that rebuilding also needs. It holds none of the user's data."""


@frozen
class Conversion:
    module: str
    name: str
    take_apart: Callable[[Any], tuple[Any, Any]]
    put_together: Callable[[Any, Any, Any], Any]
    """Takes the class, the value and the details."""
    sample: Any = None
    """The value of a plain instance, for those that handwritten data can spell as their value."""

    @property
    def label(self) -> str:
        return f"{self.module.partition('.')[0]}.{self.name}"

    @property
    def cls(self) -> Any:
        return getattr(sys.modules.get(self.module), self.name, None)

    @property
    def is_secret(self) -> bool:
        return self.put_together is secret_fields.put_together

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
        Conversion("pydantic.types", name, secret_fields.take_apart, secret_fields.put_together)
        for name in ("SecretStr", "SecretBytes", "Secret")
    ),
    Conversion("numpy", "ndarray", arrays.array_parts, arrays.array_of),
    Conversion("numpy", "generic", arrays.scalar_parts, arrays.scalar_of),
)
BY_LABEL = {conversion.label: conversion for conversion in CONVERSIONS}


@lru_cache(maxsize=1024)
def conversion_of(kind: Any) -> Conversion | None:
    """`None` for a user's subclass too, which would come back as its base."""
    if arrays.is_scalar_type(kind):
        return BY_LABEL["numpy.generic"]
    kind = secret_fields.stands_for(kind)
    return next((conversion for conversion in CONVERSIONS if conversion.cls is kind), None)


def loaded_classes() -> Iterator[type]:
    return (cls for conversion in CONVERSIONS if (cls := conversion.cls) is not None)
