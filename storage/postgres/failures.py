"""Which of the server's errors may pass, and the refusals for the rest."""

import re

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
_DENIAL = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|permission denied for|no such user"
    r'|role ".*" (does not exist|is not permitted to log in)'
)
_NO_DATABASE = re.compile(r'database ".*" does not exist|no such database')
_BAD_OPTION = re.compile(r"invalid (\S+ value|port number)|bad value for|could not match \d+")


def is_out_of_date(error: psycopg.Error) -> bool:
    return error.sqlstate in (OUT_OF_DATE, MUST_REPORT)


def is_conflict(error: psycopg.Error) -> bool:
    """The statement was rolled back, and another try may succeed at once."""
    return error.sqlstate in _CONFLICTS


def is_away(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError) or type(error) is psycopg.DatabaseError
    return error.sqlstate.startswith(("08", "57P", "25P03", "53300", *_SCHEMA_IS_GONE))


def may_be_failover(error: psycopg.Error) -> bool:
    return error.sqlstate in (_READ_ONLY, _CANCELLED)


def cause(error: psycopg.Error) -> str:
    """Only the first line. The later ones may quote a statement's values."""
    line, *later = str(error).split("\n")
    if error.sqlstate is None:  # With several hosts, psycopg lists why each one failed.
        each = [row.split("': ")[-1] for row in later if row.startswith("- host")]
        line = "; ".join(dict.fromkeys(each)) or line
    line = line.replace("connection failed: ", "").replace("FATAL: ", "")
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
    if code == _FORBIDDEN:
        return Refusal(
            "store.denied",
            f"The role lacks a right in the store {address}: {why}. To run flows, it must own the "
            f"schema {address.schema} or be allowed to create it. To read, it needs USAGE on that "
            "and SELECT on its tables.",
        )
    if code is None and _DENIAL.search(why):
        return Refusal(
            "store.denied",
            f"The server of the store {address} refused this role: {why}. Check its name, and its "
            "password in the URL or in PGPASSWORD.",
        )
    if isinstance(error, psycopg.DataError):
        return Refusal("option.invalid", f"The store can't look that up: {why}.")
    if code is None and _NO_DATABASE.search(why):
        message = f"The store {address} can't be opened: {why}. Check its name, or create it."
        return Refusal("store.invalid", message)
    if code is None and _BAD_OPTION.search(why):
        return Refusal("store.invalid", f"The URL of the store {address} is not valid: {why}.")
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


def unparsed(address: Address, error: Exception) -> Refusal:
    """The error may quote the password. So may a parameter's name, after `password=a&`."""
    unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
    is_safe = not re.search(r"(password|secret|key)=", address.url, re.IGNORECASE)
    why = f": libpq has no parameter {unknown[1]}" if unknown and is_safe else ""
    return Refusal(
        "store.invalid",
        f"The URL of the store {address} is not valid{why}. After its ?, give only `schema` and "
        "libpq's parameters. In a password, write % as %25, & as %26 and a space as %20.",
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
