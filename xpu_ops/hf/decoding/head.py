"""Drafts with a checkpoint's multi-token head, which guesses a token from the one before it and the model's state.

The head reads the embedding of token t + 1 beside the model's last hidden state for token t, and gives a state from
which the model's own output layer predicts token t + 2. For each further draft its own state stands in.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...decode.sampler import Sampler
from ...runtime import private
from . import seams
from .assistant import copy_of

HEAD = "mtp"  # the model's attribute, and the prefix of its tensors in a checkpoint
MARK = "_xpu_ops_drafts"


def head_of(model: nn.Module) -> Any:
    """The one that `load` gave it, or None."""
    head = private.children_of(model).get(HEAD)
    return head if head is not None and MARK in vars(head) else None


class HeadReader:
    """It sees only the tokens whose hidden states it is given, so not those of a cache that was passed in."""

    longest = math.inf

    def __init__(self, model: Any, sampler: Sampler) -> None:
        self.sampler, self._model, self._head = sampler, model, head_of(model)
        self._name = seams.cache_parameter(self._head)
        self._normed: list[Tensor] = []
        self._raw: list[Tensor] = []  # later ones, which have not passed the model's last norm
        self._cache = self._ahead = self._state = None

    def observe(self, hidden: Tensor) -> None:
        """Takes a copy of the inputs of the model's last norm, [tokens, features]."""
        self._raw.append(hidden.clone())

    def forward(self, inputs: dict[str, Any]) -> Any:
        """Calls the model, and keeps its hidden states. A hook would show in other threads' calls."""
        model, base = object.__new__(type(self._model)), _Tapped(self._model.base_model)
        vars(model).update(vars(self._model), **{self._model.base_model_prefix: base})
        outputs = model(**inputs, return_dict=True)
        self._normalize()
        self._normed.append(base.hidden[0])
        return outputs

    def read(self, text: list[int]) -> Tensor:
        self._normalize()
        hidden, self._normed, self._ahead = torch.cat(self._normed)[-len(text) :], [], None
        ids = torch.tensor([text[-len(hidden) :]], device=hidden.device)
        logits, self._cache = self._predict(ids, hidden[None], self._cache)
        return logits

    def step(self) -> Tensor:
        cache = copy_of(self._cache) if self._ahead is None else self._ahead
        logits, self._ahead = self._predict(self.sampler.tokens[None], self._state, cache)
        return logits

    def _normalize(self) -> None:
        if self._raw:
            self._normed.append(self._model.get_decoder().norm(torch.cat(self._raw)))
            self._raw = []

    def _predict(self, ids: Tensor, hidden: Any, cache: Any) -> tuple[Tensor, Any]:
        head, model = self._head, self._model
        halves = head.pre_fc_norm_embedding(model.get_input_embeddings()(ids)), head.pre_fc_norm_hidden(hidden)
        outputs = head(inputs_embeds=head.fc(torch.cat(halves, -1)), use_cache=True, **{self._name: cache})
        self._state = outputs.last_hidden_state[:, -1:]
        return model.get_output_embeddings()(self._state)[:, 0], outputs[self._name]


class _Tapped:
    hidden: Tensor

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._module(*args, **kwargs)
        self.hidden = outputs[0]
        return outputs
