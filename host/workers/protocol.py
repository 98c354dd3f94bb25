"""What a host and its workers share: what they need of a cluster, and how values are sent."""

import sys
from collections.abc import Callable
from functools import lru_cache, reduce
from types import GenericAlias
from typing import Any, Protocol, get_args, runtime_checkable

from attrs import frozen

from affidavit.actors.usercode.containment import Error, Value
from affidavit.actors.usercode.errors.classes import value_class
from affidavit.actors.usercode.errors.payloads import (
    error_from_worker,
    is_denial,
    record_error,
    says_nothing_happened,
    unwrap_group,
)
from affidavit.contracts.class_names import stored_name
from affidavit.contracts.plans.manifest import Remote
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.codec import Forms, decode, encode
from affidavit.contracts.values.jsontext import Json
from affidavit.contracts.values.stored.class_index import own_type

PROTOCOL = 2
"""A worker refuses a job from a host whose number differs."""
_FLOW_MODULE = "<flow>"


class WorkerLink(Protocol):
    """The host's end of a job. Its methods don't block, and any thread may call them."""

    def send(self, message: bytes) -> None: ...

    def kill(self) -> None: ...


class HostLink(Protocol):
    """The worker's end of a job. Its methods block."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> list[bytes]:
        """Empty once the host is gone, or done with the job."""

    def lend_cpus(self, lending: bool) -> None:
        """Whether other jobs may use this one's CPUs, because it is waiting for the host."""

    def end_process_in(self, seconds: float | None) -> None:
        """End the process then, whatever its threads are doing. A later call replaces this one."""


@runtime_checkable
class WorkerBackend(Protocol):
    """A cluster, such as `af.RayExecutor`."""

    lease_seconds: float

    def start(
        self, job_spec: bytes, needs: Remote, deliver: Callable[[bytes | str], None]
    ) -> WorkerLink:
        """Have a worker serve `job_spec`, without blocking.

        `deliver` gets the worker's messages in order, from any thread, and last a text that says
        how the job ended.
        """


@frozen
class WireCodec:
    """Values and errors in the record's own codec. Reading one never imports anything."""

    flow_module: str | None = None
    """This side's name for the flow's module. On the host it may be `__main__`, or a copy's."""

    def pack(self, value: object, path: str) -> Json:
        annotation = own_type(value)
        names = [self._class_name(cls) for cls in get_args(annotation)]
        return [encode(value, annotation, path=path, forms=Forms.CLEAR), names]

    def unpack(self, packed: Json) -> Any:
        tree, names = packed
        found = [self.named(name) or _value_class(self._own(name[0]), name[1]) for name in names]
        classes = tuple(cls for cls in found if isinstance(cls, type))
        return decode(tree, GenericAlias(tuple, classes) if classes else Any)

    def pack_outcome(
        self, outcome: Value | Error, raises: tuple[type[BaseException], ...] = ()
    ) -> Json:
        if isinstance(outcome, Value):
            try:
                return {"value": self.pack(outcome.value, "result")}
            except Exception as unsendable:
                return self._failure(unsendable, harmless=False)
        error = unwrap_group(outcome.error)
        return self._failure(error, harmless=says_nothing_happened(error, raises))

    def unpack_outcome(self, packed: Json) -> Value | Error:
        if "error" in packed:
            data = packed["error"].encode()
            return Error(
                error_from_worker(data, denial=packed["denial"], harmless=packed["harmless"])
            )
        try:
            return Value(self.unpack(packed["value"]))
        except Refusal as unreadable:
            return Error(unreadable)

    def name(self, module: str, qualname: str) -> list[str]:
        return [_FLOW_MODULE if module == self.flow_module else module, qualname]

    def named(self, name: list[str]) -> Any:
        """What a module that is loaded has under that name, or `None`."""
        module = sys.modules.get(self._own(name[0]))
        return reduce(lambda owner, part: getattr(owner, part, None), name[1].split("."), module)

    def _class_name(self, cls: type) -> list[str]:
        if cls.__module__ == self.flow_module:
            return [_FLOW_MODULE, cls.__qualname__]
        return list(stored_name(cls))

    def _own(self, module: str) -> str:
        return self.flow_module if self.flow_module and module == _FLOW_MODULE else module

    def _failure(self, error: BaseException, *, harmless: bool) -> Json:
        record = record_error(error).decode()
        return {"error": record, "denial": is_denial(error), "harmless": harmless}


_value_class = lru_cache(maxsize=256)(value_class)
