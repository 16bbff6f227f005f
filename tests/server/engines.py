"""Schedulers on tiny models, driven on the test's own thread, and stock transformers' answers."""

import functools
from unittest import mock

import torch

import xpu_ops
from tests.decode.models import shared_twins
from tests.hf.tiny import tiny_model
from xpu_ops.decode.sampler import Rules
from xpu_ops.engine.jobs import Job
from xpu_ops.engine.sizing import Sizes, Wishes
from xpu_ops.hf.serving import batching


@functools.cache
def twins_of(name, device):
    if name != "llama":
        return shared_twins(name, device)
    stock, ours = (tiny_model("llama").to(device) for _ in range(2))
    ours.load_state_dict(stock.state_dict())
    xpu_ops.patch(ours)
    return stock, ours


@torch.no_grad()
def scheduler_of(model, drafts=None, context=200, slots=4, pool=800, prefixes=8, checkpoint_bytes=1 << 30):
    sizes = Sizes(context, slots, pool, prefixes, checkpoint_bytes, 3 if drafts else 0)
    with mock.patch.object(batching, "sizes_for", return_value=sizes):
        return batching.scheduler_for(model, Wishes(0, context), drafts)


def job_of(prompt, limit, rules=None, **options):
    """It keeps its `updates`."""
    updates = []
    job = Job(list(prompt), limit, rules or Rules(), updates.append, **options)
    job.updates = updates
    return job


def tokens_of(job):
    return [update.token for update in job.updates if update.token is not None]


@torch.no_grad()
def run(backend, *jobs):
    """Gives each job's tokens."""
    for job in jobs:
        backend.add(job)
    while len(backend):
        backend.tick()
    for update in (update for job in jobs for update in job.updates):
        if update.error:
            raise update.error
    return list(map(tokens_of, jobs))


def stock_tokens(model, prompt, limit, stops=(), **options):
    ids = torch.tensor([prompt], device=model.device)
    options |= {"max_new_tokens": limit, "do_sample": False, "eos_token_id": list(stops) or None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def text(length, seed=0):
    return torch.randint(3, 128, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
