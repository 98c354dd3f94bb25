"""The authority gate for a child flow."""

from affidavit.actors.planner.frames import Pass
from affidavit.contracts.plans.authority import Grant, authority_problems
from affidavit.contracts.plans.program import Program
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.refusals import Problem
from affidavit.contracts.vocabulary import Mode

MAX_CHILD_DEPTH = 32


def child_problems(fold: Fold, caller: Pass, child: Program) -> list[Problem]:
    """A child gets no tool that its step lacks, and runs under every budget that encloses it.

    The host's grant needs no second look: it allowed the step's tools.
    """
    step, name = caller.work.spec.id, child.plan.manifest.name
    own = caller.frame.program.tools[step]
    lacking = {
        tool: None
        for tools in child.tools.values()
        for tool, granted in tools.items()
        if tool not in own or own[tool].tool is not granted.tool
    }
    problems = [
        Problem(
            "child.tool",
            f"Child flow {name!r} uses tool {tool!r}, which step {step!r} lacks. "
            "Add it to that step's tools.",
        )
        for tool in lacking
    ]
    if sum(1 for _ in caller.enclosing()) > MAX_CHILD_DEPTH:
        message = f"Child flow {name!r} is nested more than {MAX_CHILD_DEPTH} deep. Use a loop."
        problems.append(Problem("flow.invalid", message))
    budgets = [a.budget for a in fold.accounts[caller.token.step].enclosing() if a.budget]
    return problems + authority_problems(
        child, tenant=fold.tenant, mode=Mode.LIVE, grant=Grant(), enclosing=budgets
    )
