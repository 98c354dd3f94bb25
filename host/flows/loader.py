"""Finding the flow that a target names."""

import os
from pathlib import Path
from types import ModuleType

from affidavit.contracts.limits import Limits, checked_limits
from affidavit.contracts.names import composed
from affidavit.contracts.refusals import Refusal, suggestion
from affidavit.flows.flow import Flow
from affidavit.flows.manifests import load_manifest
from affidavit.flows.modules import absolute, import_file, import_named, isolating, missing_file


def load_flow(
    target: str | os.PathLike[str], *, limits: Limits | None = None, isolated: bool = False
) -> Flow:
    """Load `file.py`, `file.py:name`, `module:name`, or a TOML or JSON manifest.

    This runs the modules that are named, and puts their folders on `sys.path`. Of `limits`,
    only `max_import_bytes` is used, for a manifest.

    `isolated` is for another checkout of code that is loaded, such as an experiment's baseline. Its
    folder stays off `sys.path`, and its `import` statements give that folder's own modules.
    """
    if isolated:
        with isolating():
            return load_flow(target, limits=limits)
    text = os.fspath(target)
    if text.lower().endswith((".toml", ".json")):
        return load_manifest(absolute(text), checked_limits(limits))
    place, _, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if place.endswith(".py"):
        module = import_file(absolute(place))
    elif place:
        module = import_named(place, Path.cwd())
    else:
        near = "" if os.path.exists(absolute(text)) else f"{missing_file(absolute(text))} "
        raise Refusal(
            "flow.not_found",
            f"{text!r} doesn't name a flow. {near}"
            "Give file.py, file.py:name, module:name, or a .toml or .json manifest.",
        )
    name, flow = _flow_in(module, place, composed(name))
    flow.loaded_from(f"{getattr(module, '__file__', None) or place}:{name}")
    return flow


def _flow_in(module: ModuleType, place: str, name: str) -> tuple[str, Flow]:
    flows = {key: value for key, value in vars(module).items() if isinstance(value, Flow)}
    if not name and ("flow" in flows or len(set(map(id, flows.values()))) == 1):
        name = "flow" if "flow" in flows else next(iter(flows))
    if name in flows:
        return name, flows[name]
    if not flows:
        message = f"{place} has no flow. Assign an af.Flow to a variable at its top level."
    elif name:
        message = f"{place} has no flow in a variable {name!r}. It has: {', '.join(flows)}."
        message += suggestion(name, flows)
    else:
        choices = ", ".join(f"{place}:{key}" for key in flows)
        message = f"{place} has several flows. Name one: {choices}."
    raise Refusal("flow.not_found", message)
