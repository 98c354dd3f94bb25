"""What a step adds to its own trace: draws, warnings, artifacts and evidence."""

from typing import TYPE_CHECKING

from attrs import evolve

from affidavit.actors.mail import messages as m
from affidavit.actors.planner.calls.entropy import allows_entropy
from affidavit.actors.planner.frames import Authority
from affidavit.contracts.artifacts.records import artifact_at
from affidavit.contracts.judging.builtin import OWNERS
from affidavit.contracts.record import events as e
from affidavit.contracts.record.fold import need_of
from affidavit.contracts.vocabulary import Result

if TYPE_CHECKING:
    from affidavit.actors.planner.session import Session


def note(session: "Session", message: m.Note) -> None:
    if by := session.passes.get(message.token):
        session.log.note(message.events)
        allows_entropy(session, by, None)


def look(session: "Session", message: m.Look) -> None:
    """A replay answers from its source, so that a step sees the same times and positions."""
    own = artifact_at(session.fold, message.path)
    recorded = artifact_at(session.source, message.path) if own and session.source else None
    if own and recorded:
        own = evolve(own, position=recorded.position, created_at=recorded.created_at)
    message.reply.send(own)


def produce(session: "Session", message: m.Produce) -> None:
    """Record an artifact or evidence once, however many passes come this way."""
    fold, event, by = session.fold, message.event, session.passes.get(message.token)
    if by is None or by.authority is Authority.NOTHING:
        return message.reply.send(m.Parked())
    if event.path not in fold.products:
        shortfall = fold.accounts[event.step].shortfall(need_of(event))
        if shortfall is not None and session.source is None:
            message.reply.send(m.Parked())
            return session.exhaust(shortfall)
        session.log.emit(event)
        if isinstance(event, e.EvidenceGiven) and not event.passed:
            failure = e.Found(
                by.frame.path,
                event.evidence_kind,
                (by.work.spec.id,),
                Result.FAILED,
                message.blocking,
                event.deterministic,
                "evidence",
                event.detail,
                OWNERS[by.work.spec.kind],
                message.token.visibility,
            )
            session.log.emit(failure)
            if message.blocking and session.source is None:
                message.reply.send(m.Parked())
                return session.objected(failure)
    recorded = session.source.products.get(event.path) if session.source else None
    message.reply.send(recorded or fold.products[event.path])
