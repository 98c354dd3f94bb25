"""The warning that goes wherever an unsafe run is shown."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.words import line
from affidavit.contracts.results import Run
from affidavit.contracts.vocabulary import Mode

UNSAFE_STYLE = "bold red"


def unsafe_warning(run: Run) -> str | None:
    if run.mode is not Mode.UNSAFE:
        return None
    return next((text for text in run.warnings if text.startswith("UNSAFE")), "UNSAFE")


def unsafe_view(run: Run, *, named: bool = False) -> Iterator[Text]:
    """`named` is for a view of several runs."""
    if warning := unsafe_warning(run):
        yield line(f"{run.id}  {warning}" if named else f"  {warning}", UNSAFE_STYLE)
