"""A run: first its status and why, then a tree of what happened, then what to do next."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from affidavit.cli.terminal import CommandLine, line, mark, moment, paragraph, spaced, status_word
from affidavit.cli.views.detail import ROWS, Brevity, unsafe_view, unsafe_warning
from affidavit.cli.views.lineage import artifact_row
from affidavit.cli.views.requests import next_view
from affidavit.contracts.artifacts.records import ArtifactRecord
from affidavit.contracts.budgets import DIMENSIONS
from affidavit.contracts.names import step_name
from affidavit.contracts.phrases import (
    amount,
    answered,
    counted,
    dollars,
    duration,
    exact,
    keywords,
    listed,
    short_hash,
)
from affidavit.contracts.plans.determinism import SOURCES, Entropy
from affidavit.contracts.results import (
    Answer,
    CallTrace,
    ChildTrace,
    Finding,
    Run,
    StepTrace,
    Trace,
)
from affidavit.contracts.vocabulary import (
    CallStatus,
    Effect,
    Mode,
    Result,
    Status,
    StepKind,
    StepStatus,
)

CALL_ID_LENGTH = 8
_CALL_STATES = {
    CallStatus.REQUESTED: "not sent",
    CallStatus.SENT: "sent",
    CallStatus.FAILED: "failed",
    CallStatus.UNKNOWN: "outcome unknown",
    CallStatus.VOID: "did not happen",
    CallStatus.DENIED: "denied",
}
_ALWAYS_SPENT = ("seconds", "steps", "calls")
_LINKS = {Mode.REPLAY: "replays", Mode.JUDGMENT: "judges", Mode.EXPERIMENT: "samples"}


def summary_view(trace: Trace, command_line: CommandLine) -> Iterator[RenderableType]:
    yield from _headline(trace.run)
    yield from next_view(trace, command_line)


def run_view(
    trace: Trace,
    command_line: CommandLine,
    *,
    everything: bool,
    artifacts: Sequence[ArtifactRecord] = (),
    tried: str | None = None,
) -> Iterator[RenderableType]:
    run = trace.run
    detail = Brevity(everything)
    yield from _headline(run)
    yield Text()
    yield _tree(trace, artifacts, detail)
    if detail.left_out:
        yield line(f"For all of it: {command_line('show', run.id, '--all')}", "dim")
    # A denial unwinds its step with an exception, but nothing is wrong with the code.
    if run.failure and run.failure.traceback and (everything or run.status is not Status.REJECTED):
        yield Text()
        yield paragraph(run.failure.traceback)
    yield from next_view(trace, command_line, tried)


def _headline(run: Run) -> Iterator[Text]:
    yield spaced(status_word(run.status, "bold"), line(run.flow, "bold"), line(run.id, "dim"))
    yield from unsafe_view(run)
    yield paragraph(run.reason, indent="  ")
    if run.failure and run.failure.message not in run.reason:
        yield paragraph(run.failure.message, indent="  ")
    if run.failure:
        yield line(f"  {run.failure.code}, owner: {run.failure.owner}", "dim")


def _tree(trace: Trace, artifacts: Sequence[ArtifactRecord], detail: Brevity) -> Tree:
    run = trace.run
    tree = Tree(_context(run), guide_style="dim")
    if trace.inputs:
        branch = tree.add(Text("inputs", "bold"))
        detail.add_some(
            branch,
            list(trace.inputs.items()),
            "input",
            lambda pair: detail.row(line(f"{pair[0]} = {detail.cut(exact(pair[1]))}")),
        )
    if trace.steps:
        _add_steps(tree.add(Text("steps", "bold")), trace, detail)
    if trace.children:
        detail.add_some(
            tree.add(Text("child flows", "bold")),
            trace.children,
            "child flow",
            lambda child: _child(child, detail),
            urgent=lambda child: child.status is not Status.ACCEPTED,
        )
    if run.findings:
        _add_findings(tree.add(Text("findings", "bold")), trace, detail)
    if trace.answers:
        detail.add_some(tree.add(Text("answers", "bold")), trace.answers, "answer", _answer)
    if artifacts:
        detail.add_some(tree.add(Text("artifacts", "bold")), artifacts, "artifact", artifact_row)
    if warnings := [text for text in run.warnings if text != unsafe_warning(run)]:
        branch = tree.add(Text("warnings", "bold yellow"))
        detail.add_some(branch, warnings, "warning", lambda text: paragraph(text, "yellow"))
    tree.add(spaced(Text("entropy", "bold"), Text(_entropy(run.entropy))))
    tree.add(spaced(Text("spent", "bold"), Text(_spending(run))))
    return tree


def _context(run: Run) -> Text:
    parts = [f"{run.mode} run, started {moment(run.started_at)}"]
    if run.session:
        parts.append(f"session {run.session}")
    parts += [f"{key}={value}" for key, value in run.labels.items()]
    if run.parent:
        parts.append(f"{_LINKS.get(run.mode, 'comes from')} {run.parent}")
    if run.tenant != "default":
        parts.append(f"tenant {run.tenant}")
    parts.append(f"plan {short_hash(run.fingerprint)}")
    return line(" · ".join(parts), "dim")


def _add_steps(branch: Tree, trace: Trace, detail: Brevity) -> None:
    if len(trace.steps) > ROWS:
        states = Counter(step.status for step in trace.steps)
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        branch.label = spaced(Text("steps", "bold"), Text(tally, "dim"))
    findings = (*trace.run.findings, *(f for child in trace.children for f in child.findings))
    objections = {call: each.rule for each in findings if not each.passed for call in each.calls}
    shown = detail.add_some(
        branch,
        trace.steps,
        "step",
        _step,
        urgent=lambda step: (
            step.status is not StepStatus.FINISHED
            or any(call.id in objections for call in step.calls)
        ),
        notable=lambda step: any(call.effect is Effect.WRITE for call in step.calls),
    )
    for step, node in shown:
        _add_calls(node, step.calls, objections, detail)
        if step.error:
            node.add(line(detail.cut(step.error, 400), "red"))
        if trace.run.outputs.get(step.id) is not None:
            node.add(detail.row(line(f"= {detail.cut(exact(trace.run.outputs[step.id]))}")))


def _step(step: StepTrace) -> Text:
    notes = [
        "" if step.status is StepStatus.FINISHED else step.status,
        "" if step.kind is StepKind.STEP else step.kind,
        duration(step.spent.seconds),
        counted(step.attempts, "attempt") if step.attempts > 1 else "",
        *_cost(step.spent.tokens, step.spent.usd, estimated=step.spent.estimated),
    ]
    name = spaced(
        mark(step.status),
        line(step_name(step.id) if "/" in step.id else step.id, "bold"),
        between=" ",
    )
    return spaced(name, Text(" · ".join(filter(None, notes)), "dim"))


def _child(child: ChildTrace, detail: Brevity) -> Text:
    return spaced(
        spaced(mark(child.status), line(child.flow, "bold"), between=" "),
        line(f"{child.status} · run by {step_name(child.step)} · {child.id}", "dim"),
        line(detail.cut(child.reason, 400), "red") if child.failure else None,
    )


def _add_calls(
    node: Tree, calls: Sequence[CallTrace], objections: Mapping[str, str], detail: Brevity
) -> None:
    """`objections` has, by a call's id, a rule that names it and didn't pass."""
    if len(calls) > ROWS:
        tools = Counter(call.tool for call in calls).most_common()
        tally = listed((f"{number:,} {tool}" for tool, number in tools), most=detail.most_names)
        node.add(line(f"{counted(len(calls), 'call')}: {tally}", "dim"))
    detail.add_some(
        node,
        calls,
        "call",
        lambda call: detail.row(_call(call, objections.get(call.id), detail)),
        urgent=lambda call: call.status is not CallStatus.RETURNED or call.id in objections,
        notable=lambda call: call.effect is Effect.WRITE,
    )


def _call(call: CallTrace, objection: str | None, detail: Brevity) -> Text:
    """What matters most comes first, because a narrow terminal cuts the end."""
    writes = call.effect is Effect.WRITE
    notes = [
        f"write {call.id[: None if detail.everything else CALL_ID_LENGTH]}"
        if writes
        else call.effect,
        _CALL_STATES.get(call.status, ""),
        f"by {call.by}" if call.by else "",
        "undone" if call.undone else "",
        (f"reused from run {call.reused_from}" if call.reused_from else "from the record")
        if call.reused
        else duration(call.seconds)
        if call.seconds
        else "",
        "edited" if call.requested_arguments is not None else "",
        f"{call.tries} tries" if call.tries > 1 else "",
        *_cost(call.cost.tokens, call.cost.usd, estimated=call.estimated),
    ]
    return spaced(
        spaced(mark(call.status), line(call.tool, "yellow" if writes else "cyan"), between=" "),
        line(f"named by {objection}", "red") if objection else None,
        line(" · ".join(filter(None, notes)), "dim"),
        spaced(
            line(f"({detail.cut(keywords(call.arguments), 60)})"),
            _outcome(call, detail),
            between=" ",
        ),
    )


def _outcome(call: CallTrace, detail: Brevity) -> Text | None:
    if call.status is CallStatus.RETURNED:
        return line(f"→ {detail.cut(exact(call.result), 60)}", "dim")
    return line(detail.cut(call.error), "red") if call.error else None


def _cost(tokens: int | None, usd: Decimal | None, *, estimated: bool) -> list[str]:
    about = "~" if estimated else ""
    return [
        about + counted(tokens, "token") if tokens else "",
        about + dollars(usd) if usd else "",
    ]


def _add_findings(branch: Tree, trace: Trace, detail: Brevity) -> None:
    run, tools = trace.run, {call.id: call.tool for step in trace.steps for call in step.calls}
    routine = [each for each in run.findings if each.engine == "builtin" and each.passed]
    shown = [each for each in run.findings if each.engine != "builtin" or not each.passed]
    detail.add_some(
        branch,
        run.findings if detail.everything else shown,
        "finding",
        lambda finding: _finding(finding, tools, detail),
        urgent=lambda finding: not finding.passed,
    )
    if routine and not detail.everything:
        passed = Text(counted(len(routine), "built-in check"), "dim")
        branch.add(spaced(mark("passed"), passed, between=" "))
    if run.coverage.unchecked:
        names = listed(run.coverage.unchecked, most=detail.most_names)
        branch.add(line(f"no check of the flow's own covers {names}", "dim"))


def _finding(finding: Finding, tools: Mapping[str, str], detail: Brevity) -> Text:
    length = None if detail.everything else CALL_ID_LENGTH
    calls = (f"{tools.get(call, 'call')} {call[:length]}" for call in finding.calls)
    notes = [
        f"on {listed(finding.targets, most=detail.most_names)}" if finding.targets else "",
        f"about {listed(calls, most=detail.most_names)}" if finding.calls else "",
        "" if finding.engine == "check" else finding.engine,
        "" if finding.blocking else "not blocking",
        "" if finding.deterministic else "not deterministic",
        "escalated" if finding.result is Result.ESCALATED else "",
        "" if finding.passed and not detail.everything else f"owner: {finding.owner}",
        finding.classification if detail.everything else "",
        counted(finding.cost.tokens, "token") if finding.cost.tokens else "",
        dollars(finding.cost.usd) if finding.cost.usd else "",
    ]
    return spaced(
        spaced(mark(finding.result), line(finding.rule), between=" "),
        line(" · ".join(filter(None, notes)), "dim"),
        line(detail.cut(finding.reason or "", 400), "" if finding.passed else "red"),
    )


def _answer(answer: Answer) -> Text:
    return spaced(
        line(f"{answer.by} {answered(answer)}"),
        line(f"{moment(answer.at)} · request {answer.request}", "dim"),
    )


def _entropy(entropy: Entropy) -> str:
    uses = {source: getattr(entropy, source) for source in SOURCES}
    return " · ".join((entropy.level, *(f"{name} {n:,}" for name, n in uses.items() if n)))


def _spending(run: Run) -> str:
    parts = []
    for dimension in DIMENSIONS:
        spent = getattr(run.spent, dimension)
        limit = getattr(run.budget, dimension, None)
        if limit is not None:
            parts.append(f"{amount(dimension, spent, unit=False)} of {amount(dimension, limit)}")
        elif dimension in _ALWAYS_SPENT or (spent and dimension != "events"):
            parts.append(amount(dimension, spent))
    estimate = " (estimated)" if run.spent.estimated else ""
    return " · ".join(parts) + estimate
