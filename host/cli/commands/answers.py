"""People's answers: `approve`, `deny`, `answer`, `resolve` and `raise-budget`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

import affidavit as af
from affidavit.cli.invocation import Invocation, Outcome, command
from affidavit.cli.options import by_option, run_argument
from affidavit.cli.views.requests import answered_view
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.budgets import DIMENSIONS, Budget
from affidavit.contracts.results import Run

_F = TypeVar("_F", bound=Callable[..., Any])

request_option = click.option(
    "--request",
    metavar="ID",
    help="The request, as `show` prints it. Needed unless it is the only one that the run has had.",
)


@command("approve")
@run_argument
@request_option
@by_option
async def approve(invocation: Invocation, run: str, request: str | None, by: str) -> Outcome:
    """Let a waiting call be sent, once, when the run is resumed.

    If it repeats a write that has happened, that write is then made a second time.
    """
    return await _record_answer(
        invocation,
        run,
        f"Approved by {by}.",
        lambda runtime, run_id: runtime.approve(run_id, by=by, request=request),
    )


@command("deny")
@run_argument
@click.option("--reason", metavar="TEXT", help="Why, for the record and for the step.")
@request_option
@by_option
async def deny(
    invocation: Invocation, run: str, reason: str | None, request: str | None, by: str
) -> Outcome:
    """Refuse a waiting call.

    If it repeats a write that has happened, it gets that one's result, and the step goes on.
    """
    return await _record_answer(
        invocation,
        run,
        f"Denied by {by}.",
        lambda runtime, run_id: runtime.deny(run_id, by=by, request=request, reason=reason),
    )


@command("answer")
@run_argument
@click.argument("value")
@request_option
@by_option
async def answer(
    invocation: Invocation, run: str, value: str, request: str | None, by: str
) -> Outcome:
    """Answer a step's question.

    VALUE is one of its choices, or is read by its type. If it has neither, VALUE is JSON, such as
    42, true or '"42"', and anything else is text.
    """
    written = Written(value, Notation.COMMAND_LINE)
    return await _record_answer(
        invocation,
        run,
        f"Answered by {by}.",
        lambda runtime, run_id: runtime.answer(run_id, written, by=by, request=request),
    )


@command("resolve")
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
async def resolve(
    invocation: Invocation,
    run: str,
    happened: bool,
    not_happened: bool,
    result: str | None,
    error: str | None,
    request: str | None,
    by: str,
) -> Outcome:
    """Say what became of a write whose outcome is unknown."""
    if happened == not_happened:
        raise click.UsageError("Give exactly one of --happened and --not-happened.")
    if not_happened and result is not None:
        raise click.UsageError("A write that did not happen has no --result.")
    if happened and error is not None:
        raise click.UsageError("--error goes with --not-happened.")
    if error is not None and not error.strip():
        raise click.UsageError("--error is empty. Say what the step should be told.")
    value = None if result is None else Written(result, Notation.COMMAND_LINE)
    return await _record_answer(
        invocation,
        run,
        f"Resolved by {by}: the write {'happened' if happened else 'did not happen'}.",
        lambda runtime, run_id: runtime.resolve(
            run_id, happened=happened, result=value, error=error, by=by, request=request
        ),
    )


def _flag(dimension: str) -> str:
    return "--" + dimension.replace("_", "-")


def _limit_options(function: _F) -> _F:
    for dimension in reversed(DIMENSIONS):
        kind = {"seconds": float, "usd": str}.get(dimension, int)
        words = f"The new limit of {dimension.replace('_', ' ')}."
        function = click.option(_flag(dimension), type=kind, metavar="N", help=words)(function)
    return function


@command("raise-budget")
@run_argument
@_limit_options
@request_option
@by_option
async def raise_budget(
    invocation: Invocation, run: str, request: str | None, by: str, **limits: Any
) -> Outcome:
    """Raise the budget that a run has used up.

    Each limit is the new total, and not an amount to add.
    """
    if all(limit is None for limit in limits.values()):
        raise click.UsageError("Give a new limit, such as --usd 2.50 or --calls 100.")
    budget = Budget(**limits)
    return await _record_answer(
        invocation,
        run,
        f"Budget raised by {by}.",
        lambda runtime, run_id: runtime.raise_budget(run_id, budget, by=by, request=request),
    )


async def _record_answer(
    invocation: Invocation, run: str, done: str, give: Callable[[af.Runtime, str], Awaitable[Run]]
) -> Outcome:
    async with invocation.run_named(run) as (runtime, run_id):
        await give(runtime, run_id)
        trace = await runtime.trace(run_id)
    return Outcome(trace.run, answered_view(done, trace, invocation.command_line))


COMMANDS = (approve, deny, answer, resolve, raise_budget)
