"""Each command's name, options and help, in the order in which `--help` lists them.

A command's code is loaded only when it is carried out, so help and mistakes are answered at once.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import click

from affidavit.cli.exits import Exit
from affidavit.cli.options import (
    TABLE_ROWS,
    age_or_moment,
    ago,
    all_option,
    backend_option,
    by_option,
    flow_option,
    input_option,
    inputs_option,
    label_option,
    label_pairs,
    limit_options,
    number_option,
    request_option,
    run_argument,
    settle_option,
    shared_options,
)
from affidavit.contracts.vocabulary import Guarantee, Mode, Period, RequestKind, Status
from affidavit.defaults import PACKET_BYTES, SQL_ROWS, SQL_SECONDS

COMMANDS: list[click.Command] = []
_MODES = (Mode.LIVE, Mode.PLAN, Mode.DRY_RUN, Mode.UNSAFE)


def _command(
    name: str, module: str, group: click.Group | None = None
) -> Callable[[Callable[[], None]], click.Command]:
    """Declare a command whose code is the function of the same name in `commands/<module>.py`."""

    def declare(declaration: Callable[[], None]) -> click.Command:
        def callback(**parameters: Any) -> Exit:
            from affidavit.cli.invocation import carry_out

            code = import_module(f"affidavit.cli.commands.{module}")
            return carry_out(getattr(code, declaration.__name__), **parameters)

        command = click.command(name)(declaration)
        command.callback = callback
        command.params.extend(shared_options())
        (group.add_command if group else COMMANDS.append)(command)
        return command

    return declare


@_command("init", "flows")
def init() -> None:
    """Write a flow.py that runs as it is."""


@_command("plan", "flows")
@click.argument("target", metavar="FLOW")
@input_option
@inputs_option
@all_option
@click.option(
    "--mermaid", "as_mermaid", is_flag=True, help="Print its graph as a Mermaid flowchart."
)
def plan() -> None:
    """Check a flow and print its plan, without running it.

    FLOW is file.py, file.py:name, module:name, or a TOML or JSON manifest. Inputs are checked
    only if you give some.
    """


@_command("run", "flows")
@click.argument("target", metavar="FLOW")
@input_option
@inputs_option
@click.option(
    "--mode",
    type=click.Choice([mode.value for mode in _MODES]),
    default=Mode.LIVE.value,
    help="Default: live. A dry run executes no tool. An unsafe run needs --reason and --drop.",
)
@click.option("--reason", metavar="TEXT", help="Why the run is unsafe, for the record.")
@click.option(
    "--drop",
    "drops",
    type=click.Choice([guarantee.value for guarantee in Guarantee]),
    multiple=True,
    help="A guarantee that the unsafe run goes without. Repeat it for several.",
)
@click.option("--run-id", metavar="ID", help="With a known id, resume or return that run.")
@click.option("--session", metavar="ID", help="Run it as the next turn of this session.")
@label_option("A label for the run")
@backend_option
@settle_option
@all_option
def run() -> None:
    """Run a flow.

    FLOW is file.py, file.py:name, module:name, or a TOML or JSON manifest.
    """


@_command("list", "runs")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status]),
    metavar="STATUS",
    multiple=True,
    help=f"Only runs with this status; repeat it for several. One of {', '.join(Status)}.",
)
@click.option("--flow", metavar="NAME", help="Only runs of the flow with this name.")
@click.option("--session", metavar="ID", help="Only runs of this session.")
@label_option("Only runs with this label")
@click.option(
    "--mode",
    type=click.Choice([mode.value for mode in Mode if mode is not Mode.PLAN]),
    help="Only runs in this mode.",
)
@click.option("--since", metavar="TIME", type=age_or_moment, help="Started since: 7d or a date.")
@click.option("--until", metavar="TIME", type=age_or_moment, help="As --since.")
@click.option("--due", is_flag=True, help="Only waiting runs that can go on now.")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help=f"At most this many. Default: {TABLE_ROWS}, or all with --json.",
)
def list_runs() -> None:
    """List runs, newest first."""


@_command("show", "runs")
@run_argument
@all_option
@click.option("--html", metavar="FILE", help="Also write the run's page, as one file to pass on.")
@click.option("--wait", is_flag=True, help="First wait until it is no longer running.")
def show() -> None:
    """Show what happened in a run, and what it waits for.

    RUN is an id, a unique prefix of one, or `last`. An experiment's id gives its report.
    """


@_command("requests", "requests")
@click.option(
    "--kind",
    type=click.Choice([kind.value for kind in RequestKind]),
    metavar="KIND",
    help=f"Only requests of this kind. One of {', '.join(RequestKind)}.",
)
@click.option("--session", metavar="ID", help="Only those of this session's runs.")
@label_option("Only those of runs with this label")
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31),
    metavar="N",
    help=f"At most this many. Default: {TABLE_ROWS}, or all with --json.",
)
def requests() -> None:
    """List what open runs wait for, oldest first."""


@_command("session", "sessions")
@click.argument("name", metavar="ID")
@number_option("--limit", click.IntRange(1, 10**6), 20, "At most this many turns.")
@click.option("--before", metavar="PLACE", help="The page before, as this command prints it.")
@all_option
def session() -> None:
    """Show a session's latest turns: what each run appended."""


