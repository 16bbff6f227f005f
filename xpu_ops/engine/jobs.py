"""A job is one answer to generate: ids and rules go in, and tokens come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ..decode.picker import Odds, Steering
from ..decode.sampler import Rules


class Constraint(Protocol):
    """Says which tokens may come next, as a grammar does."""

    def add(self, token: int) -> None: ...

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """A bit for each token that is allowed now, and then after each draft, as far as the drafts are allowed."""


class Update(NamedTuple):
    """The last one has a `finish` or an `error`."""

    token: int | None = None
    odds: Odds | None = None
    finish: str = ""
    """ "stop" for a stop token, and "length" at the limit."""
    error: Exception | None = None


@dataclass(eq=False)
class Job:
    prompt: list[int]
    limit: int
    """The most tokens to generate. With the prompt they fit the context."""
    rules: Rules
    """With a seed, if they draw."""
    listener: Callable[[Update], object] = id
    """It is called on the engine's thread, and must not wait."""
    steering: Steering = field(default_factory=Steering)
    constraint: Constraint | None = None
    likeliest: int | None = None
    """If odds are wanted: for how many tokens beside each chosen one."""
    scores_prompt: bool = False
    mark: int = 0
    """A length of the prompt up to which later prompts are likely to be the same, even if they rewrite the rest."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those of transformers' `generate` that the rules do not cover."""
    is_cancelled: bool = False
    """Any thread may set it."""
    cached: int = 0
    """How many of the prompt's tokens were not read again. It is set before the first update, as is the next."""
    prompt_odds: list[Odds] = field(default_factory=list)
    """With `scores_prompt`, for each token but the first."""


class Backend(Protocol):
    """Runs jobs. One thread calls it."""

    is_lost: bool
    """Whether the device has failed for good."""

    def __len__(self) -> int:
        """The jobs that have not ended."""

    def add(self, job: Job) -> None: ...

    def tick(self) -> None:
        """Does a little of the work. A failure goes to the jobs that it concerns."""
