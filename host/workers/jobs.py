"""The host's side of one job on a worker, from its start to its outcome.

A worker first sends a *claim*, and acts only on the *grant* that answers it with the arguments. One
job gets one grant, so a cluster that starts it twice can't run it twice. A write's worker also
holds a lease, which is renewed until the job is stopped, and ends its process if that runs out.
"""

import math
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import lru_cache, partial

import anyio

from affidavit.actors.mail import loop
from affidavit.actors.usercode.containment import CLEAN_UP_SECONDS, Error, Value
from affidavit.contracts.calls import WorkerLost
from affidavit.contracts.class_names import COPY_MARK
from affidavit.contracts.plans.manifest import Remote
from affidavit.contracts.plans.plan import code_fingerprint
from affidavit.contracts.plans.program import Program
from affidavit.contracts.values.jsontext import Json, dumps, loads
from affidavit.workers.protocol import PROTOCOL, WireCodec, WorkerBackend


class Job:
    def __init__(
        self,
        backend: WorkerBackend,
        job_spec: Json,
        needs: Remote,
        codec: WireCodec,
        *,
        writes: bool,
    ) -> None:
        self.outcome: Future[Value | Error] = Future()
        self.outcome.set_running_or_notify_cancel()
        self.codec = codec
        self.granted = False
        self.finished = False
        """The worker itself said that the work is over."""
        self._stop_within_seconds = backend.lease_seconds if writes else CLEAN_UP_SECONDS
        self._stopped = False
        self._send_arrival, self._arrivals = anyio.create_memory_object_stream[Json](math.inf)
        self._soon = loop.from_thread()
        terms = {"protocol": PROTOCOL, "lease_seconds": backend.lease_seconds, "writes": writes}
        self._link = backend.start(dumps({**job_spec, **terms}), needs, self._deliver)

    async def receive(self) -> Json | None:
        """The worker's next message, or `None` once there is an outcome."""
        return await self._arrivals.receive()

    def send(self, *message: Json) -> None:
        self._link.send(dumps(list(message)))

    def grant(self, nonce: str, given: Json) -> None:
        self.granted = True
        self.send("grant", nonce, given)

    def stop(self) -> None:
        """Ask the worker to stop, and else kill it: a write only once its lease is over."""
        if self._stopped or self.outcome.done():
            return
        self._stopped = True
        if not self.granted:
            return self.abandon("it was stopped")
        self.send("stop")
        timer = threading.Timer(self._stop_within_seconds, self.abandon, ["it was stopped"])
        timer.daemon = True
        timer.start()
        self.outcome.add_done_callback(lambda _: timer.cancel())

    def abandon(self, why: str) -> None:
        self._stopped = True
        self._set_outcome(Error(WorkerLost(why)))
        self._link.kill()

    def close(self) -> None:
        self.stop()
        self._send_arrival.close()
        self._arrivals.close()

    def _deliver(self, data: bytes | str) -> None:
        """Runs on the backend's thread, so that a lease and a late receipt don't need the loop."""
        if isinstance(data, str):
            return self._set_outcome(Error(WorkerLost(data)))
        match message := loads(data):
            case ["renew", since]:
                if not self._stopped:
                    self.send("renewed", since)
            case ["end", outcome, draws]:
                self._pass_on(["drew", draws])
                self.finished = not self.outcome.done()
                self._set_outcome(self.codec.unpack_outcome(outcome))
            case _:
                self._pass_on(message)

    def _set_outcome(self, outcome: Value | Error) -> None:
        with suppress(InvalidStateError):
            self.outcome.set_result(outcome)
            self._pass_on(None)

    def _pass_on(self, message: Json | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._soon(partial(_unless_closed, self._send_arrival.send_nowait, message))


def _unless_closed(send: Callable[[Json], None], message: Json) -> None:
    with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
        send(message)


@lru_cache(maxsize=64)
def code_of(program: Program) -> Json:
    """How a worker finds the flow and checks that it is the host's.

    It may have the flow's file under its working directory, at the same path, or installed.
    """
    origin = program.origin or ""
    file, _, variable = origin.rpartition(":") if ".py:" in origin else (origin, "", "")
    modules = _modules_from(file)
    targets = [os.path.relpath(origin), origin] if origin else []
    named = [name for name in modules if name != "__main__" and COPY_MARK not in name]
    targets += [f"{name}:{variable}" for name in named if variable]
    return {
        "flow": program.plan.manifest.name,
        "fingerprint": code_fingerprint(program.plan.manifest),
        "targets": targets,
    }


@lru_cache(maxsize=64)
def codec_for(program: Program) -> WireCodec:
    """This side's codec for the program's jobs."""
    modules = _modules_from((program.origin or "").rpartition(":")[0])
    # A file may be loaded twice: as a script and by name, or before and after an edit.
    of_steps = {getattr(step.call, "__module__", None) for step in program.steps.values()}
    modules = [name for name in modules if name in of_steps] or modules
    return WireCodec("__main__" if "__main__" in modules else next(reversed(modules), None))


def _modules_from(file: str) -> list[str]:
    return [
        name
        for name, module in list(sys.modules.items())
        if isinstance(own := getattr(module, "__dict__", {}).get("__file__"), str)
        and os.path.abspath(own) == file
    ]