@_command("spend", "spending")
@click.option(
    "--by", metavar="WHAT", default="flow", help="flow (default), tool, model, run or label:KEY."
)
@click.option("--since", metavar="TIME", type=age_or_moment, help="7d, 12h or a date.")
@click.option("--until", metavar="TIME", type=age_or_moment, help="As --since.")
@click.option("--flow", metavar="NAME", help="Only runs of the flow with this name.")
@label_option("Only runs with this label")
@click.option(
    "--mode",
    type=click.Choice([mode.value for mode in Mode if mode not in (Mode.PLAN, Mode.JUDGMENT)]),
    help="Only runs in this mode. Default: all but dry and observed runs.",
)
@all_option
def spend() -> None:
    """Add up what calls cost, open runs included.

    Each try of a call counts at the time that it was sent.
    """


@_command("ui", "runs")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any free one."
)
@by_option
def ui() -> None:
    """Serve the run viewer on this machine, until Ctrl-C."""


@_command("resume", "recovery")
@run_argument
@flow_option
@backend_option
@settle_option
@all_option
def resume() -> None:
    """Go on with a waiting or interrupted run."""


@_command("resume-all", "recovery")
@click.argument("targets", metavar="FLOW...", nargs=-1, required=True)
@backend_option
@settle_option
def resume_all() -> None:
    """Go on with each run of these flows that is interrupted or due.

    It exits 1 if one is refused, and otherwise as the worst does. One that waits again counts as 0.
    """


@_command("upgrade", "upgrades")
@click.argument("target", metavar="FLOW")
@click.option("--run", "runs", metavar="RUN", multiple=True, help="Only this run. Default: all.")
@click.option("--check", is_flag=True, help="Say what would happen, and record nothing.")
@by_option
@backend_option
def upgrade() -> None:
    """Move a flow's open runs to its new code."""


@_command("fork", "recovery")
@run_argument
@flow_option
@input_option
@inputs_option
@click.option(
    "--adopt",
    metavar="WRITE",
    multiple=True,
    help="Let this recorded write stand in for the one that now differs.",
)
@click.option("--repeat", metavar="WRITE", multiple=True, help="Send this recorded write again.")
@click.option(
    "--set-aside",
    metavar="WRITE",
    multiple=True,
    help="Don't hold new writes for this recorded one.",
)
@backend_option
@settle_option
@all_option
def fork() -> None:
    """Go on from a changed, diverged or failed run, as a new run.

    The new run keeps the old one's receipts and any input that you don't give again. WRITE is a
    call's id, a prefix of one, or a tool's name.
    """


@_command("cancel", "recovery")
@run_argument
@by_option
def cancel() -> None:
    """End an open run for good."""


@_command("approve", "answers")
@run_argument
@click.option(
    "--argument",
    "edits",
    metavar="KEY=VALUE",
    multiple=True,
    help="Send the call with this argument changed. VALUE is read by the argument's type.",
)
@request_option
@by_option
def approve() -> None:
    """Let a waiting call be sent, once, when the run is resumed.

    If it repeats a write that has happened, that write is then made a second time. An undo that
    failed or was denied is sent again.
    """


@_command("deny", "answers")
@run_argument
@click.option("--reason", metavar="TEXT", help="Why, for the record and for the step.")
@request_option
@by_option
def deny() -> None:
    """Refuse a waiting call.

    If it repeats a write that has happened, it gets that one's result, and the step goes on. If it
    is an undo, its write stays as it is, with a warning.
    """


