"""Which of a tenant's runs are meant."""

from attrs import frozen


@frozen(kw_only=True)
class Selection:
    """What is left out chooses any, except that replays and judgments need their mode named."""

    statuses: tuple[str, ...] = ()
    flow: str | None = None
    modes: tuple[str, ...] = ()
    prefix: str = ""
    since_us: int | None = None
    until_us: int | None = None
    """The first time that is left out."""
