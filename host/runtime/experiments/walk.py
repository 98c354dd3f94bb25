"""Going through an experiment's runs, and taking as many samples of each as it calls for."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import TypeAlias

from affidavit.actors.system import System
from affidavit.contracts.experiments.outcomes import OUT_OF_BUDGET, Totals, Tries
from affidavit.contracts.experiments.report import (
    ExperimentChange,
    ExperimentReport,
    ExperimentRun,
    Usage,
)
from affidavit.contracts.refusals import Refusal
from affidavit.runtime.experiments.definitions import Definition
from affidavit.runtime.experiments.samples import SampleReader, Source, Stored
from affidavit.runtime.reader import Reader
from affidavit.runtime.replays import CONCERN_EVERY_RUN, for_each

Progress: TypeAlias = Callable[[ExperimentRun, int, int], object]
Start: TypeAlias = Callable[[Source, str, bool], Awaitable[bool]]
"""Runs the sample of that id, of the baseline or not. False if nothing more can be paid for."""

_MOST_EXAMPLES = 3
_RUNS_AHEAD, _SAMPLES_AHEAD = 16, 3


class Walk:
    """One pass. A sample's id is made from its place, so that none has to be listed.

    Without `start`, it only reads what is on record.
    """

    def __init__(
        self,
        system: System,
        reader: Reader,
        name: str,
        definition: Definition,
        start: Start | None = None,
    ) -> None:
        self._name, self._definition, self._start = name, definition, start
        self.samples = SampleReader(system, reader, definition.may_differ)
        self.totals, self._spent = Totals(), Usage()
        self.examples: dict[bool, list[tuple[Source, Stored]]] = {False: [], True: []}
        """A few samples that have ended, of the baseline or not."""

    async def report(
        self, concurrency: int = 1, progress: Progress | None = None
    ) -> ExperimentReport:
        definition, totals = self._definition, self.totals

        async def one(index: int) -> None:
            run = totals.add(await self._tries(index))
            if progress is not None:
                progress(run, len(totals.runs), len(definition.run_ids))

        every = range(len(definition.run_ids))
        if self._start is not None:
            await for_each(every, one, concurrency)
        else:
            for indexes in (every[at : at + _RUNS_AHEAD] for at in every[::_RUNS_AHEAD]):
                await self._read_ahead(indexes)
                await for_each(indexes, one, concurrency)
        has_baseline = definition.baseline is not None
        return totals.report(
            self._name, definition.flow, definition.run_ids, self._spent, has_baseline=has_baseline
        )

    async def _read_ahead(self, indexes: range) -> None:
        definition = self._definition
        sides = (False, True) if definition.baseline else (False,)
        ids = (self._ids(index, side) for index in indexes for side in sides)
        most = min(definition.samples, _SAMPLES_AHEAD)
        samples = [sample_id for each in ids for sample_id in islice(each, most)]
        await self.samples.read_ahead([definition.run_ids[index] for index in indexes], samples)

    async def _tries(self, index: int) -> Tries:
        definition, tries = self._definition, Tries(self._definition.run_ids[index])
        ids = {is_baseline: self._ids(index, is_baseline) for is_baseline in (False, True)}
        spent: dict[str, Usage] = {}
        wanting = partial(tries.next_of, definition.samples, has_baseline=bool(definition.baseline))
        try:
            source = await self.samples.source(tries.run_id)
            while (samples := wanting()) is not None:
                is_baseline = samples is tries.baseline
                if not (stored := await self._next(source, ids[is_baseline], is_baseline, spent)):
                    tries.obstacle = OUT_OF_BUDGET
                    break
                if not tries.own:
                    tries.then = source.usage_like(stored)
                samples.append(sample := await self.samples.sample(source, stored))
                if sample.is_final and len(self.examples[is_baseline]) < _MOST_EXAMPLES:
                    self.examples[is_baseline].append((source, stored))
        except Refusal as refusal:
            if refusal.code.startswith((*CONCERN_EVERY_RUN, "budget.", "run.conflict")):
                raise
            message = f"{refusal.message} [{refusal.code}]"
            tries.obstacle = ExperimentChange(kind="gap", how="record", message=message)
            for is_baseline in (False, True):
                for sample_id in self._ids(index, is_baseline):
                    if (stored := await self.samples.stored(sample_id)) is None:
                        break
                    spent[sample_id] = stored.spent
        self._spent = sum(spent.values(), self._spent)
        return tries

    def _ids(self, index: int, is_baseline: bool) -> Iterator[str]:
        return (f"{self._name}.{index + 1}.{'b' * is_baseline}{number}" for number in count(1))

    async def _next(
        self, source: Source, ids: Iterator[str], is_baseline: bool, spent: dict[str, Usage]
    ) -> Stored | None:
        """One that an outage spoiled in an earlier pass gives way to the next, if there is one."""
        sample_id, taken = next(ids), None
        stored = await self.samples.stored(sample_id)
        while stored is not None and stored.had_an_outage:
            taken, spent[sample_id] = stored, stored.spent
            stored = await self.samples.stored(sample_id := next(ids))
        is_due = stored is None or not stored.fold.status.sealed
        if is_due and self._start and await self._start(source, sample_id, is_baseline):
            stored = await self.samples.stored(sample_id)
            if stored is not None and stored.has_diverged:
                raise changed_flow(self._name)
        if stored is not None:
            spent[sample_id] = stored.spent
        return stored or taken


def changed_flow(name: str) -> Refusal:
    return Refusal(
        "run.conflict",
        f"Experiment {name} can't go on, because its flow no longer makes the calls that it made. "
        "Start another, with a new id. If nothing was edited, the flow reads the time or draws "
        "numbers by itself: use ctx.now, ctx.uuid and ctx.random.",
    )
