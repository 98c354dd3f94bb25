"""What every part of a runtime's interface starts from: the actors, and whose runs are meant."""

from affidavit.actors.system import System
from affidavit.contracts.refusals import Refusal
from affidavit.runtime.admission import Door
from affidavit.runtime.reader import Reader


class RuntimeBase:
    def __init__(self, system: System, tenant: str | None) -> None:
        self._system = system
        self._tenant = tenant
        self._limits = system.settings.limits
        self._door = Door(system.settings.max_runs)

    def _reader(self, tenant: str | None, *, to_write: bool = False) -> Reader:
        name = (
            self._tenant if tenant is None else self._system.settings.vault.name("a tenant", tenant)
        )
        if name is None:
            raise Refusal("tenant.required", "This runtime has no tenant of its own. Give tenant=.")
        granted = self._system.settings.grant.tenants
        if granted is not None and name not in granted:
            raise Refusal("grant.tenant", f"This runtime's grant doesn't cover tenant {name!r}.")
        if to_write and (unfit := self._system.unfit) is not None:
            raise Refusal(unfit.code, unfit.message)
        return Reader(self._system, name)
