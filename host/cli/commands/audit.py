"""`audit`, and anchor files, which keep a store's head somewhere else for a later audit."""

import os
from collections.abc import Iterator
from pathlib import Path

import click
from rich.text import Text

import affidavit as af
from affidavit.cli.exits import Exit, exit_if
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, paragraph, spaced
from affidavit.contracts.phrases import counted
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import AuditReport
from affidavit.packets.container import cause, checked_path, replacing
from affidavit.storage.audits import ANCHOR

_LARGEST_CHARACTERS = 4096


def audit_view(report: AuditReport) -> Iterator[Text]:
    counts = {"run": report.runs, "event": report.events, "payload": report.payloads}
    size = Text(" · ".join(counted(number, noun) for noun, number in counts.items()), "dim")
    if not report.ok:
        yield spaced(Text(f"✗ {counted(len(report.problems), 'problem')}", "bold red"), size)
        for problem in report.problems:
            yield paragraph(problem, indent="  ")
        return
    yield spaced(Text("✓ intact", "bold green"), size)
    if report.anchored:
        yield Text("  The record also matches the anchor. Its head is now:")
    else:
        yield Text("  Without an anchor, a rewrite of the whole record would go unseen.")
        yield Text("  Keep this head somewhere else, and give it to a later audit as --anchor:")
    yield line(f"  {report.head}", "cyan")


async def audit(
    invocation: Invocation, anchor: str | None, keep_in: str | None, archive: str | None
) -> Outcome:
    if archive is not None:
        if keep_in is not None:
            raise click.UsageError("--write-anchor is for a store. Keep the head that is printed")
        if anchor is not None and os.path.isfile(anchor):
            anchor = _read_anchor(checked_path(anchor, "the anchor"))
        report = af.audit_archive(archive, tenant=invocation.tenant, anchor=anchor)
        return Outcome(report, audit_view(report), exit_if(ok=report.ok))
    file = None if keep_in is None else checked_path(keep_in, "the anchor")
    heads = [] if anchor is None else [_head_from(anchor)]
    # Replacing an anchor unchecked would hide a rewrite of the record.
    heads += [_read_anchor(file)] if file and os.path.lexists(file) else []
    async with invocation.runtime() as runtime:
        for head in dict.fromkeys(heads) or [None]:
            if not (report := await runtime.audit(head)).ok:
                return Outcome(report, audit_view(report), Exit.BAD)
    if file:
        _write_anchor(file, report.head)
        invocation.terminal.note(f"Wrote the anchor to {file}.")
    return Outcome(report, audit_view(report))


def _head_from(file_or_head: str) -> str:
    if ANCHOR.fullmatch(file_or_head.strip()):
        return file_or_head.strip()
    return _read_anchor(checked_path(file_or_head, "the anchor"))


def _read_anchor(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(_LARGEST_CHARACTERS).strip()
    except (OSError, UnicodeError) as error:
        raise _no_anchor(path, f"it can't be read ({cause(error)})") from None
    if not ANCHOR.fullmatch(head):
        raise _no_anchor(path, "it holds something else")
    return head


def _write_anchor(path: Path, head: str) -> None:
    with replacing(path) as file:
        file.write(f"{head}\n".encode())


def _no_anchor(path: Path, why: str) -> Refusal:
    return Refusal(
        "option.invalid",
        f"{path} is not an anchor: {why}. An anchor is the whole head that an audit printed, "
        "STORE_ID:COMMIT_NUMBER:HASH, or a file that --write-anchor made.",
    )
