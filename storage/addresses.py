"""Where a store is: in a folder, or in a schema of a PostgreSQL database."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from attrs import field, frozen

from affidavit.contracts.refusals import Refusal

_URL = re.compile(r"(?:jdbc:)?([A-Za-z][A-Za-z0-9+.-]+):(/+)")
_POSTGRESQL = re.compile(r"postgres(ql)?(\+\w+)?")
"""SQLAlchemy's URLs name a driver."""
_QUOTED = re.compile(r"""(["'`])\s*(.*?)\s*\1""", re.DOTALL)
"""As an env file of Docker's leaves it."""
_MISTYPED = re.compile(
    r"://|\bpostgres(ql)?(\+\w+)?(:|;|//|%3A)|:[^/\\]*@|\b(password|dbname)\s*=", re.IGNORECASE
)
_PARTS = re.compile(r"(?:([^@/:]*)(?::([^@/]*))?@)?([^@/?]*)(/[^@?]*)?(?:\?([^@]*))?")
_HOSTS = re.compile(r"((\[[^]]*\]|[^:,[]*)(:[0-9]*)?(,|$))*")
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
_PUBLIC = re.compile(
    r"(host|hostaddr|port|user|dbname|service|passfile|target_session_attrs|channel_binding"
    r"|require_auth|ssl|sslmode|sslrootcert|sslcert|sslkey|sslcrl)=[\w.,:/~%+-]*"
)
"""The parameters that say which server is meant and how to trust it. They hold no secret."""
_PASSWORD = re.compile(r"(postgres[\w+]*\W+[^\s:/@]*:)\S*(?=@)|(password=)\S*", re.IGNORECASE)
_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
DEFAULT_SCHEMA = "affidavit"


@frozen
class Address:
    """As text it has no password, so it can be put in any message."""

    url: str = field(repr=False)
    """For libpq, with all that it holds but the schema."""
    schema: str
    database: str
    """`url` without its secrets."""

    @property
    def shown(self) -> str:
        if self.schema == DEFAULT_SCHEMA:
            return self.database
        return f"{self.database}{'&' if '?' in self.database else '?'}schema={self.schema}"

    def __str__(self) -> str:
        return self.shown


def place_of(store: str | os.PathLike[str] | Address | None) -> Path | Address:
    """With no `store`, that in `AFFIDAVIT_STORE`, or else `.affidavit`."""
    if isinstance(store, Address):
        return store
    try:
        return _place(os.fspath(store or os.environ.get("AFFIDAVIT_STORE") or ".affidavit"))
    except Refusal as refusal:  # The frames below have the password among their locals.
        raise refusal.with_traceback(None) from None


def _place(chosen: str) -> Path | Address:
    text = quoted[2] if (quoted := _QUOTED.fullmatch(chosen.strip())) else chosen.strip()
    if (url := _URL.match(text)) is None:
        return _folder(chosen)
    if not _POSTGRESQL.fullmatch(url[1].lower()):
        raise _invalid(f"a store can't be kept in {url[1]}. Name a folder, or postgresql://")
    if len(url[2]) < 2:
        raise _invalid("it must begin with postgresql://. Give it as text, and not as a Path")
    return _parsed(text[url.start(2) + 2 :])


def is_like_url(text: str) -> bool:
    """Whether it seems meant for a server. A folder of that name might hold a password."""
    return bool(_MISTYPED.search(text)) and not os.path.isdir(os.path.expanduser(text))


def is_database_url(text: str) -> bool:
    return "postgres" in text.lower() and is_like_url(text)


def path_of(text: str) -> Path:
    """For a file or folder to be written. A database's URL would put its password in the name."""
    if is_database_url(text):
        raise Refusal("option.invalid", "That is a database's URL. Name a file or a folder.")
    return Path(os.path.expanduser(text)).absolute()


def without_passwords(text: str) -> str:
    """For a message that may quote a store's URL, which was typed in the wrong place."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}…", text)


def _folder(text: str) -> Path:
    if is_like_url(text):
        raise _invalid(f"give {_FORM} and nothing else. If you mean a folder, make it first")
    return Path(text).expanduser().absolute()


def _parsed(rest: str) -> Address:
    """No refusal quotes it, since a stray `@` or `/` puts a password's end in another part."""
    parts = _PARTS.fullmatch(rest)
    if parts is None or not rest.isprintable() or _is_garbled(*parts.groups("")[:4]):
        raise _invalid(
            f"it has the form {_FORM}?NAME=VALUE. In a name or a password, write @ as %40, / as "
            "%2F, ? as %3F and % as %25"
        )
    user, _, hosts, database, query = parts.groups("")
    schema, others = DEFAULT_SCHEMA, []
    for pair in filter(None, query.split("&")):
        if pair.startswith("schema="):
            schema = unquote(pair.removeprefix("schema="))
        else:
            others.append(pair)
    if not _SCHEMA.fullmatch(schema):
        raise _invalid("its schema must have up to 63 of a-z, 0-9 and _, and begin with a letter")
    before_query = rest[: parts.start(5) - 1] if parts[5] is not None else rest
    public = list(filter(_PUBLIC.fullmatch, others))
    shown = _url(f"{user}{'@' * bool(user)}{hosts}{database}", public)
    return Address(_url(before_query, others), schema, shown)


def _is_garbled(user: str, password: str, hosts: str, database: str) -> bool:
    """Whether a slip may have put a password in a part that messages show."""
    return bool(
        not _HOSTS.fullmatch(hosts)
        or re.search(r"[:;?=\s]", unquote(user))
        or re.search(r"\?\w+=", password)
        or re.search(r"[=;@]", unquote(hosts + database))
    )


def _url(before_query: str, pairs: list[str]) -> str:
    return f"postgresql://{before_query}{'?' * bool(pairs)}{'&'.join(pairs)}"


def _invalid(why: str) -> Refusal:
    return Refusal("store.invalid", f"The store's URL is not valid: {why}.")