@_command("answer", "answers")
@run_argument
@click.argument("value")
@request_option
@by_option
def answer() -> None:
    """Answer a step's question.

    VALUE is one of its choices, or is read by its type. If it has neither, VALUE is JSON, such as
    42, true or '"42"', and anything else is text.
    """


@_command("signal", "answers")
@click.argument("words", metavar="[RUN] NAME [VALUE]", nargs=-1, required=True)
@click.option("--session", metavar="ID", help="In place of RUN: its first run to receive it.")
@click.option("--idempotency-key", metavar="KEY", help="A second signal with it adds nothing.")
def signal() -> None:
    """Send a run or a session a signal, for `ctx.receive`.

    VALUE is JSON, such as 42, true or '"42"', and anything else is text. Without it, it is null.
    """


@_command("resolve", "answers")
@run_argument
@click.option("--happened", is_flag=True, help="The write took effect.")
@click.option("--not-happened", is_flag=True, help="It didn't and won't: resume sends it again.")
@click.option("--result", metavar="VALUE", help="What the tool returned, read by its return type.")
@click.option(
    "--error",
    metavar="TEXT",
    help="With --not-happened: give the step this error, and don't resend.",
)
@request_option
@by_option
def resolve() -> None:
    """Say what became of a write whose outcome is unknown."""


@_command("raise-budget", "answers")
@run_argument
@limit_options
@request_option
@by_option
def raise_budget() -> None:
    """Raise the budget that a run has used up.

    Each limit is the new total, and not an amount to add.
    """


_QUOTA = click.Group(
    "quota", no_args_is_help=False, help="Set, remove and list the limits that runs share."
)
COMMANDS.append(_QUOTA)


@_command("set", "quotas", _QUOTA)
@click.argument("name")
@click.option("--usd", metavar="N", help="The most dollars.")
@click.option("--tokens", type=int, metavar="N", help="The most tokens.")
@click.option("--calls", type=int, metavar="N", help="The most calls. 0 stops them all.")
@click.option(
    "--period",
    type=click.Choice([period.value for period in Period]),
    help="How often it starts again, in UTC. Default: never.",
)
@click.option("--per", metavar="KEY", help="Give each value of this label its own allowance.")
@click.option(
    "--where",
    metavar="KEY=VALUE",
    multiple=True,
    callback=label_pairs,
    help="Bind only runs with this label; repeat it for several.",
)
@click.option(
    "--on-exhaustion",
    type=click.Choice(["fail", "wait"]),
    default="fail",
    help="What a run does when there is no room. Default: fail.",
)
@by_option
def set_quota() -> None:
    """Set a quota, for open runs too.

    It replaces every option of one with that name, and keeps what that has spent.
    """


@_command("remove", "quotas", _QUOTA)
@click.argument("name")
@by_option
def remove_quota() -> None:
    """End a quota, and forget its use."""


@_command("list", "quotas", _QUOTA)
@label_option("Only what binds a run with this label")
@click.option(
    "--limit",
    type=int,
    default=TABLE_ROWS,
    metavar="N",
    help=f"At most this many allowances of each, the fullest first. Default: {TABLE_ROWS}.",
)
def list_quotas() -> None:
    """Show each quota's use against its limits."""


@_command("why", "explanations")
@click.argument("artifact", metavar="ARTIFACT")
@all_option
def why() -> None:
    """Show where an artifact came from, and what consumed it.

    ARTIFACT is RUN~STEP, RUN~INPUT, or another id that `show` prints. RUN may be a unique prefix
    or `last`.
    """


@_command("rejudge", "explanations")
@run_argument
@click.option(
    "--policy",
    "file",
    metavar="FILE",
    required=True,
    help="A TOML or JSON file of a policy's keys, or a manifest that has a policy.",
)
@by_option
def rejudge() -> None:
    """Judge a sealed run's findings under another policy.

    No code runs. The run stays as it is, and the judgment is a record of its own.
    """


