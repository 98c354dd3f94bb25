"""A plan as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from affidavit.contracts.plans.plan import Plan
from affidavit.contracts.vocabulary import Effect


def mermaid(plan: Plan) -> Iterator[str]:
    """Inputs are slanted, checks are hexagons, and a step that can write has a double border."""
    names = [*(port.name for port in plan.inputs), *(node.id for node in plan.order)]
    ids = {name: f"n{number}" for number, name in enumerate(names)}
    specs = {step.id: step for step in plan.manifest.steps}
    yield "flowchart TD"
    for port in plan.inputs:
        yield f"    {ids[port.name]}[/{_label(port.name)}/]"
    for node in plan.order:
        spec, label = specs[node.id], _label(node.id)
        writes = any(tool.effect is Effect.WRITE for tool in spec.tools)
        yield f"    {ids[node.id]}[[{label}]]" if writes else f"    {ids[node.id]}[{label}]"
        taken = (port.name for port in spec.takes if port.name in ids)
        for source in dict.fromkeys((*node.parents, *taken)):
            yield f"    {ids[source]} --> {ids[node.id]}"
    for number, check in enumerate(plan.manifest.checks):
        yield f"    c{number}{{{{{_label(check.name)}}}}}"
        yield from (f"    {ids[p.name]} -.-> c{number}" for p in check.takes if p.name in ids)


def _label(name: str) -> str:
    """Mermaid reads HTML and Markdown in a label, but not in an entity code."""
    return '"' + re.sub(r"[^\w ]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"#{ord(m[0])};", name) + '"'
