"""Naming the extra that a feature needs, when its library is missing."""

import json
import shlex
from importlib.util import find_spec
from pathlib import Path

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
            f"This needs the extra `affidavit[{extra}]`, because {module!r} isn't installed. "
            + _advice(extra),
        )


def _advice(extra: str) -> str:
    """Affidavit isn't on PyPI, so this names the place that its installer recorded (PEP 610)."""
    # Not at the top: they are slow to import, and every command imports this module.
    from importlib.metadata import distributions
    from urllib.request import url2pathname

    recorded = (found.read_text("direct_url.json") for found in distributions(name="affidavit"))
    origin = json.loads(next(filter(None, recorded), "{}"))
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        # pip 23 refuses a repository's URL that has no host.
        url = url.replace("file:///", "file://localhost/")
        target = [f"affidavit[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    elif url.startswith(("http:", "https:")):
        target = [f"affidavit[{extra}] @ {url}"]
    elif url.startswith("file://") and (path := Path(url2pathname(url[len("file://") :]))).exists():
        target = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        target.append(f"{path}[{extra}]")
    else:
        return (
            f"Install it with `pip install 'PATH[{extra}]'`, where PATH is Affidavit's clone or "
            f"wheel, or with `pip install 'affidavit[{extra}] @ git+URL'`."
        )
    return f"Install it with `pip install {shlex.join(target)}`."
