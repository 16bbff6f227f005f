"""Drafts what followed the last few tokens when they came before."""

from bisect import bisect_right

from .drafter import HitRate

_NGRAMS = (4, 3, 2, 1)
# From how many matched tokens on, and how often the next one is then taken to match until that has been measured.
_MATCHES, _PRIORS = (1, 2, 3, 4, 6, 10), (0.15, 0.3, 0.4, 0.5, 0.65, 0.85)


class LookupDrafter:
    """Each token takes a few look-ups in tables. It counts its hits on every token, so no step need test a draft."""

    def __init__(self, prompt: list[int]) -> None:
        self._text = text = list(prompt)
        # Where the token after the latest copy of each n-gram is, or will be.
        self._after = {
            n: dict(zip(zip(*(text[i:] for i in range(n)), strict=False), range(n, len(text) + 1), strict=False))
            for n in _NGRAMS
        }
        self._next = self._matched = 0  # the place of the first draft, and how many tokens before it match
        self._rates = list(map(HitRate, _PRIORS))

    def add(self, token: int) -> None:
        text = self._text
        if self._matched:
            is_hit = text[self._next] == token
            self._rate(self._matched).note(is_hit)
            self._next, self._matched = self._next + 1, self._matched + 1 if is_hit else 0
        text.append(token)
        for n, after in self._after.items():
            ngram = tuple(text[-n:])
            if n > self._matched and ngram in after and n <= len(text):
                self._next, self._matched = after[ngram], n
                while self._matched < min(self._next, _MATCHES[-1]) and self._matches_further():
                    self._matched += 1
            after[ngram] = len(text)

    def chances(self, count: int) -> list[float]:
        return [self._rate(self._matched + ahead).value for ahead in range(count if self._matched else 0)]

    def propose(self, count: int) -> list[int]:
        """A match that runs into the end of the text goes on repeating."""
        known = self._text[self._next : self._next + count]
        return [known[ahead % len(known)] for ahead in range(count)]

    def _matches_further(self) -> bool:
        return self._text[self._next - self._matched - 1] == self._text[-self._matched - 1]

    def _rate(self, matched: int) -> HitRate:
        return self._rates[bisect_right(_MATCHES, matched) - 1]
