"""A plan: what a flow would do, and under which limits."""

import re
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from affidavit.cli.terminal import line, paragraph, spaced
from affidavit.cli.views.detail import Brevity
from affidavit.contracts.phrases import counted, limits, listed
from affidavit.contracts.plans.manifest import CheckSpec, Port, StepSpec, ToolSpec
from affidavit.contracts.plans.plan import Node, Plan
from affidavit.contracts.vocabulary import Effect, StepKind


def plan_view(plan: Plan, *, everything: bool) -> Iterator[RenderableType]:
    manifest = plan.manifest
    detail = Brevity(everything)
    name = f"{manifest.name} {manifest.version}" if manifest.version else manifest.name
    size = f"{counted(len(manifest.steps), 'step')}, {counted(len(manifest.checks), 'check')}"
    yield spaced(Text("✓ admitted", "bold green"), line(name, "bold"), Text(size, "dim"))
    yield Text("  Nothing was run or recorded.")
    yield Text()
    yield _tree(plan, detail)
    if detail.left_out:
        yield Text("For all of it, add --all.", "dim")


def _tree(plan: Plan, detail: Brevity) -> Tree:
    manifest = plan.manifest
    tree = Tree(line(f"plan {plan.fingerprint}", "dim"), guide_style="dim")
    if plan.inputs:
        branch = tree.add(Text("inputs", "bold"))
        detail.add_some(branch, plan.inputs, "input", _input, notable=lambda port: port.required)
    _add_steps(tree.add(Text("steps", "bold")), plan, detail)
    if manifest.checks:
        branch = tree.add(Text("checks", "bold"))
        detail.add_some(branch, manifest.checks, "check", lambda check: _check(check, detail))
    if manifest.guards:
        branch = tree.add(Text("guards", "bold"))
        for guard in manifest.guards:
            branch.add(_noted(guard.name, f"before {', '.join(guard.tools)}"))
    if manifest.datasets:
        branch = tree.add(Text("datasets", "bold"))
        for dataset in manifest.datasets:
            branch.add(_noted(dataset.id, dataset.version, dataset.state, dataset.location))
    if plan.warnings:
        branch = tree.add(Text("warnings", "bold yellow"))
        detail.add_some(branch, plan.warnings, "warning", lambda text: paragraph(text, "yellow"))
    budget = limits(manifest.budget) if manifest.budget else ""
    tree.add(spaced(Text("budget", "bold"), Text(budget or "no limit")))
    return tree


def _add_steps(branch: Tree, plan: Plan, detail: Brevity) -> None:
    specs = {step.id: step for step in plan.manifest.steps}
    shown = detail.add_some(
        branch,
        plan.order,
        "step",
        lambda node: _step(node, specs[node.id], detail),
        notable=lambda node: any(tool.effect is Effect.WRITE for tool in specs[node.id].tools),
    )
    for node, twig in shown:
        for tool in specs[node.id].tools:
            twig.add(_tool(tool))


def _noted(name: str, *notes: str, style: str = "") -> Text:
    return spaced(line(name, style), line(" · ".join(filter(None, notes)), "dim"))


def _input(port: Port) -> Text:
    return _noted(f"{port.name}: {port.type}", "" if port.required else "optional")


def _step(node: Node, step: StepSpec, detail: Brevity) -> Text:
    return _noted(
        step.id,
        "" if step.kind is StepKind.STEP else step.kind,
        f"gives {step.returns}",
        f"after {listed(node.parents, most=detail.most_names)}" if node.parents else "",
        f"within {limits(step.budget)}" if step.budget else "",
        counted(step.retry.attempts, "attempt") if step.retry else "",
        style="bold",
    )


def _tool(tool: ToolSpec) -> Text:
    approval = "may need approval" if "approval" in tool.rules else "needs approval"
    return _noted(
        tool.name,
        tool.effect,
        approval if tool.approval else "",
        "idempotent" if tool.idempotent else "",
        f"undone by {tool.undo.name}" if tool.undo else "",
        style="yellow" if tool.effect is Effect.WRITE else "cyan",
    )


def _check(check: CheckSpec, detail: Brevity) -> Text:
    return _noted(
        check.name,
        f"on {listed((port.name for port in check.takes), most=detail.most_names)}",
        "" if check.blocking else "not blocking",
        "" if check.deterministic else "not deterministic",
        f"calls {', '.join(tool.name for tool in check.tools)}" if check.tools else "",
        f"within {limits(check.budget)}" if check.budget else "",
    )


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
