"""Reading what an experiment compares: a run that it tries again, and that run's samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal

from attrs import frozen

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.system import System
from affidavit.contracts.experiments.arguments import Leeway
from affidavit.contracts.experiments.comparison import Comparison
from affidavit.contracts.experiments.conduct import Conduct, outages, refs_of_conduct, repeats
from affidavit.contracts.experiments.outcomes import Sample
from affidavit.contracts.experiments.report import Usage
from affidavit.contracts.payloads import Ref, read_object
from affidavit.contracts.plans.manifest import Manifest
from affidavit.contracts.record import events as e
from affidavit.contracts.record.calls import ITEMS
from affidavit.contracts.record.chain import fold_run, read_events
from affidavit.contracts.record.fold import Fold
from affidavit.contracts.record.ledger import dollars
from affidavit.contracts.record.state import Record
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.sessions import Append, Reading
from affidavit.contracts.summaries.charges import charged
from affidavit.contracts.values.converter import structure
from affidavit.contracts.values.jsontext import dumps, loads
from affidavit.contracts.vocabulary import Effect
from affidavit.runtime.reader import Reader, lost_payload
from affidavit.runtime.replays import recorded_plan
from affidavit.storage.protocols import ERASED, Queries


@frozen
class Stored:
    """A run's entries and their fold."""

    entries: sm.Stored
    fold: Fold

    @classmethod
    def of(cls, stored: sm.Stored) -> "Stored":
        return cls(stored, fold_run(*stored.entries[0][:2], read_events(stored.entries)))

    @property
    def had_an_outage(self) -> bool:
        return self.fold.status.sealed and bool(outages(self.fold.freeze()))

    @property
    def has_diverged(self) -> bool:
        """It was resumed, and its code didn't repeat its calls."""
        stop, kinds = self.fold.divergence, (entry.kind for entry in self.entries.entries)
        return stop is not None and stop.code == "resume.diverged" and e.RunResumed.kind in kinds

    @property
    def spent(self) -> Usage:
        """On every try of its fresh calls."""
        charges, _ = charged(None, self.entries.entries)
        each = (
            Usage(calls=1, tokens=c.tokens, usd=dollars(c.usd), estimated=bool(c.estimated_calls))
            for c in charges
            if c.tool in self.fold.started.fresh
        )
        return sum(each, Usage())


@frozen
class Source:
    """A run that is fit to be tried again."""

    conduct: Conduct
    session_length: int | None
    leeway: Leeway

    def usage_like(self, stored: Stored) -> Usage:
        """What the counterparts of its fresh tools cost. A model's tool may have another name."""
        sample, fresh = stored.fold, set(stored.fold.started.fresh)
        has_model = any(s.call.tool in fresh for s in _model_calls(sample))
        models = {s.call.tool for s in _model_calls(self.conduct.record) if has_model}
        known = {s.call.tool for s in sample.calls.values()}
        return _usage(self.conduct.record, fresh | (models - known))


