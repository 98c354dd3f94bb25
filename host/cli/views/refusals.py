"""A refusal, for people and for programs."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.views.words import paragraph, spaced
from affidavit.contracts.refusals import Refusal


def refusal_view(refusal: Refusal) -> Iterator[Text]:
    code = f" [{refusal.code}]" if len(refusal.problems) == 1 else ""
    yield spaced(Text(f"Refused{code}:", "bold red"), paragraph(refusal.message), between=" ")


def refusal_data(refusal: Refusal) -> dict[str, object]:
    return {
        "code": refusal.code,
        "gate": refusal.gate,
        "category": refusal.category,
        "owner": refusal.owner,
        "message": refusal.message,
        "problems": [{"code": each.code, "message": each.message} for each in refusal.problems],
    }
