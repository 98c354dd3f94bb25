"""What a stored run earns under another policy."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.runs.modes import unsafe_view
from affidavit.cli.views.words import line, paragraph, spaced, status_word
from affidavit.contracts.reading.wording import short_hash
from affidavit.contracts.results import Judgment, Run
from affidavit.contracts.vocabulary import Status


def judgment_view(judgment: Judgment, run: Run) -> Iterator[Text]:
    yield spaced(
        status_word(judgment.status, "bold"),
        Text(f"under policy {short_hash(judgment.policy)}"),
        line(run.flow, "bold"),
        line(run.id, "dim"),
    )
    yield from unsafe_view(run)
    yield paragraph(_reason(judgment, run), indent="  ")
    if judgment.failure:
        yield line(f"  {judgment.failure.code}, owner: {judgment.failure.owner}", "dim")
    yield line(f"  The run itself stays {run.status}. This judgment is record {judgment.id}.")


def _reason(judgment: Judgment, run: Run) -> str:
    if judgment.failure:
        return judgment.failure.message
    if judgment.escalations:
        return f"A person would have to decide on {', '.join(judgment.escalations)}."
    if judgment.status is Status.ACCEPTED:
        return "Its findings satisfy the policy."
    return f"Its mode is {run.mode}, and only a live run can be accepted."
