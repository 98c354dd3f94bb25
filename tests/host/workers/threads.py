"""An executor whose workers are threads, so that the protocol is tested where Ray is missing."""

import queue
import threading

from affidavit.workers.worker import serve


class Job:
    """Both ends of one job. A thread can't be killed, so it is cut off instead."""

    def __init__(self, deliver):
        self._deliver = deliver
        self._down = queue.SimpleQueue()
        self._lock = threading.RLock()
        self.ended = False

    def send(self, message):
        self._down.put([message])

    def kill(self):
        self.end("it was killed")

    def end(self, why):
        with self._lock:
            self.up(why)
            self.ended = True
        self._down.put([])

    def up(self, message):
        with self._lock:
            if not self.ended:
                self._deliver(message)

    def down(self):
        return self._down.get()


class Wire:
    def __init__(self, job):
        self.send, self.receive = job.up, job.down

    def lend_cpus(self, lending):
        pass

    def end_process_in(self, seconds):
        pass


class ThreadExecutor:
    lease_seconds = 1.0

    def __init__(self):
        self.jobs = []

    def start(self, order, needs, deliver):
        self.jobs.append(job := Job(deliver))
        threading.Thread(target=self.work, args=(order, job), daemon=True).start()
        return job

    def work(self, order, job):
        try:
            serve(order, Wire(job))
        finally:
            job.end("it ended")
