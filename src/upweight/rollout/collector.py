"""Sampling completions to train on, and scoring them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean

from upweight.data.records import Example
from upweight.engine.decode.sampler import Rollout, SamplingParams
from upweight.rewards.total import Rewards, Score
from upweight.rollout.answers import Generated
from upweight.rollout.generator import Generator, KeyedPrompt

Metrics = dict[str, float | str]

_FEWEST_TO_JUDGE = 16
"""Fewer answers say too little about how often a reward fails."""


@dataclass(frozen=True)
class ScoredRollout:
    """One sampled completion with its score."""

    row: int
    """Its prompt's place among the training examples."""
    rollout: Rollout
    generated: Generated
    score: Score


class Collector:
    """Samples and scores completions of the training prompts, for rollouts and for rounds."""

    def __init__(
        self,
        generator: Generator,
        rewards: Rewards,
        examples: Sequence[Example],
        params: SamplingParams,
        seed: int,
    ) -> None:
        self.generator, self._rewards, self._seed = generator, rewards, seed
        self.policy, self.examples = generator.policy, examples
        # Training needs samples from the policy's own distribution.
        self.params = replace(params, beams=1, repetition_penalty=1.0)

    def sample(self, rows: Sequence[int], number: int) -> list[list[Rollout]]:
        """`number` counts the rollouts or rounds from 1, and keys their draws.

        The caller syncs the generator first. With a server, this may then run while the policy
        trains, so it must reach the model only through `generator.generate`.
        """
        prompts = [KeyedPrompt(self._prompt(row), (self._seed, number, row, 1)) for row in rows]
        return self.generator.generate(prompts, self.params)

    def score(
        self, rows: Sequence[int], sampled: Sequence[Sequence[Rollout]]
    ) -> list[ScoredRollout]:
        """End to end, prompt by prompt."""
        flat = [
            (row, rollout, generated)
            for row, rollouts in zip(rows, sampled, strict=True)
            for rollout, generated in zip(rollouts, self.decoded(row, rollouts), strict=True)
        ]
        scores = self._rewards.score([generated.answer for *_, generated in flat])
        if self._rewards.calls >= _FEWEST_TO_JUDGE:
            self._rewards.require_healthy()
        return [ScoredRollout(*one, score) for one, score in zip(flat, scores, strict=True)]

    def decoded(self, row: int, rollouts: Sequence[Rollout]) -> list[Generated]:
        example, prompt = self.examples[row], self._prompt(row)
        return [
            Generated.of(self.policy, example, prompt, one, self.params.stop) for one in rollouts
        ]

    def _prompt(self, row: int) -> list[int]:
        return self.policy.codec.prompt_ids(self.examples[row])


def rollout_metrics(scored: Sequence[ScoredRollout]) -> Metrics:
    scores = [one.score for one in scored]
    columns = {"reward": [score.total for score in scores]} | {
        f"reward/{name}": [score.components[name] for score in scores]
        for name in scores[0].components
    }
    measured = {name: [v for v in values if v is not None] for name, values in columns.items()}
    measured |= {
        "entropy": [
            entropy
            for one in scored
            for entropy in compress(one.rollout.entropies, one.generated.group.loss_mask)
        ],
        "length": [sum(one.generated.group.loss_mask) for one in scored],
        "stop_rate": [one.rollout.stopped for one in scored],
        "sentences": [sum(one.end > 0 for one in s.sentences) for s in scores if s.sentences],
    }
    return {
        **{name: fmean(values) for name, values in measured.items() if values},
        "reward_failures": len(scores) - len(measured["reward"]),
        "sample": scored[0].generated.answer.text,
    }
