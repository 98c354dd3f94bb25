"""`af.RayExecutor`: starting jobs on a Ray cluster, and carrying their messages."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import wait
from enum import Enum, auto
from functools import partial
from typing import Any, TypeAlias
from uuid import uuid4

from attrs import define

from affidavit.contracts.budgets import checked_seconds
from affidavit.contracts.plans.manifest import Remote
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import loads
from affidavit.extras import needs

_EXIT_SECONDS = 5.0
_CHECK_SECONDS = 0.5
_SHUT_DOWN = "Ray was shut down"

_connecting = threading.Lock()


class _Signal(Enum):
    START = auto()
    KILL = auto()


_Outgoing: TypeAlias = tuple["_WorkerLink", _Signal | bytes | str]
"""For a job: a signal, a message to its worker, or the text of its end."""


@define(eq=False)
class _WorkerLink:
    id: str
    job_spec: bytes
    needs: Remote
    deliver: Callable[[bytes | str], None]
    outbox: queue.SimpleQueue[_Outgoing | None]
    task: Any = None

    def send(self, message: bytes) -> None:
        self.outbox.put((self, message))

    def kill(self) -> None:
        self.outbox.put((self, _Signal.KILL))


class RayExecutor:
    """Runs remote steps and tools on the cluster at `address`, or the one that Ray is joined to.

    It connects when first needed, with `options` for `ray.init`. A write's worker ends itself
    after `lease_seconds` without word from the host, and nothing repeats that write any sooner.
    """

    def __init__(
        self, address: str = "auto", *, lease_seconds: float = 30.0, **options: Any
    ) -> None:
        needs("ray", "ray")
        self.lease_seconds = checked_seconds("lease_seconds", lease_seconds)
        if self.lease_seconds < 1:
            raise Refusal(
                "option.invalid", f"lease_seconds={lease_seconds} is too short. Give 1 or more."
            )
        self._options = {"address": address, **options}
        self._lock = threading.Lock()
        self._client: _MailboxClient | None = None

    def start(
        self, job_spec: bytes, needs: Remote, deliver: Callable[[bytes | str], None]
    ) -> _WorkerLink:
        with self._lock:
            if self._client is None or self._client.broken:
                self._client = _MailboxClient(self._options, self._lock)
            return self._client.open(job_spec, needs, deliver)


class _MailboxClient:
    """One mailbox on the cluster, with a thread that sends to it and one that collects."""

    def __init__(self, options: dict[str, Any], lock: threading.Lock) -> None:
        self.broken = False
        self._lock = lock
        self._links: dict[str, _WorkerLink] = {}
        self._outbox: queue.SimpleQueue[_Outgoing | None] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._in_thread(partial(self._send, options))

    def open(
        self, job_spec: bytes, needs: Remote, deliver: Callable[[bytes | str], None]
    ) -> _WorkerLink:
        link = _WorkerLink(uuid4().hex, job_spec, needs, deliver, self._outbox)
        self._links[link.id] = link
        self._outbox.put((link, _Signal.START))
        return link

    def _in_thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._break(error)

        thread = threading.Thread(target=guarded, name="affidavit-ray", daemon=True)
        thread.start()
        return thread

    def _send(self, options: dict[str, Any]) -> None:
        ray = _connected_ray(options)
        from affidavit.workers.ray_tasks import TASKS, Mailbox

        # Beside the host if it can be, since all of the host's jobs are lost with it.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        actor = ray.remote(num_cpus=0, max_concurrency=10**6, scheduling_strategy=here)(Mailbox)
        mailbox = actor.remote()
        tasks = {kind: ray.remote(max_retries=0)(task) for kind, task in TASKS.items()}
        collector = self._in_thread(partial(self._collect, ray, mailbox))
        atexit.register(self._halt, ray, mailbox, collector)
        while not self.broken:
            batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
            with self._sending:
                # Using Ray after the host has shut it down would start a new cluster.
                if not ray.is_initialized():
                    raise ConnectionError(_SHUT_DOWN)
                self._send_batch(ray, mailbox, tasks, [sent for sent in batch if sent])

    def _send_batch(
        self, ray: Any, mailbox: Any, tasks: dict[str, Any], batch: list[_Outgoing]
    ) -> None:
        new = [link for link, message in batch if message is _Signal.START]
        letters = [(link.id, sent) for link, sent in batch if not isinstance(sent, _Signal)]
        # One call at a time, since an async actor keeps no order.
        ray.get(mailbox.from_host.remote([link.id for link in new], letters))
        for link in new:
            task = tasks[loads(link.job_spec)["kind"]]
            self._submit(link, partial(task.options, **_resources(link.needs)), mailbox)
        for link, message in batch:
            if message is _Signal.KILL and link.task is not None and link.id in self._links:
                ray.cancel(link.task, force=True)

    def _submit(self, link: _WorkerLink, task: Callable[[], Any], mailbox: Any) -> None:
        def ended(done: Any) -> None:
            self._outbox.put((link, _cause(done.exception() or "the job ended with no result")))

        try:
            link.task = task().remote(mailbox, link.id, link.job_spec)
        except ValueError as refused:
            self._outbox.put((link, _cause(refused)))
        else:
            link.task.future().add_done_callback(ended)

    def _collect(self, ray: Any, mailbox: Any) -> None:
        while not self.broken:
            for job, message in _result(ray, mailbox.for_host.remote()):
                link = (
                    self._links.pop(job, None) if isinstance(message, str) else self._links.get(job)
                )
                if link is not None:
                    link.deliver(message)

    def _halt(self, ray: Any, mailbox: Any, collector: threading.Thread) -> None:
        """Before Ray's exit handler, after which a use of Ray can end the process in error."""
        self.broken = True
        self._sending.acquire(timeout=_EXIT_SECONDS)  # For good.
        if collector.is_alive() and ray.is_initialized():
            mailbox.from_worker.remote("", b"")  # For no job: it only wakes the collector.
            collector.join(_EXIT_SECONDS)

    def _break(self, error: Exception) -> None:
        with self._lock:
            self.broken = True
            links, self._links = list(self._links.values()), {}
        for link in links:
            link.deliver(_cause(error))
            link.kill()
        self._outbox.put(None)  # It wakes the sending thread, which then ends.


def _connected_ray(options: dict[str, Any]) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with _connecting:
        if not ray.is_initialized():
            ray.init(**options)
    return ray


def _result(ray: Any, ref: Any) -> Any:
    """As `ray.get`, but it waits outside Ray, which the host may shut down at any moment."""
    future = ref.future()
    while not wait([future], _CHECK_SECONDS).done:
        if not ray.is_initialized():
            raise ConnectionError(_SHUT_DOWN)
    return future.result()


def _resources(needs: Remote) -> dict[str, Any]:
    return {
        "num_cpus": needs.cpus,
        "num_gpus": needs.gpus,
        "memory": round(needs.memory_bytes) or None,
        "resources": dict(needs.resources),
    }


def _cause(error: object) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if "Traceback" in str(error) or "File " in str(error) else lines[0])[:300]