class SampleReader:
    def __init__(self, system: System, reader: Reader, may_differ: tuple[str, ...]) -> None:
        self._system, self._reader, self._may_differ = system, reader, may_differ
        self._manifests: dict[Ref, Manifest] = {}
        self.has_met_running = False
        self._runs_ahead: dict[str, Stored | None] = {}
        self._payloads_ahead: Mapping[Ref, bytes] = {}

    async def read_ahead(self, run_ids: Sequence[str], sample_ids: Sequence[str]) -> None:
        """Two reads for many runs, in place of two for each. What they miss is read as ever."""
        self._runs_ahead, self._payloads_ahead, refs = {}, {}, set[Ref]()
        ids = [*run_ids, *sample_ids]
        for name, entries in zip(ids, await self._reader.stored_runs(ids), strict=True):
            self.has_met_running |= entries.live and name not in run_ids
            with suppress(Refusal):  # It is that run's own, and comes again in its turn.
                stored = self._runs_ahead[name] = Stored.of(entries) if entries.entries else None
                if stored is not None:
                    refs |= refs_of_conduct(record := stored.fold.freeze())
                    refs.update(filter(None, _script_refs(record) if name in run_ids else ()))
        with suppress(Refusal):
            self._payloads_ahead = await self._reader.payloads(refs, from_disk=True)

    async def stored(self, run_id: str) -> Stored | None:
        if run_id in self._runs_ahead:
            return self._runs_ahead[run_id]
        [stored] = await self._reader.stored_runs([run_id])
        self.has_met_running |= stored.live
        return Stored.of(stored) if stored.entries else None

    async def source(self, run_id: str) -> Source:
        """Refuses a run whose record can't be compared with."""
        stored = self._runs_ahead.get(run_id) or Stored.of(await self._reader.stored_run(run_id))
        record = stored.fold.freeze()
        if any(isinstance(event, e.Unread) for event in stored.fold.noted):
            message = "Its import left a call unread, so not all its writes are known."
            raise Refusal("observation.invalid", message)
        conduct = await self.whole_conduct(record)
        leeway = Leeway(self._may_differ, conduct.is_observed)
        return Source(conduct, await self._session_length(stored, conduct), leeway)

    async def sample(self, source: Source, stored: Stored) -> Sample:
        record, noted = stored.fold.freeze(), stored.fold.noted
        link = next(event for event in noted if isinstance(event, e.Samples))
        conduct = await self._conduct(record, link.fitted)
        fitted = read_object(conduct.payloads[link.fitted]) if link.fitted else {}
        comparison = Comparison(
            then=source.conduct,
            now=conduct,
            pairs={each.id: each.source for each in noted if isinstance(each, e.CallPaired)},
            unanswered=tuple(each.call.id for each in noted if isinstance(each, e.CallUnanswered)),
            leeway=source.leeway,
            fitted={call: dumps(tree) for call, tree in fitted.items()},
        )
        return Sample(
            id=record.run_id,
            changes=comparison.changes(),
            is_final=record.status.sealed and not outages(record),
            is_cut_short=conduct.is_cut_short,
            has_failure=bool(conduct.failures),
            same_requests=repeats(source.conduct.record, record, Effect.MODEL),
            usage=_usage(record, record.started.fresh),
        )

    async def whole_conduct(self, record: Record) -> Conduct:
        """With all that a script needs."""
        return await self._conduct(record, *_script_refs(record))

    async def _conduct(self, record: Record, *more: Ref | None) -> Conduct:
        payloads = await self._whole({*refs_of_conduct(record), *filter(None, more)})
        if (ref := record.started.flow.plan) not in self._manifests:
            if (plan := await recorded_plan(self._reader, record)) is None:
                raise _erased()
            self._manifests[ref] = plan.manifest
        return Conduct(record, self._manifests[ref], payloads)

    async def _whole(self, refs: set[Ref]) -> Mapping[Ref, bytes]:
        payloads = {ref: self._payloads_ahead[ref] for ref in refs if ref in self._payloads_ahead}
        payloads |= await self._reader.payloads(refs - payloads.keys(), from_disk=True)
        if lost := refs - payloads.keys():
            raise lost_payload(min(lost))
        if ERASED in payloads.values():
            raise _erased()
        return payloads

    async def _session_length(self, stored: Stored, conduct: Conduct) -> int | None:
        session, states = conduct.record.started.session, conduct.record.calls.values()
        results = (s.result for s in states if s.call.tool == ITEMS and s.result)
        readings = [structure(loads(conduct.payloads[ref]), Reading) for ref in results]
        for reading in filter(lambda each: each.spans, readings):
            wanted = self._reader.tenant, session or "", reading.spans
            if not await self._system.query(Queries.appends_at, *wanted):
                raise Refusal("payload.missing", "Items that it read of its session are gone.")
        own = (Append.of(x) for x in stored.entries.entries if x.kind == e.SessionAppended.kind)
        ends = [r.spans[-1][1] if r.spans else 0 for r in readings]
        return min((*ends, *(append.event.number for append in own)), default=None)


def _script_refs(record: Record) -> list[Ref | None]:
    outcomes = (ref for s in record.calls.values() for ref in (s.result, s.error, s.edited))
    return [*outcomes, *(given.value for given in record.started.flow.inputs)]


def _usage(record: Record, tools: Collection[str]) -> Usage:
    """Each call counts once, so that a try which a crash cut doesn't make a flow look dearer."""
    total = Usage()
    for state in record.calls.values():
        if state.call.tool in tools and state.tries and state.source is None:
            tokens, usd = state.cost.tokens or 0, state.cost.usd
            estimated = state.estimated or (state.call.effect is Effect.MODEL and usd is None)
            total += Usage(calls=1, tokens=tokens, usd=usd or Decimal(0), estimated=estimated)
    return total


def _model_calls(record: Record | Fold) -> Iterable[e.CallState]:
    return (state for state in record.calls.values() if state.call.effect is Effect.MODEL)


def _erased() -> Refusal:
    return Refusal("payload.missing", "Its values have been erased.")
