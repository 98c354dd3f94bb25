"""The order in which a body asked for its calls and got their answers."""

from attrs import define, field, frozen

from affidavit.contracts.record.events import CallsOrdered, Turn


@frozen
class Order:
    attempt: int = 0
    turns: tuple[Turn, ...] = ()
    """Those of the latest pass."""
    earlier: tuple[Turn, ...] = ()
    """Those of earlier passes that it didn't follow, the newest pass first."""

    @property
    def is_known(self) -> bool:
        return bool(self.turns or self.earlier or self.attempt)


NO_ORDER = Order()


@define
class GrowingOrder:
    attempt: int = 0
    turns: list[Turn] = field(factory=list)
    earlier: tuple[Turn, ...] = ()

    def apply(self, event: CallsOrdered) -> None:
        if event.start < len(self.turns):
            self.earlier = (*self.turns[event.start :], *self.earlier)
            del self.turns[event.start :]
        self.attempt = event.attempt
        self.turns += event.turns

    def freeze(self) -> Order:
        return Order(self.attempt, tuple(self.turns), self.earlier)
