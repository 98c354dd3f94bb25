"""What a run's replay needs, and its packet doesn't hold."""

from collections.abc import Iterator, Mapping
from itertools import dropwhile

from affidavit.contracts.artifacts.records import split_id
from affidavit.contracts.payloads import Ref
from affidavit.contracts.phrases import counted, listed
from affidavit.contracts.record.events import Cited, SessionAppended, SessionRead, StepStarted
from affidavit.packets.bundle import Chain, refs_of
from affidavit.packets.layout import Holding


def lacking_for_replay(chain: Chain, holdings: Mapping[Ref, Holding]) -> Iterator[str]:
    if _reads_other_runs_items(chain):
        yield f"the items that it read from other runs of session {chain.record.started.session!r}"
    if cited := cited_elsewhere(chain):
        yield f"the artifacts of other runs that it cited: {listed(cited, most=3)}"
    fates = [holdings[ref] for ref in refs_of([chain])]
    for fate in ("withheld", "erased"):
        if count := fates.count(fate):
            yield counted(count, f"{fate} payload")


def _reads_other_runs_items(chain: Chain) -> bool:
    events = [event for event, _ in chain.events]
    own = {each.number for each in events if isinstance(each, SessionAppended) and not each.private}
    spans = (span for each in events if isinstance(each, SessionRead) for span in each.spans)
    return any(number not in own for span in spans for number in range(*span))


def cited_elsewhere(chain: Chain) -> list[str]:
    """The artifacts of other runs that its steps cited. An input's value is in its own record."""
    events = (event for event, _ in chain.events)
    in_steps = dropwhile(lambda event: not isinstance(event, StepStarted), events)
    cited = {event.source for event in in_steps if isinstance(event, Cited)}
    cited |= {
        c for step in chain.record.steps.values() if step.finished for c in step.finished.cites
    }
    return sorted(source for source in cited if split_id(source)[0] != chain.record.run_id)
