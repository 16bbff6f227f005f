"""How many drafts pay, by how likely they are right and by what steps have been measured to cost."""

from collections import defaultdict, deque

from ..decode.plans import size_for

_SAMPLES = 4  # the fastest of the last few counts: others hold a plan's recording, or another process's work
_TRUSTED = 2  # samples
_UNTRIED_GROWTH = 1.1  # a step's cost over that of half its size, until it has been measured
_HOPE = 0.9  # the share of a known extra cost that a new sequence believes, so that a bad measurement fades
_LEAST_GAIN = 1.05
_FIRST_REST = 16  # steps without a draft, after which drafting is timed anew. It doubles each time.


class Pacer:
    """For one sequence. `costs` outlasts it: by size, a step's time in steps of one token."""

    def __init__(self, costs: dict[int, float]) -> None:
        self._costs = costs
        costs.update({size: 1 + _HOPE * (cost - 1) for size, cost in list(costs.items())})
        self._steps: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._drafts: deque[float] = deque(maxlen=_SAMPLES)
        self._rested, self._longest_rest = 0, _FIRST_REST

    def note_step(self, size: int, seconds: float) -> None:
        self._steps[size].append(seconds)
        self._rested = self._rested + 1 if size == 1 else 0
        if self._rested >= self._longest_rest and self._drafts:
            self._drafts.clear()
            self._rested, self._longest_rest = 0, 2 * self._longest_rest
        if size > 1 and self._steps[1]:
            cost = max(min(self._steps[size]) / min(self._steps[1]), 1.0)
            if len(self._steps[size]) >= _TRUSTED or cost < self._costs.get(size, 0):
                self._costs[size] = cost

    def note_drafts(self, count: int, seconds: float) -> None:
        self._drafts.append(seconds / count)

    def best_count(self, chances: list[float]) -> int:
        """The number of drafts that gives the most tokens in a given time. It tries one new size at a time."""
        if len(self._steps[1]) < _TRUSTED:
            return 0
        is_timed = len(self._drafts) >= _TRUSTED
        each_draft = min(self._drafts) / min(self._steps[1]) if is_timed else 0.0
        if not is_timed and self._longest_rest > _FIRST_REST:
            chances = chances[:1]  # it may be as slow as it was
        best, best_speed, tokens, chance = 0, _LEAST_GAIN, 1.0, 1.0
        for count, next_chance in enumerate(chances, 1):
            size = size_for(count + 1)
            smaller = self._costs.get(size // 2) if size > 2 else 1.0
            if smaller is None:
                break
            chance *= next_chance
            tokens += chance
            growth = max(_UNTRIED_GROWTH, smaller / self._costs.get(size // 4, 1.0))
            speed = tokens / (self._costs.get(size, smaller * growth) + count * each_draft)
            if speed > best_speed:
                best, best_speed = count, speed
        return best
