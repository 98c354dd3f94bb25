"""People's answers: `approve`, `deny`, `answer`, `resolve` and `raise-budget`. Also `signal`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import click

import affidavit as af
from affidavit.cli.invocation import Invocation, Outcome
from affidavit.cli.views.requests import answered_view, signalled_view
from affidavit.contracts.answers.expectations import Notation, Written
from affidavit.contracts.budgets import Budget
from affidavit.contracts.results import Run


async def approve(
    invocation: Invocation, run: str, edits: Sequence[str], request: str | None, by: str
) -> Outcome:
    arguments = {}
    for edit in edits:
        name, equals, value = edit.partition("=")
        if not equals or name in arguments:
            raise click.UsageError(f"--argument {edit!r:.80}: give KEY=VALUE, once for each key.")
        arguments[name] = Written(value, Notation.COMMAND_LINE)
    return await _record_answer(
        invocation,
        run,
        f"Approved by {by}, with {', '.join(arguments)} edited." if edits else f"Approved by {by}.",
        lambda runtime, run_id: runtime.approve(
            run_id, by=by, request=request, arguments=arguments
        ),
    )


async def deny(
    invocation: Invocation, run: str, reason: str | None, request: str | None, by: str
) -> Outcome:
    return await _record_answer(
        invocation,
        run,
        f"Denied by {by}.",
        lambda runtime, run_id: runtime.deny(run_id, by=by, request=request, reason=reason),
    )


async def answer(
    invocation: Invocation, run: str, value: str, request: str | None, by: str
) -> Outcome:
    written = Written(value, Notation.COMMAND_LINE)
    return await _record_answer(
        invocation,
        run,
        f"Answered by {by}.",
        lambda runtime, run_id: runtime.answer(run_id, written, by=by, request=request),
    )


async def signal(
    invocation: Invocation, words: Sequence[str], session: str | None, idempotency_key: str | None
) -> Outcome:
    run, *rest = words if session is None else ("", *words)
    if len(rest) not in (1, 2):
        raise click.UsageError("Give RUN NAME [VALUE], or --session ID NAME [VALUE].")
    name, written = rest[0], Written(rest[1], Notation.COMMAND_LINE) if rest[1:] else None
    if session is not None:
        async with invocation.runtime() as runtime:
            await runtime.signal_session(session, name, written, idempotency_key=idempotency_key)
        return Outcome({"session": session, "name": name}, ["The session has the signal."])
    async with invocation.run_to_change(run) as (runtime, run_id):
        await runtime.signal(run_id, name, written, idempotency_key=idempotency_key)
        trace = await runtime.trace(run_id)
    return Outcome(trace.run, signalled_view(name, trace, invocation.command_line))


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


async def raise_budget(
    invocation: Invocation, run: str, request: str | None, by: str, **limits: Any
) -> Outcome:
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
    async with invocation.run_to_change(run) as (runtime, run_id):
        await give(runtime, run_id)
        trace = await runtime.trace(run_id)
    return Outcome(trace.run, answered_view(done, trace, invocation.command_line))
