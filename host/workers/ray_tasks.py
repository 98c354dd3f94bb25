"""The parts that run on a Ray cluster: a host's mailbox, and the task that serves a job."""

import asyncio
import faulthandler
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayError

from affidavit.workers.worker import serve

Letter: TypeAlias = tuple[str, bytes | str]
"""A job's id, with a message or the text of its end."""

_LEND_AFTER_SECONDS = 0.05
_STANDARD_ERROR = 2


class Mailbox:
    """Workers can't call their driver, so both call this actor."""

    def __init__(self) -> None:
        self._to_host: asyncio.Queue[Letter] = asyncio.Queue()
        self._to_workers: dict[str, asyncio.Queue[bytes | None]] = {}
        self._cpus_needed: dict[str, asyncio.Semaphore] = {}

    async def from_host(self, opened: list[str], letters: list[Letter]) -> None:
        self._to_workers.update({job: asyncio.Queue() for job in opened})
        self._cpus_needed.update({job: asyncio.Semaphore(0) for job in opened})
        for job, message in letters:
            if isinstance(message, bytes) and job in self._to_workers:
                self._to_workers[job].put_nowait(message)
            elif job in self._to_workers:
                # The job's end is queued here, so that it reaches the host after its messages.
                self._to_workers.pop(job).put_nowait(None)
                self._cpus_needed.pop(job).release()
                self._to_host.put_nowait((job, message))

    async def for_host(self) -> list[Letter]:
        return [
            await self._to_host.get(),
            *(self._to_host.get_nowait() for _ in range(self._to_host.qsize())),
        ]

    async def from_worker(self, job: str, message: bytes) -> None:
        self._to_host.put_nowait((job, message))

    async def for_worker(self, job: str) -> list[bytes]:
        message = await self._to_workers[job].get() if job in self._to_workers else None
        return [] if message is None else [message]

    async def until_cpus_needed(self, job: str) -> None:
        if job in self._cpus_needed:
            await self._cpus_needed[job].acquire()

    async def need_cpus(self, job: str) -> None:
        if job in self._cpus_needed:
            self._cpus_needed[job].release()


class _HostLink:
    def __init__(self, mailbox: Any, job: str) -> None:
        self._lock = threading.Lock()
        self._may_lend = self._lent = False
        self._mailbox = mailbox
        self._job = job

    def send(self, message: bytes) -> None:
        with suppress(RayError):  # `receive` finds that out too, and stops the job.
            ray.get(self._mailbox.from_worker.remote(self._job, message))

    def receive(self) -> list[bytes]:
        try:
            messages: list[bytes] = ray.get(self._mailbox.for_worker.remote(self._job))
        except RayError:
            return []
        return messages

    def lend_cpus(self, lending: bool) -> None:
        with self._lock:
            self._may_lend = lending
            if self._lent and not lending:
                self._lent = False
                self._mailbox.need_cpus.remote(self._job)

    def lend_if_allowed(self) -> None:
        """Ray lends a task's CPUs to others while its main thread waits on Ray, and only then."""
        with self._lock:
            lent = self._lent = self._may_lend
        if lent:
            with suppress(RayError):
                ray.get(self._mailbox.until_cpus_needed.remote(self._job))

    def end_process_in(self, seconds: float | None) -> None:
        # faulthandler's watchdog doesn't need the GIL, so stuck code can't hold it up.
        if seconds is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)


# Ray holds a task back, by a second or more, while a node has as many of its function as it has
# CPUs, even if those have lent them. So what a step waits for must be another function.
def affidavit_step(mailbox: Any, job: str, job_spec: bytes) -> None:
    _work(mailbox, job, job_spec)


def affidavit_item(mailbox: Any, job: str, job_spec: bytes) -> None:
    _work(mailbox, job, job_spec)


def affidavit_tool(mailbox: Any, job: str, job_spec: bytes) -> None:
    _work(mailbox, job, job_spec)


TASKS = {"step": affidavit_step, "item": affidavit_item, "tool": affidavit_tool}


def _work(mailbox: Any, job: str, job_spec: bytes) -> None:
    link = _HostLink(mailbox, job)
    with ThreadPoolExecutor(1, "affidavit-job") as thread:
        served = thread.submit(serve, job_spec, link)
        served.add_done_callback(lambda _: link.lend_cpus(False))
        while not wait([served], _LEND_AFTER_SECONDS).done:
            link.lend_if_allowed()
        served.result()
