"""Checks for flows and parts that you supply. They need no test framework: see `plugin` for pytest.

Each raises `AssertionError`.
"""

from affidavit.testing.crashes import Crash, CrashReport, check_recovery
from affidavit.testing.killer import CrashBoundary, CrashPoint
from affidavit.testing.payload_stores import check_payload_store
from affidavit.testing.replays import check_replay

__all__ = [
    "Crash",
    "CrashBoundary",
    "CrashPoint",
    "CrashReport",
    "check_payload_store",
    "check_recovery",
    "check_replay",
]
