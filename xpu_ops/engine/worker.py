"""The thread that runs a backend's jobs."""

import contextlib
import queue
import threading
import weakref

import torch

from .jobs import Backend, Job, Update


class Closed(RuntimeError):
    """The engine has been stopped."""


class Worker:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self._device = backend, device
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="xpu_ops engine", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        """The jobs that run or wait."""
        return len(self.backend) + self._inbox.qsize()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._is_closed:
                raise Closed("the server is shutting down")
            self._jobs.add(job)
            self._inbox.put(job)

    def close(self) -> None:
        """Ends each job with `Closed`. The step that has begun goes on: `join` waits for it."""
        with self._lock:
            self._is_closed, jobs = True, list(self._jobs)
        for job in jobs:
            job.is_cancelled = True
            job.listener(Update(error=Closed("the server is shutting down")))
        self._inbox.put(None)

    def join(self) -> None:
        self._thread.join()

    @torch.no_grad()
    def _run(self) -> None:
        is_gpu = self._device.type != "cpu"
        with torch.get_device_module(self._device).device(self._device) if is_gpu else contextlib.nullcontext():
            while len(self.backend) or not self._is_closed:
                while not self._inbox.empty() or not (len(self.backend) or self._is_closed):
                    self._take()
                self.backend.tick()

    def _take(self) -> None:
        if job := self._inbox.get():
            self.backend.add(job)
