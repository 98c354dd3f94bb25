"""Which of the server's errors may pass, and the refusals for the rest."""

import psycopg

from affidavit.contracts.refusals import Refusal
from affidavit.storage.addresses import Address

OUT_OF_DATE, MUST_REPORT = "AF001", "AF002"
"""What our own functions raise."""
_CONFLICTS = ("40001", "40P01", "55P03")
_SCHEMA_IS_GONE = ("3F000", "42P01", "42883", "P0002")
"""As while it is being restored."""
_READ_ONLY, _CANCELLED, _FULL, _FORBIDDEN = "25006", "57014", "53100", "42501"
# libpq gives no code when it can't connect.
_DENIALS = ("authentication failed", "no password supplied", "pg_hba.conf", "permission denied")


def is_conflict(error: psycopg.Error) -> bool:
    """The statement was rolled back, and another try may succeed at once."""
    return error.sqlstate in _CONFLICTS


def is_away(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError) or type(error) is psycopg.DatabaseError
    return error.sqlstate.startswith(("08", "57P", "53300", *_SCHEMA_IS_GONE))


def may_be_failover(error: psycopg.Error) -> bool:
    return error.sqlstate in (_READ_ONLY, _CANCELLED)


def cause(error: psycopg.Error) -> str:
    """Only the first line. The later ones may quote a statement's values."""
    line = str(error).partition("\n")[0].removeprefix("connection failed: ")
    return " ".join(line.split()).rstrip(".") or type(error).__name__


def refusal_for(address: Address, error: psycopg.Error) -> Refusal:
    code, why, kept = error.sqlstate, cause(error), "Nothing that was acknowledged is lost."
    if code == _FULL:
        return Refusal(
            "store.full",
            f"The server of the store {address} has run out of disk. {kept} "
            "Free some space, open the store again and resume its runs.",
        )
    if code == _READ_ONLY:
        return Refusal(
            "store.readonly",
            f"The server of the store {address} is read-only, so it runs nothing. {kept} "
            "Name the primary, or add target_session_attrs=read-write to a URL with several hosts.",
        )
    if code == _FORBIDDEN or (code is None and any(words in why for words in _DENIALS)):
        return Refusal(
            "store.denied",
            f"The server of the store {address} refused this role: {why}. Check the name and the "
            "password, and that the role owns the schema or may create it.",
        )
    if isinstance(error, psycopg.DataError):
        return Refusal("option.invalid", f"The store can't look that up: {why}.")
    if code is None and "does not exist" in why:
        return Refusal("store.invalid", f"The store {address} can't be opened: {why}. Create it.")
    if is_away(error):
        return unreachable(address, why)
    return Refusal(
        "store.io",
        f"The store {address} failed: {why}. {kept} Fix the cause, open the store again and resume "
        "its runs.",
    )


def unreachable(address: Address, why: str) -> Refusal:
    return Refusal(
        "store.unreachable",
        f"The store {address} can't be reached: {why}. Check its address and its server.",
    )


def unparsed(address: Address) -> Refusal:
    return Refusal(
        "store.invalid",
        f"The URL of the store {address} is not valid. After its ?, give only `schema` and libpq's "
        "parameters. In a password, write % as %25 and a space as %20.",
    )


def newer(address: Address, found: int, ours: int) -> Refusal:
    return Refusal(
        "store.newer",
        f"The store {address} was written by a newer version: its schema has version {found}, and "
        f"ours is {ours}. Upgrade Affidavit.",
    )


def behind(address: Address, what: str) -> Refusal:
    return Refusal(
        "store.behind",
        f"The store {address} runs nothing, because {what}, and a write could be repeated. It can "
        "still be read and audited. Bring back the lost commits, or go on from a backup of it.",
    )


def moved(address: Address, target: str) -> Refusal:
    return Refusal("store.moved", f"The store {address} was moved to {target}. Open that one.")
