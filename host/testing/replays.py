"""Checking that a flow still does what a stored packet shows it doing."""

from typing import Any

from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.vocabulary import Verdict
from affidavit.declaring.flow import Flow
from affidavit.packets.file.files import FilePath
from affidavit.packets.replaying import replay_packet


async def check_replay(packet: FilePath, flow: Flow, **options: Any) -> ReplayReport:
    """Raise `AssertionError` unless the packet's run replays acceptably, with warnings or none.

    `options` are `key`, to check the packet's signature, and those of `Runtime.replay`.
    """
    __tracebackhide__ = True
    report = await replay_packet(packet, flow, **options)
    if report.verdict not in (Verdict.ACCEPTABLE, Verdict.ACCEPTABLE_WITH_WARNINGS):
        lines = [f"  {found.message}" for found in report.differences if not found.tolerated]
        raise AssertionError("\n".join([f"The replay of {packet} is {report.verdict}.", *lines]))
    return report
