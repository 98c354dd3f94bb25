"""Where a store's sealed runs lie."""

from attrs import frozen


@frozen
class Span:
    """The runs whose seals have positions from past `after` to `last`, all on one UTC `day`."""

    after: int
    last: int
    day: str
    commit: int
    commit_hash: str
    """Of the commit that holds `last`. It tells this store from a copy that went another way."""


@frozen
class Holdings:
    store_id: str
    next_sealed: int | None
    sealed_us: int
    """The position and time of the first seal past the position that was asked about."""
