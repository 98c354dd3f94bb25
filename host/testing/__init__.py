"""Checks for flows and parts that you supply. They need no test framework: see `plugin` for pytest.

Each raises `AssertionError`.
"""

import os
from typing import Any

import affidavit as af
from affidavit.testing.crash_injection import CrashBoundary, CrashPoint
from affidavit.testing.crashes import Crash, CrashReport, check_recovery
from affidavit.testing.experiments import check_experiment
from affidavit.testing.payload_stores import check_payload_store

__all__ = [
    "Crash",
    "CrashBoundary",
    "CrashPoint",
    "CrashReport",
    "check_experiment",
    "check_payload_store",
    "check_recovery",
    "check_replay",
]


async def check_replay(
    packet: str | os.PathLike[str], flow: af.Flow, **options: Any
) -> af.ReplayReport:
    """Raise `AssertionError` unless the packet's run replays acceptably, with warnings or none.

    `options` are `key`, to check the packet's signature, and those of `Runtime.replay`.
    """
    __tracebackhide__ = True
    report = await af.replay_packet(packet, flow, **options)
    if report.verdict not in (af.Verdict.ACCEPTABLE, af.Verdict.ACCEPTABLE_WITH_WARNINGS):
        lines = [f"  {found.message}" for found in report.differences if not found.tolerated]
        headline = f"The replay of {packet} is {report.verdict}."
        raise AssertionError("\n".join([headline, *lines, *report.warnings]))
    return report
