"""Explaining an outcome: `why` and `rejudge`."""

from collections.abc import Iterator

from rich.text import Text

from affidavit.cli.exits import exit_for
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.terminal import line, paragraph, spaced, status_word
from affidavit.cli.views.detail import unsafe_view
from affidavit.cli.views.lineage import lineage_view
from affidavit.contracts.artifacts.records import artifact_id, split_id
from affidavit.contracts.phrases import short_hash
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.results import Judgment, Run
from affidavit.contracts.vocabulary import Status
from affidavit.flows.manifests import read_policy


def judgment_view(judgment: Judgment, run: Run) -> Iterator[Text]:
    yield spaced(
        status_word(judgment.status, "bold"),
        Text(f"under policy {short_hash(judgment.policy)}"),
        line(run.flow, "bold"),
        line(run.id, "dim"),
    )
    yield from unsafe_view(run)
    yield paragraph(_reason(judgment, run), indent="  ")
    if judgment.failure:
        yield line(f"  {judgment.failure.code}, owner: {judgment.failure.owner}", "dim")
    yield line(f"  The run itself stays {run.status}. This judgment is record {judgment.id}.")


def _reason(judgment: Judgment, run: Run) -> str:
    if judgment.failure:
        return judgment.failure.message
    if judgment.escalations:
        return f"A person would have to decide on {', '.join(judgment.escalations)}."
    if judgment.status is Status.ACCEPTED:
        return "Its findings satisfy the policy."
    return f"Its mode is {run.mode}, and only a live run can be accepted."


async def why(invocation: Invocation, artifact: str, everything: bool) -> Outcome:
    run, path = split_id(artifact)
    if not (run and path):
        raise Refusal(
            "artifact.unknown",
            f"{artifact!r} is not an artifact's id. Give RUN~STEP or RUN~INPUT, such as "
            "last~answer. `affidavit show RUN` lists a run's artifacts.",
        )
    async with invocation.run_named(run) as (runtime, run_id):
        lineage = await runtime.why(artifact_id(run_id, path))
        involved = dict.fromkeys((run_id, *(record.run_id for record in lineage.ancestors)))
        runs = {each: await runtime.get(each) for each in involved}
    if invocation.terminal.wants_json:
        for source in runs.values():
            invocation.terminal.show_on_stderr(unsafe_view(source, named=True))
    return Outcome(lineage, lineage_view(lineage, runs, everything=everything))


async def rejudge(invocation: Invocation, run: str, file: str, by: str) -> Outcome:
    policy = read_policy(file, invocation.limits)
    async with invocation.run_named(run) as (runtime, run_id):
        judgment = await runtime.rejudge(run_id, policy, by=by)
        judged = await runtime.get(run_id)
    if invocation.terminal.wants_json:
        invocation.terminal.show_on_stderr(unsafe_view(judged))
    view = judgment_view(judgment, judged)
    return Outcome(judgment, view, exit_for(judgment.status, judged.mode, judgment.failure))
