"""Where a store is: in a folder, or in a schema of a PostgreSQL database."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal

_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):(/+)")
_POSTGRESQL = re.compile(r"postgres(ql)?(\+\w+)?")
"""SQLAlchemy's URLs name a driver."""
_PARTS = re.compile(r"(?:([^@/:]*)(?::[^@/]*)?@)?([^@/?]*)(/[^@?]*)?(?:\?([^@]*))?")
_HOSTS = re.compile(r"((\[[^]]*\]|[^:,]*)(:[0-9]*)?(,|$))*")
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
DEFAULT_SCHEMA = "affidavit"


@frozen
class Address:
    """As text it has no password, so it can be put in any message."""

    url: str = field(repr=False)
    """For libpq, with all that it holds but the schema."""
    schema: str
    shown: str

    def __str__(self) -> str:
        return self.shown


def place_of(store: str | os.PathLike[str] | None) -> Path | Address:
    """With no `store`, that in `AFFIDAVIT_STORE`, or else `.affidavit`."""
    chosen = os.fspath(store or os.environ.get("AFFIDAVIT_STORE") or ".affidavit")
    if (url := _URL.match(chosen)) is None:
        return Path(chosen).expanduser().absolute()
    if not _POSTGRESQL.fullmatch(url[1].lower()):
        raise _invalid(f"a store can't be kept in {url[1]}. Name a folder, or postgresql://")
    if len(url[2]) < 2:
        raise _invalid("it must begin with postgresql://. Give it as text, and not as a Path")
    return _parsed(chosen[url.start(2) + 2 :].strip())


def _parsed(rest: str) -> Address:
    """No refusal quotes it, since a stray `@` or `/` puts a password's end in another part."""
    parts = _PARTS.fullmatch(rest)
    if parts is None or not _HOSTS.fullmatch(parts[2]) or not rest.isprintable():
        raise _invalid(
            "it has the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a name or a "
            "password, write @ as %40, / as %2F and % as %25"
        )
    user, hosts, database, query = parts.groups("")
    schema, others = DEFAULT_SCHEMA, []
    for pair in filter(None, query.split("&")):
        if pair.startswith("schema="):
            schema = unquote(pair.removeprefix("schema="))
        else:
            others.append(pair)
    if not _SCHEMA.fullmatch(schema):
        raise _invalid("its schema must have up to 63 of a-z, 0-9 and _, and begin with a letter")
    before_query = rest[: parts.start(4) - 1] if parts[4] is not None else rest
    url = f"postgresql://{before_query}{'?' * bool(others)}{'&'.join(others)}"
    named = "" if schema == DEFAULT_SCHEMA else f"?schema={schema}"
    return Address(url, schema, f"postgresql://{user}{'@' * bool(user)}{hosts}{database}{named}")


def _invalid(why: str) -> Refusal:
    return Refusal("store.invalid", f"The store's URL is not valid: {why}.")
