"""The steps of a run, each with its calls and output."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

from rich.text import Text
from rich.tree import Tree

from affidavit.cli.views.detail import ROWS, Detail
from affidavit.cli.views.words import line, mark, spaced
from affidavit.contracts.reading.wording import counted, dollars, duration, exact, keywords, listed
from affidavit.contracts.results import CallTrace, StepTrace, Trace
from affidavit.contracts.vocabulary import CallStatus, Effect, StepKind, StepStatus

CALL_ID_LENGTH = 8

_CALL_STATES = {
    CallStatus.REQUESTED: "not sent",
    CallStatus.SENT: "sent",
    CallStatus.FAILED: "failed",
    CallStatus.UNKNOWN: "outcome unknown",
    CallStatus.VOID: "did not happen",
    CallStatus.DENIED: "denied",
}


def add_steps(branch: Tree, trace: Trace, detail: Detail) -> None:
    if len(trace.steps) > ROWS:
        states = Counter(step.status for step in trace.steps)
        tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
        branch.label = spaced(Text("steps", "bold"), Text(tally, "dim"))
    shown = detail.add_some(
        branch,
        trace.steps,
        "step",
        _step,
        urgent=lambda step: step.status is not StepStatus.FINISHED,
        notable=lambda step: any(call.effect is Effect.WRITE for call in step.calls),
    )
    for step, node in shown:
        _add_calls(node, step.calls, detail)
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
    name = spaced(mark(step.status), line(step.id, "bold"), between=" ")
    return spaced(name, Text(" · ".join(filter(None, notes)), "dim"))


def _add_calls(node: Tree, calls: Sequence[CallTrace], detail: Detail) -> None:
    if len(calls) > ROWS:
        tools = Counter(call.tool for call in calls).most_common()
        tally = listed((f"{number:,} {tool}" for tool, number in tools), most=detail.most_names)
        node.add(line(f"{counted(len(calls), 'call')}: {tally}", "dim"))
    detail.add_some(
        node,
        calls,
        "call",
        lambda call: detail.row(_call(call, detail)),
        urgent=lambda call: call.status is not CallStatus.RETURNED,
        notable=lambda call: call.effect is Effect.WRITE,
    )


def _call(call: CallTrace, detail: Detail) -> Text:
    """What matters most comes first, because a narrow terminal cuts the end."""
    writes = call.effect is Effect.WRITE
    notes = [
        f"write {call.id[: None if detail.everything else CALL_ID_LENGTH]}"
        if writes
        else call.effect,
        _CALL_STATES.get(call.status, ""),
        f"by {call.by}" if call.by else "",
        "from the record" if call.reused else duration(call.seconds) if call.seconds else "",
        f"{call.tries} tries" if call.tries > 1 else "",
        *_cost(call.cost.tokens, call.cost.usd, estimated=call.estimated),
    ]
    return spaced(
        spaced(mark(call.status), line(call.tool, "yellow" if writes else "cyan"), between=" "),
        line(" · ".join(filter(None, notes)), "dim"),
        spaced(
            line(f"({detail.cut(keywords(call.arguments), 60)})"),
            _outcome(call, detail),
            between=" ",
        ),
    )


def _outcome(call: CallTrace, detail: Detail) -> Text | None:
    if call.status is CallStatus.RETURNED:
        return line(f"→ {detail.cut(exact(call.result), 60)}", "dim")
    return line(detail.cut(call.error), "red") if call.error else None


def _cost(tokens: int | None, usd: Decimal | None, *, estimated: bool) -> list[str]:
    about = "~" if estimated else ""
    return [
        about + counted(tokens, "token") if tokens else "",
        about + dollars(usd) if usd else "",
    ]
