"""A model at work: it takes jobs from any thread, and runs them in batches on the plan where it can."""

import random
import threading
from typing import Any

import torch

from ...decode import Unplannable
from ...decode.sampler import Rules
from ...engine.jobs import Job, Update
from ...engine.scheduler import Scheduler
from ...engine.sizing import Wishes
from ...engine.worker import Worker
from ..decoding import seams
from ..decoding.drafting import DraftRequest
from .batching import scheduler_for
from .in_turn import InTurn
from .settings import defaults_of

# Tokens: two chunks through the model's own forward, whose first calls with and without a past each take a second.
_WARMING_PROMPT = 2560


class Service:
    """A context manager. Raises `ValueError` for wishes that do not fit."""

    def __init__(self, model: Any, wishes: Wishes, drafts: DraftRequest | None = None) -> None:
        inner = seams.without_adapter_wrapper(model)
        self.defaults, self.device = defaults_of(inner.generation_config), inner.device
        head, table = inner.get_output_embeddings(), inner.get_input_embeddings()
        self.ids: int = table.num_embeddings if hasattr(table, "num_embeddings") else len(table.weight)
        """The model reads the ids below this."""
        self.vocabulary: int = max(getattr(head, "out_features", 0), self.ids)
        """At least the number of its logits."""
        self.scheduler: Scheduler | None = None
        self.refusal = ""
        """Why it answers one job at a time, if it does."""
        try:
            if self.defaults.settings:
                raise Unplannable(f"its generation_config sets {', '.join(self.defaults.settings)}")
            with torch.no_grad():
                self.scheduler = scheduler_for(inner, wishes, drafts)
        except Unplannable as reason:
            self.refusal = str(reason)
        is_batched = self.scheduler is not None
        sizes = self.scheduler.sizes if self.scheduler is not None else None
        self.context = sizes.context if sizes else wishes.context or wishes.longest
        self.slots = sizes.slots if sizes else 1
        self._workers = [Worker(InTurn(model, keeps_cache=not is_batched), self.device)]
        if self.scheduler is not None:
            self._workers.append(Worker(self.scheduler, self.device))

    def __len__(self) -> int:
        """The jobs that run or wait."""
        return sum(map(len, self._workers))

    @property
    def is_healthy(self) -> bool:
        return all(worker.thread.is_alive() and not worker.backend.is_lost for worker in self._workers)

    def submit(self, job: Job) -> None:
        """Raises `Closed`. The caller has checked the job's ids and its length."""
        self._workers[0 if job.settings else -1].submit(job)

    def warm_up(self) -> None:
        """Does what the first jobs would wait for. On `cpu` that costs more than it spares."""
        if self.scheduler is None or self.device.type == "cpu":
            return
        with torch.no_grad():
            self.scheduler.runner.warm_up(self.slots, self.scheduler.sizes.drafts)
        done = threading.Event()

        def listen(update: Update) -> None:
            if update.finish or update.error:
                done.set()

        prompt = random.choices(range(self.ids), k=min(_WARMING_PROMPT, self.context - 1))
        self.submit(Job(prompt, 1, Rules(), listen))
        done.wait()

    def close(self) -> None:
        """Ends the jobs at once, and takes no more."""
        for worker in self._workers:
            worker.close()

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the step that has begun."""
        self.close()
        for worker in self._workers:
            worker.thread.join()
