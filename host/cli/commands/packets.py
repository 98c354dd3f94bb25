"""Audit packets: `export` and `verify`."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.exits import exit_if
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, moment, spaced, status_word
from affidavit.contracts.phrases import counted
from affidavit.defaults import PACKET_BYTES
from affidavit.packets.results import ExportReport, Link, PacketContents, PacketReport, Signature
from affidavit.packets.verification import verify_packet

_SIGNATURES = {
    Signature.UNSIGNED: Text("unsigned", "yellow"),
    Signature.UNCHECKED: Text("signature not checked", "yellow"),
    Signature.TRUSTED: Text("signed by the key that you gave", "green"),
    Signature.UNTRUSTED: Text("the key that you gave does not vouch for it", "red"),
}


def export_view(report: ExportReport) -> Iterator[Text]:
    contents = report.contents
    yield spaced(Text("✓ exported", "bold green"), line(str(report.path)))
    yield from _contents(contents)
    if not contents.sealed:
        yield Text("  The run is still open, so the packet has no decision.", "yellow")
    if contents.signer:
        yield Text(f"  Signed with key {contents.signer}.")
    else:
        yield Text("  Not signed, so a rewrite of the whole packet would go unseen. See --key.")
    if report.unpacked_bytes > PACKET_BYTES:
        yield Text(f"  It is large: verify it with --max-bytes {report.unpacked_bytes}.", "yellow")


def verify_view(report: PacketReport, *, walk: bool) -> Iterator[Text]:
    contents, signature = report.contents, _SIGNATURES[report.signature]
    if contents is None:
        yield spaced(Text(f"✗ {counted(len(report.problems), 'problem')}", "bold red"), signature)
        yield from (line(f"  {problem}") for problem in report.problems)
        return
    yield spaced(Text("✓ intact", "bold green"), signature)
    yield from _contents(contents)
    yield Text(f"  Exported {moment(contents.exported_at)}, at head {contents.head}", "dim")
    yield from (Text(f"  {note}", "yellow") for note in report.notes)
    if walk:
        yield Text("\nFrom the verdict back to its sources:", "bold")
        for link in report.walk:
            yield from _link(link)


def _contents(contents: PacketContents) -> Iterator[Text]:
    run = f"{contents.flow} · run {contents.run_id} · {contents.mode} · tenant {contents.tenant}"
    yield Text("  ") + spaced(status_word(contents.status), line(run))
    counts = {
        "event": contents.events,
        "replay": len(contents.replays),
        "judgment": len(contents.judgments),
        "payload": contents.payloads,
        "withheld payload": len(contents.withheld),
        "erased payload": len(contents.erased),
    }
    yield Text("  " + " · ".join(counted(n, noun) for noun, n in counts.items() if n), "dim")
    yield from (line(f"  ! {warning}", "yellow") for warning in contents.warnings)
    if contents.lacks:
        yield Text("  This packet can't be replayed, because it lacks:", "yellow")
        yield from (line(f"    {what}", "yellow") for what in contents.lacks)
        if not contents.erased:
            yield Text("  Replay the run in its store, or in a copy from `affidavit backup`.")


def _link(link: Link) -> Iterator[Text]:
    payload = Text(f"{link.payload[:19]} {link.held}", "dim") if link.payload else None
    yield Text("  ") + spaced(line(link.id, "cyan"), line(link.says), payload)
    if link.rests_on:
        yield line(f"    ← {', '.join(link.rests_on)}", "dim")


async def export(invocation: Invocation, run: str, out: str, key: str | None) -> Outcome:
    async with invocation.run_named(run) as (runtime, run_id):
        report = await runtime.export(run_id, out, key=key)
    return Outcome(report, export_view(report))


async def verify(
    invocation: Invocation, file: str, key: str | None, walk: bool, max_bytes: int
) -> Outcome:
    report = verify_packet(file, key=key, max_bytes=max_bytes)
    return Outcome(report, verify_view(report, walk=walk), exit_if(ok=report.ok))
