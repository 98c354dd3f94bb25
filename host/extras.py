"""Naming the extra that a feature needs, when its library is missing."""

from importlib.util import find_spec

from affidavit.contracts.class_names import stored_as
from affidavit.contracts.refusals import Refusal


@stored_as("affidavit", "MissingExtra")
class MissingExtra(Refusal, ImportError):
    """Also an `ImportError`, since it is raised by an import and hosts guard those."""


def needs(module: str, extra: str) -> None:
    """Raise `extra.missing` unless the top-level `module` is installed. Call it first."""
    if find_spec(module) is None:
        raise MissingExtra(
            "extra.missing",
            f"This needs the extra `{extra}`, because {module!r} isn't installed. Install it from "
            f"Affidavit's clone or git URL, as in `pip install './affidavit[{extra}]'`.",
        )
