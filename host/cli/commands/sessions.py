"""Looking at a session: `session`."""

import shlex
from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, moment, spaced, status_word
from affidavit.cli.views.detail import Brevity, unsafe_view
from affidavit.contracts.phrases import exact
from affidavit.contracts.summaries.turns import Turns

_VALUE_LENGTH = 400


async def session(
    invocation: Invocation, name: str, limit: int, before: str | None, everything: bool
) -> Outcome:
    async with invocation.runtime() as runtime:
        turns = await runtime.session_turns(name, limit=limit, before=before)
    return Outcome(turns, _view(turns, Brevity(everything)))


def _view(turns: Turns, detail: Brevity) -> Iterator[Text]:
    if not turns.turns:
        yield Text("The session has no turns.")
    for turn in turns.turns:
        run, at = turn.run, Text(moment(turn.at), "dim")
        replaces = Text("replaces all before it", "yellow") if turn.replace else None
        yield spaced(line(run.id, "bold"), status_word(run.status), at, replaces)
        yield from unsafe_view(run)
        for item in turn.items:
            yield line(f"  {detail.cut(exact(item), _VALUE_LENGTH)}")
        for name, value in turn.inputs.items():
            yield line(f"  input {name} = {detail.cut(exact(value), _VALUE_LENGTH)}", "dim")
    if turns.older is not None:
        yield line(f"For earlier turns, add --before={shlex.quote(turns.older)}", "dim")
