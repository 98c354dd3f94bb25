"""Running runs that wait to hear when a call which a quota withheld is worth proposing again."""

from collections import deque

from affidavit.actors.mail import store_messages as sm
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.names import RunKey
from affidavit.contracts.quotas.rules import DIMENSIONS, Standing
from affidavit.contracts.quotas.tally import NOTHING, Meter, Tally, meter_of
from affidavit.contracts.vocabulary import Lack


class QuotaQueue:
    """An answer promises nothing, so one too many is harmless. It keeps a crowd from racing."""

    def __init__(self) -> None:
        self._open: dict[RunKey, dict[Reply[None], sm.AwaitRoom]] = {}
        self._lines: dict[tuple[Meter, int, Lack], deque[sm.AwaitRoom]] = {}
        """Those that wait for reserves, by meter, dimension and lack, oldest first."""

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    @property
    def meters(self) -> set[Meter]:
        return {meter for meter, _, _ in self._lines}

    def add(self, asked: sm.AwaitRoom, tally: Tally) -> None:
        if (quota := _unchanged(asked, tally)) is None:
            return asked.reply.send(None)
        shortage = asked.shortage
        self._open.setdefault(asked.key, {})[asked.reply] = asked
        if shortage.lack is Lack.RESERVED or (asked.need and shortage.dimension != "calls"):
            meter = meter_of(quota, shortage.value or "", asked.at_us)
            line = meter, DIMENSIONS.index(shortage.dimension), shortage.lack
            self._lines.setdefault(line, deque()).append(asked)

    def dismiss(self, key: RunKey) -> None:
        for reply in self._open.pop(key, ()):
            reply.send(None)

    def follow_change(self, tally: Tally) -> None:
        for asked in [each for of_run in self._open.values() for each in of_run.values()]:
            if _unchanged(asked, tally) is None:
                self._answer(asked)

    def advance(self, tally: Tally) -> bool:
        """Answer those that now fit, or never will. True if some were held back for them."""
        must_look_again = False
        for (meter, dimension, lack), line in list(self._lines.items()):
            promised, held = 0, tally.in_flight.get(meter, NOTHING)[dimension]
            while line:
                asked = line[0]
                quota = _unchanged(asked, tally)
                if quota and meter in tally.use and asked.reply in self._open.get(asked.key, ()):
                    room = (quota.limits[dimension] or 0) - tally.use[meter][dimension]
                    if asked.need <= room - promised:
                        promised += asked.need
                    elif asked.need <= room + held or lack is Lack.PARKED:
                        # Those that were answered may never come back for their room.
                        must_look_again |= promised > 0
                        break
                self._answer(line.popleft())
            if not line:
                del self._lines[meter, dimension, lack]
        return must_look_again

    def _answer(self, asked: sm.AwaitRoom) -> None:
        if self._open.get(asked.key, {}).pop(asked.reply, None):
            asked.reply.send(None)


def _unchanged(asked: sm.AwaitRoom, tally: Tally) -> Standing | None:
    quota = tally.quotas.get(asked.key[0], {}).get(asked.shortage.quota)
    return quota if quota and quota.revision == asked.shortage.revision else None
