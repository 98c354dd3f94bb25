"""Looking at what runs wait for: `requests`."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.options import TABLE_ROWS
from affidavit.cli.terminal import CommandLine, line, moment, spaced
from affidavit.cli.views.requests import request_view
from affidavit.contracts.results import Request


async def requests(
    invocation: Invocation,
    kind: str | None,
    session: str | None,
    labels: dict[str, str] | None,
    limit: int | None,
) -> Outcome:
    if limit is None and not invocation.terminal.wants_json:
        limit = TABLE_ROWS
    found: list[Request] = []
    if not invocation.is_unused_folder():
        async with invocation.runtime() as runtime:
            found = await runtime.requests(
                kind=kind, session=session, labels=labels, limit=limit and limit + 1
            )
    shown = found[:limit]
    return Outcome(shown, _view(shown, invocation.command_line, more=len(found) > len(shown)))


def _view(shown: Sequence[Request], command_line: CommandLine, *, more: bool) -> Iterator[Text]:
    if not shown:
        yield Text("No open requests.")
    for number, request in enumerate(shown):
        if number:
            yield Text()
        since = Text(f"since {moment(request.created_at)}", "dim") if request.created_at else None
        yield spaced(line(request.run_id, "bold"), since)
        yield from request_view(request, request.run_id, command_line)
    if more:
        yield Text(f"\nThese are the oldest {len(shown):,}. For more, use --limit N.", "dim")
