"""Comparing what a run held when it was stored with what it holds now, which may be more."""

from pathlib import Path

PROSE = {"reason", "message", "warnings"}
"""The runtime words these as it reads them, and may word them better."""


def lost_from(was, now, path="$"):
    """Each place where `now` lacks or has changed a part of `was`."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if not (isinstance(was, dict) and isinstance(now, dict)):
        return [] if was == now else [f"{path} was {was!r:.80}, and is {now!r:.80}"]
    lost = [f"{path}.{key} is gone" for key in was.keys() - now.keys()]
    for key in was.keys() & now.keys():
        parts = (bool(was[key]), bool(now[key])) if key in PROSE else (was[key], now[key])
        lost += lost_from(*parts, f"{path}.{key}")
    return lost


def is_faithful(report):
    """Another Python or another version of a package is drift, which earns a warning."""
    return report.verdict in ("acceptable", "acceptable_with_warnings") and not report.differences


def ledger():
    return Path("ledger.txt").read_text().splitlines()
