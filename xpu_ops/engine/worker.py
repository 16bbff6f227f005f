"""The thread that runs a backend's jobs."""

import contextlib
import threading
import weakref

import torch

from .jobs import Backend, Job, Update


class Closed(RuntimeError):
    """The engine has been stopped."""


class Worker:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self._device = backend, device
        self._inbox: list[Job] = []
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()
        self._changed, self._is_closed = threading.Condition(), False
        self.thread = threading.Thread(target=self._run, name="xpu_ops engine", daemon=True)
        self.thread.start()

    def __len__(self) -> int:
        """The jobs that run or wait."""
        with self._changed:
            return len(self.backend) + sum(not job.is_cancelled for job in self._inbox)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_closed:
                raise Closed("the server is shutting down")
            self._jobs.add(job)
            self._inbox = [*(other for other in self._inbox if not other.is_cancelled), job]
            self._changed.notify()

    def close(self) -> None:
        """Ends each job with `Closed`. The thread ends after the step that has begun."""
        with self._changed:
            self._is_closed, jobs = True, list(self._jobs)
            self._changed.notify()
        for job in jobs:
            job.is_cancelled = True
            job.listener(Update(error=Closed("the server is shutting down")))

    @torch.no_grad()
    def _run(self) -> None:
        is_gpu = self._device.type != "cpu"
        with torch.get_device_module(self._device).device(self._device) if is_gpu else contextlib.nullcontext():
            while self._has_work():
                self.backend.tick()

    def _has_work(self) -> bool:
        """Waits for some."""
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or len(self.backend) or self._is_closed)
            while self._inbox:
                self.backend.add(self._inbox.pop(0))
            return not self._is_closed
