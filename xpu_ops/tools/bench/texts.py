"""`xpu-ops bench decode --texts`: what look-up's drafts gain on three tasks, with a real model."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from ...engine.speculation import MAX_DRAFTS
from ...hf.decoding import engine
from ...hf.decoding.criteria import HostCriterion

_CODE = '''def read_scores(path):
    """Reads one name and one score from each line of a file."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, value = line.split(",")
            scores[name.strip()] = float(value)
    return scores


def best_students(scores, count=3):
    """The names with the highest scores, from the best down."""
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    return [name for name, _ in ranked[:count]]


def print_report(path):
    scores = read_scores(path)
    average = sum(scores.values()) / len(scores)
    print(f"Average score: {average:.1f}")
    for name in best_students(scores):
        print(f"{name}: {scores[name]:.1f}")
'''
_ARTICLE = (
    "The town council of Marlow Bay voted on Tuesday to rebuild the old harbour bridge, which has been closed to cars "
    "since a storm damaged its northern pier two winters ago. The work will cost about twelve million pounds and take "
    "eighteen months. Two thirds of the money will come from a national fund for coastal roads, and the rest from a "
    "rise in parking fees. Shop owners on the island side welcomed the decision, saying that their sales have fallen "
    "by a third since the closure. A group of residents had asked for a cheaper footbridge instead, arguing that the "
    "streets have been quieter and safer without through traffic. The council agreed to add a cycle lane and to ban "
    "heavy lorries from the new bridge. A free ferry will run every twenty minutes until the work is finished."
)
TASKS = {
    "editing code": f"```python\n{_CODE}```\n\nRewrite this code with `count=5` in place of `count=3`.",
    "summarising": f"{_ARTICLE}\n\nSummarise this article.",
    "open chat": "I have a free weekend and would like to learn something new. What do you suggest, and why?",
}
HEADING = f"{'':14}  tokens  kept a step  plain tokens/s  with look-up   gain"
_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class DraftGains:
    """Speeds are tokens a second, from the first token on."""

    tokens: int
    tokens_a_step: float
    plain_speed: float
    drafted_speed: float
    is_same_text: bool
    """In 16 bits a near tie may fall otherwise in a step of another size."""

    def __str__(self) -> str:
        return (
            f"{self.tokens:8}{self.tokens_a_step:13.2f}{self.plain_speed:16.1f}{self.drafted_speed:14.1f}"
            f"{self.drafted_speed / self.plain_speed:7.2f}"
        ) + ("" if self.is_same_text else "  (rounding changed the text)")


class _Clock(HostCriterion):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def measure_texts(model: Any, tokenizer: Any, tokens: int, **options: Any) -> Iterator[tuple[str, DraftGains]]:
    """Medians of calls that take turns, after one of each kind that makes the plans."""
    if not tokenizer.chat_template:
        raise ValueError("bench decode: --texts needs a model with a chat template: use its instruct version")

    def answer(ids: torch.Tensor, **drafts: int) -> tuple[list[int], float, float]:
        torch.manual_seed(0)
        settings = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "stopping_criteria": [clock := _Clock()]}
        text = model.generate(ids, max_new_tokens=tokens, min_new_tokens=2, **settings, **options, **drafts)
        if not (verdict := engine.last_call(model)):
            raise RuntimeError(f"bench decode: --texts is for the plan, and the model is {verdict}")
        speed = (len(clock.times) - 1) / (clock.times[-1] - clock.times[0])
        return text[0, ids.shape[1] :].tolist(), speed, engine.tokens_a_step(model)

    for task, message in TASKS.items():
        chat = [{"role": "user", "content": message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = torch.tensor([prompt], device=model.device)
        rounds = [(*answer(ids), *answer(ids, prompt_lookup_num_tokens=MAX_DRAFTS)) for _ in range(1 + _ROUNDS)]
        plain, plain_speeds, _, drafted, speeds, kept = zip(*rounds[1:], strict=True)
        a_step, plain_speed, speed = map(statistics.median, (kept, plain_speeds, speeds))
        yield task, DraftGains(len(drafted[0]), a_step, plain_speed, speed, plain == drafted)
