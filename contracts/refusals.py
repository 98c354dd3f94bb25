"""Refusals: what a gate says when it says no. Their codes are stable."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from attrs import frozen

from affidavit.contracts.vocabulary import Category, Gate, Owner

_CLASSES = {
    (Gate.RESOLUTION, Category.STRUCTURAL): """
        flow.invalid flow.empty flow.not_found manifest.invalid name.invalid id.duplicate
        step.cycle step.unknown tool.unknown tool.duplicate tool.invalid check.unknown
        input.missing input.unknown input.invalid budget.invalid option.invalid
        observation.invalid observation.limit plan.limit file.limit
        quota.invalid quota.unknown
    """,
    (Gate.RESOLUTION, Category.SEMANTIC): """
        flow.deprecated dataset.deprecated type.mismatch plan.changed upgrade.refused
    """,
    (Gate.RESOLUTION, Category.ENVIRONMENTAL): """
        dataset.changed dataset.missing environment.python environment.package
    """,
    (Gate.RESOLUTION, Category.AUTHORITY): "tenant.required tenant.mismatch dataset.tenant",
    (Gate.AUTHORITY, Category.STRUCTURAL): """
        mode.unknown mode.unsafe
        executor.missing budget.unreserved
        run.unknown run.ambiguous request.unknown request.ambiguous answer.invalid
        call.unknown call.on_loop call.inside_tool call.unsupported
        run.limit agent.unbounded artifact.unknown artifact.schema secret.unknown
        session.missing
    """,
    (Gate.AUTHORITY, Category.SEMANTIC): """
        run.conflict run.open run.sealed run.busy run.unresolved request.answered policy.coverage
    """,
    (Gate.AUTHORITY, Category.ENVIRONMENTAL): """
        runtime.closed runtime.broken backend.mismatch worker.unavailable worker.mismatch
    """,
    (Gate.AUTHORITY, Category.AUTHORITY): """
        grant.tenant grant.mode grant.effect policy.effect token.revoked
        call.outside_step call.undeclared call.nested_write call.masked child.tool
        call.ungoverned call.repeated once.nested
        artifact.withheld
    """,
    (Gate.REPLAY, Category.AUTHORITY): "replay.write",
    (Gate.PERSISTENCE, Category.STRUCTURAL): """
        packet.unreadable packet.newer packet.limit packet.unsafe packet.tampered
        packet.readonly key.invalid
        value.unsupported value.unrebuildable value.malformed value.limit message.limit
        store.protocol archive.missing archive.newer
        store.invalid store.newer store.schema store.identity store.moved sql.invalid
    """,
    (Gate.PERSISTENCE, Category.SEMANTIC): """
        store.behind store.damaged record.tampered payload.missing payload.corrupt
        archive.conflict archive.damaged run.archived
    """,
    (Gate.PERSISTENCE, Category.ENVIRONMENTAL): """
        file.exists file.io extra.missing
        store.locked store.restored store.full store.io erasure.io backup.io sql.io sql.limit
        audit.io move.io
        payload.unavailable archive.io store.unreachable store.denied store.readonly
    """,
}

CODES: Mapping[str, tuple[Gate, Category]] = {
    code: key for key, codes in _CLASSES.items() for code in codes.split()
}

_OWNERS = {"dataset.changed": Owner.INGEST, "dataset.missing": Owner.INGEST}


@frozen
class Problem:
    """One thing that a gate found wrong."""

    code: str
    message: str


class Refusal(Exception):
    """A gate refused. `code` is that of the first problem, and `problems` lists them all."""

    def __init__(self, code: str, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.gate, self.category = CODES[code]
        self.owner = _OWNERS.get(code, Owner.RUNTIME)
        self.problems = tuple(problems) or (Problem(code, message),)

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> Self:
        first = problems[0]
        if len(problems) == 1:
            return cls(first.code, first.message)
        lines = [f"{len(problems)} problems:", *(f"- {p.message} [{p.code}]" for p in problems)]
        return cls(first.code, "\n".join(lines), problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.problems)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message when `word` is a near miss, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def closed_runtime() -> Refusal:
    return Refusal("runtime.closed", "The runtime has closed. Open another to go on.")


def running_run(run_id: str) -> Refusal:
    return Refusal("run.busy", f"Run {run_id} is running. Upgrade it once it waits, if it does.")


def archived_run(run_id: str) -> Refusal:
    return Refusal(
        "run.archived",
        f"Run {run_id!r} has ended, and this store has dropped it. Its id can't be used again. "
        "The view `erasures` names the archive that has it.",
    )


def unknown_run(run_id: str, tenant: str) -> Refusal:
    return Refusal("run.unknown", f"Tenant {tenant!r} has no run {run_id!r}. List runs to see ids.")