@_command("replay", "replays")
@click.argument("run", metavar="[RUN | FILE]", required=False)
@flow_option
@click.option(
    "--fresh",
    metavar="TOOL",
    multiple=True,
    help="Execute this tool, or all with the effect 'read' or 'model'. Never a write.",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Replay every sealed live run. With a RUN or FILE: leave nothing out of its report.",
)
@click.option("--name", metavar="NAME", help="With --all, only runs of the flow with this name.")
@label_option("With --all, only runs with this label")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status if status.sealed]),
    multiple=True,
    help="With --all, only runs with this status; repeat it for several.",
)
@click.option("--since", metavar="TIME", type=age_or_moment, help="With --all: 7d, 12h or a date.")
@click.option("--until", metavar="TIME", type=age_or_moment, help="With --all, as --since.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="With --all, the newest N.")
@click.option(
    "--jobs", type=click.IntRange(1), metavar="N", help="With --all, runs at once. Default: 8."
)
@click.option("--archive", metavar="PLACE", help="Take RUN from this archive, and not the store.")
@click.option("--junit", metavar="FILE", help="Also write the results there as JUnit XML.")
@backend_option
def replay() -> None:
    """Run a flow's code against the record. It never writes.

    Name a run, or the file of a packet, or give --all.
    """


@_command("experiment", "experiments")
@click.argument("target", metavar="FLOW")
@click.option("--usd", metavar="N", help="The most dollars that it may spend in all.")
@click.option("--tokens", type=int, metavar="N", help="The most tokens.")
@click.option("--calls", type=int, metavar="N", help="The most calls that are made anew.")
@click.option("--seconds", type=float, metavar="N", help="The most time.")
@click.option(
    "--fresh",
    metavar="TOOL",
    multiple=True,
    help="Also execute this tool, or all with the effect 'read'. Model calls always are.",
)
@click.option(
    "--may-differ",
    metavar="PATH",
    multiple=True,
    help="A part of a write that isn't compared, such as tool:send.arguments.text.",
)
@number_option("--samples", click.IntRange(1), 3, "How often a run that differs is tried.")
@click.option("--baseline", metavar="FLOW", help="The old flow, to tell a change from chance.")
@click.option(
    "--inputs",
    metavar="FILE.py:FUNCTION",
    help="A function from a run's Trace to the flow's inputs, as observed runs need.",
)
@click.option("--name", metavar="NAME", help="Runs of the flow with this name. Default: FLOW's.")
@label_option("Only runs with this label")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status if status.sealed]),
    multiple=True,
    help="Only runs with this status; repeat it for several.",
)
@click.option("--since", metavar="TIME", type=age_or_moment, help="7d, 12h or a date.")
@click.option("--until", metavar="TIME", type=age_or_moment, help="As --since.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N runs.")
@number_option("--jobs", click.IntRange(1), 8, "How many runs at once.")
@number_option(
    "--tolerate", click.FloatRange(0, 1), 0, "The share that may be unstable or inconclusive."
)
@click.option("--id", "given_id", metavar="ID", help="With a known id, go on without paying again.")
@click.option("--junit", metavar="FILE", help="Also write the results there as JUnit XML.")
@click.option("--html", metavar="FILE", help="Also write the report there, as one page.")
@all_option
@backend_option
def experiment() -> None:
    """See what a new prompt or model would have done in past runs.

    Model calls are made anew, within one budget. No write is sent, and no person is asked. It exits
    1 if a write or a rule changed, and 3 if it can't tell.
    """


@_command("diff", "replays")
@click.argument("a", metavar="A")
@click.argument("b", metavar="B")
@all_option
def diff() -> None:
    """Show where run B parts from run A, and what follows."""


@_command("audit", "audit")
@click.option(
    "--anchor", metavar="FILE_OR_HEAD", help="An earlier audit's head, or a file that holds it."
)
@click.option(
    "--write-anchor",
    "keep_in",
    metavar="FILE",
    help="If all is intact, keep the head in this file. An anchor already there is checked first.",
)
@click.option("--archive", metavar="PLACE", help="Check this archive, and not the store.")
def audit() -> None:
    """Check the store or an archive for damage and edits."""


@_command("export", "packets")
@run_argument
@click.option("--out", metavar="FILE", required=True, help="A file that doesn't exist yet.")
@click.option("--key", metavar="PEM", help="Sign it with this private key.")
def export() -> None:
    """Write a run's audit packet.

    That is one file, which can be checked without the store.
    """


