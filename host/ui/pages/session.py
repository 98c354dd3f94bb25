"""A session as one conversation."""

from collections.abc import Iterator, Sequence
from typing import Any

from attrs import frozen

import affidavit as af
from affidavit.ui.speech import Line, as_value, lines_of
from affidavit.ui.visit import Visit

TURNS_ON_A_PAGE = 20


@frozen
class ShownTurn:
    """Appends that one run made with no other's between them."""

    id: str
    first: af.Turn
    items: list[Any]
    lines: list[Line]
    is_back: bool
    """Its run has an earlier turn on this page, where what it spent is shown."""
    is_last: bool
    """Of its run's turns on this page. It says how the run stands."""


async def session(visit: Visit) -> str:
    name, before = visit.text("id"), visit.text("before") or None
    found = await visit.runtime.session_turns(name, limit=TURNS_ON_A_PAGE, before=before)
    if not (found.turns or before):
        message = f"There is no run in a session called {name!r}. Give a session's whole name."
        raise af.Refusal("run.unknown", message)
    return await visit.render(
        "session", name=name, turns=[*_shown(found.turns)], older=found.older, paged=bool(before)
    )


def _shown(turns: Sequence[af.Turn]) -> Iterator[ShownTurn]:
    groups: list[list[af.Turn]] = []
    for turn in turns:
        if groups and groups[-1][0].run.id == turn.run.id and not turn.replace:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    seen, last = set[str](), {group[0].run.id: group[0] for group in groups}
    for first, *rest in groups:
        items = [item for turn in (first, *rest) for item in turn.items]
        lines = lines_of(items) + [as_value(name, value) for name, value in first.inputs.items()]
        name = f"run-{first.run.id}" if first.number is None else f"append-{first.number}"
        yield ShownTurn(
            name, first, items, lines, first.run.id in seen, last[first.run.id] is first
        )
        seen.add(first.run.id)
