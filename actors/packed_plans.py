"""The payloads that all runs of one program begin with, redacted once and not for each run."""

from weakref import WeakKeyDictionary

from attrs import frozen

from affidavit.contracts.payloads import Payload
from affidavit.contracts.plans.program import Program
from affidavit.contracts.secrets.redactor import Redactor
from affidavit.contracts.values.codec import write


@frozen
class PackedPlan:
    redactor: Redactor
    edition: int
    plan: Payload
    origin: Payload | None


class PackedPlans:
    """Has at most one for each program that is in use. Any thread can ask it."""

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Program, PackedPlan] = WeakKeyDictionary()

    def of(self, program: Program, redactor: Redactor, edition: int) -> PackedPlan:
        """A redactor never changes: a new secret makes a new one, and the plan is packed anew."""
        packed = self._latest.get(program)
        if packed is None or packed.redactor is not redactor or packed.edition != edition:
            plan = redactor.of_edition(edition).pack(program.stored_plan)
            origin = redactor.pack(write(program.origin)) if program.origin else None
            packed = self._latest[program] = PackedPlan(redactor, edition, plan, origin)
        return packed