@_command("verify", "packets")
@click.argument("file")
@click.option("--key", metavar="PUB", help="The public key that must have signed it.")
@click.option("--walk", is_flag=True, help="Show the way from the verdict back to its sources.")
@click.option(
    "--max-bytes",
    type=int,
    metavar="N",
    default=PACKET_BYTES,
    help=f"Refuse a packet that unpacks to more. Default: {PACKET_BYTES:,}.",
)
def verify() -> None:
    """Check an audit packet. It needs no store, and runs none of the flow's code."""


@_command("observe", "observe")
@click.argument("file", metavar="FILE")
@click.option(
    "--flow", "target", metavar="FLOW", help="Apply its checks and guards. Its steps never run."
)
@label_option("A label for each run")
@backend_option
def observe() -> None:
    """Record and check work that ran elsewhere.

    FILE holds traces (OTLP JSON or JSON Lines, Tempo, Jaeger, Langfuse, LangSmith) or transcripts
    (OpenAI, Anthropic, coding agents' logs). Each trace or conversation becomes a run, once.
    """


@_command("erase", "maintenance")
@click.argument("run", metavar="[RUN]", required=False)
@click.option("--session", metavar="ID", help="The runs of this session, and so its items.")
@label_option("The runs with this label")
@click.option(
    "--before",
    metavar="TIME",
    type=age_or_moment,
    help="Runs sealed before this, such as 2025-01-31 or 2025-01-31T09:00Z. Local unless zoned.",
)
@click.option(
    "--older-than", "aged", metavar="AGE", type=ago, help="Runs sealed longer ago, such as 30d."
)
@click.option("--all", "everything", is_flag=True, help="Every sealed run of the tenant.")
@click.option("--archive", metavar="PLACE", help="Erase them in this archive too, dropped or not.")
@by_option
def erase() -> None:
    """Erase the payloads of sealed runs, for good. Their events stay.

    It exits 1 if it had to leave some, or an archive still has copies.
    """


@_command("archive", "maintenance")
@click.option("--out", metavar="PLACE", required=True, help="A folder, or s3://BUCKET/PREFIX.")
@click.option("--drop", is_flag=True, help="Then drop the archived runs from the store.")
@click.option(
    "--older-than", "before", metavar="AGE", type=ago, help="Drop only those this old, such as 30d."
)
@by_option
def archive() -> None:
    """Add the tenant's sealed runs to a Parquet archive. Many stores can share one."""


@_command("backup", "maintenance")
@click.option("--out", metavar="DIR", required=True, help="A folder that doesn't exist yet.")
def backup() -> None:
    """Copy the whole store, with every tenant, to a new folder."""


@_command("confirm-restore", "maintenance")
@by_option
def confirm_restore() -> None:
    """Say that the tenant's runs did nothing, and got no signal or answer, since this backup."""


@_command("move", "maintenance")
@click.option("--to", metavar="STORE", required=True, help="A new folder, or a postgresql:// URL.")
def move() -> None:
    """Move the whole store to a new folder or PostgreSQL schema, and retire this one."""


@_command("sql", "maintenance")
@click.argument("query")
@click.option("--max-rows", type=int, metavar="N", default=SQL_ROWS, help=f"Default: {SQL_ROWS:,}.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    default=SQL_SECONDS,
    help=f"Default: {SQL_SECONDS:g}.",
)
def sql() -> None:
    """Query a copy of the tenant's record. SHOW TABLES lists what is there."""


@_command("stress", "stress")
@number_option("--runs", click.IntRange(1, 10**9), 1000, "How many runs in all.")
@number_option("--concurrency", click.IntRange(1, 10**6), 100, "How many runs at once.")
@number_option("--steps", click.IntRange(1, 10**5), 10, "Steps in a run. Each makes one write.")
@number_option(
    "--payload-bytes", click.IntRange(0, 2 * 10**8), 200, "The size of a write's result."
)
@number_option("--tool-seconds", click.FloatRange(0, 3600), 0, "How long a write takes.")
@number_option(
    "--failure-rate", click.FloatRange(0, 1), 0, "The share of steps that meet a failure."
)
@number_option("--seed", click.IntRange(0, 2**64), 0, "Of the failures and payloads.")
@backend_option
@settle_option
def stress() -> None:
    """Measure this machine under a synthetic load.

    It makes a scratch store on the disk or in the database of --store, audits it, and removes it.
    Your own is not touched.
    """
