"""What an erasure is asked to do."""

from typing import TypeAlias

from attrs import frozen


@frozen
class OneRun:
    run_id: str


@frozen
class SealedBefore:
    at_us: int


@frozen
class EveryRun:
    pass


Choice: TypeAlias = OneRun | SealedBefore | EveryRun


@frozen
class Erasure:
    tenant: str
    choice: Choice
    by: str
    at_us: int
