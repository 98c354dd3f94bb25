"""The viewer's addresses. None has a second part, so every link can be relative."""

from collections.abc import Awaitable, Callable, Mapping

from affidavit.ui import answers
from affidavit.ui.pages import (
    artifact,
    diff,
    experiment,
    inbox,
    run,
    runs,
    session,
    source,
    spending,
    value,
)
from affidavit.ui.visit import Visit

PAGES: Mapping[str, Callable[[Visit], Awaitable[str]]] = {
    "": runs.runs,
    "activity": runs.activity,
    "run": run.run,
    "artifact": artifact.artifact,
    "value": value.value,
    "source": source.source,
    "diff": diff.diff,
    "session": session.session,
    "experiments": experiment.experiments,
    "experiment": experiment.experiment,
    "inbox": inbox.inbox,
    "spending": spending.spending,
    "answered": answers.answered,
}
