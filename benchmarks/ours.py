"""upweight's side: its real methods in its real loop, checkpoints included."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import work
from work import Pair

from upweight.cache import Cache
from upweight.data.records import Completion, Example
from upweight.methods.base import Job, Method, Splits
from upweight.methods.group_relative import GRPO
from upweight.methods.offline import Offline
from upweight.methods.preference import DPO
from upweight.models.source import Source
from upweight.rewards.total import load_rewards
from upweight.settings.train import TrainSettings
from upweight.training.loop import Loop
from upweight.training.metrics_log import MetricsLog


class KnownAdvantages(Offline):
    """The value fit precedes training on both sides, so neither is timed on it."""

    def _weigh(self, reference: object) -> dict[str, list[float]]:
        return {split: [row.reward for row in rows] for split, rows in self._answers.items()}


def a_lol(pairs: Sequence[Pair], folder: Path) -> Callable[[], float]:
    examples = [Example(p.prompt, [Completion(p.chosen, p.advantage)]) for p in pairs]
    options = {"sampling": "none", "batch_size": work.A_LOL_BATCH, "clip": work.A_LOL_CLIP}
    return _trainer(KnownAdvantages, examples, folder, method="a_lol", **options)


def dpo(pairs: Sequence[Pair], folder: Path) -> Callable[[], float]:
    examples = [
        Example(
            p.prompt, [Completion(p.chosen, 1, ranking=0), Completion(p.rejected, 0, ranking=0)]
        )
        for p in pairs[: work.DPO_PAIRS]
    ]
    options = {"batch_size": work.DPO_BATCH, "beta": work.DPO_BETA}
    return _trainer(DPO, examples, folder, method="dpo", **options)


def grpo(pairs: Sequence[Pair], folder: Path) -> Callable[[], float]:
    return _trainer(
        GRPO,
        [Example(pair.prompt) for pair in pairs[: work.GRPO_PROMPTS]],
        folder,
        method="grpo",
        reward=work.vowel_share,
        batch_size=work.GRPO_PROMPTS,
        samples=work.GRPO_SAMPLES,
        max_completion_tokens=work.GRPO_TOKENS,
    )


def _trainer(
    kind: type[Method[Any]], examples: Sequence[Example], folder: Path, **options: Any
) -> Callable[[], float]:
    common = {
        "model": work.MODEL,
        "data": "in memory",
        "out": folder,
        "dtype": "bfloat16",
        "lora_rank": work.LORA_RANK,
        "lora_alpha": work.LORA_ALPHA,
        "lr": work.LEARNING_RATE,
        "schedule": "constant",
        "validations": 1,
        "max_prompt_tokens": work.PROMPT_TOKENS,
        "max_completion_tokens": work.ANSWER_TOKENS,
    }
    settings = TrainSettings.parse(common | options)
    cache = Cache(folder / "cache")
    rewards = load_rewards(settings.reward, cache=cache)
    job = Job(settings, Source.find(settings), Splits(examples), rewards, cache)
    metrics = MetricsLog(folder)
    loop = Loop(kind(job), settings, job.checkpoints, metrics, validate=None)

    def train() -> float:
        loop.prepare(resume=False)
        loop.run()
        return metrics.rows[0]["loss"]

    return train


if __name__ == "__main__":
    work.compete({"a_lol": a_lol, "dpo": dpo, "grpo": grpo})
