"""Sampling completions to train on, and scoring them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean
from typing import Any

from upweight.data.reading.episodes import episode_row
from upweight.data.records import FAILURES, Example, episode_counts
from upweight.engine.sampler import Rollout
from upweight.evaluation.records import Output
from upweight.rewards.base import Score
from upweight.rewards.total import Rewards
from upweight.run import Run
from upweight.sampling.answers import Generated, sampling_params
from upweight.sampling.episodes.credit import credited
from upweight.sampling.episodes.runner import EpisodeRunner
from upweight.sampling.generator import Generator, KeyedPrompt
from upweight.settings.train import TrainSettings
from upweight.training.rollout_log import RolloutLog, scored_row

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
        settings: TrainSettings,
        examples: Sequence[Example],
        rewards: Rewards,
    ) -> None:
        self.generator, self.rewards, self._seed = generator, rewards, settings.seed
        self.policy, self.examples = generator.policy, examples
        params = sampling_params(self.policy, settings, settings.temperature, settings.samples or 1)
        # Training needs samples from the policy's own distribution.
        self.params = replace(params, beams=1, repetition_penalty=1.0)
        self.episodes = EpisodeRunner.of(settings, self.policy.codec) if settings.samples else None
        self.max_tokens = self.episodes.max_tokens if self.episodes else params.max_tokens
        run = Run.at(settings.out)
        # Episodes are always kept, but those of rounds are already in sampled.jsonl.
        is_kept = settings.keep_rollouts or (self.episodes and not settings.rounds)
        self._log = RolloutLog(run.episodes if self.episodes else run.rollouts) if is_kept else None

    def sample(self, rows: Sequence[int], number: int) -> list[list[Rollout]]:
        """`number` counts the rollouts or rounds from 1, and keys their draws.

        The caller syncs the generator first. If that has its own weights, this may run while the
        policy trains, so it must reach the model only through `generator.generate`.
        """
        keys = [(self._seed, number, row, 1) for row in rows]
        if self.episodes:
            examples = [self.examples[row] for row in rows]
            return self.episodes.run(self.generator, examples, keys, self.params)
        prompts = list(map(KeyedPrompt, map(self._prompt, rows), keys))
        return self.generator.generate(prompts, self.params)

    def score(
        self, rows: Sequence[int], sampled: Sequence[Sequence[Rollout]], number: int
    ) -> list[ScoredRollout]:
        """Returns one flat list, in the order of the prompts."""
        flat = [
            (row, rollout, generated)
            for row, rollouts in zip(rows, sampled, strict=True)
            for rollout, generated in zip(rollouts, self.decoded(row, rollouts), strict=True)
        ]
        scores = self.rewards.score([generated.answer for *_, generated in flat])
        if self.rewards.calls >= _FEWEST_TO_JUDGE:
            self.rewards.require_healthy()
        scores = self.rewards.counted(scores, for_training=True)
        scored = [
            ScoredRollout(row, rollout, *credited(generated, score))
            for (row, rollout, generated), score in zip(flat, scores, strict=True)
        ]
        if self.episodes:
            self.episodes.release(sampled)
        if self._log:
            self._log.write(number, map(self._row, scored))
        return scored

    def continue_after(self, number: int) -> None:
        """Drop the logged rollouts or rounds after this one, from which the run goes on."""
        if self._log:
            self._log.drop_after(number)

    def outputs(self, scored: Sequence[ScoredRollout]) -> list[Output]:
        """The samples for display, each with the data's own prompt."""
        outputs = []
        for one in scored:
            example, answer, score = self.examples[one.row], one.generated.answer, one.score
            outputs.append(
                Output(
                    example.prompt,
                    answer.text,
                    score.total,
                    score.components,
                    images=example.images,
                    context=example.context,
                    episode=episode_row(answer, score.total) if answer.episode else None,
                )
            )
        return outputs

    def decoded(self, row: int, rollouts: Sequence[Rollout]) -> list[Generated]:
        if self.episodes:
            return [self.episodes.generated(self.examples[row], one) for one in rollouts]
        example, prompt = self.examples[row], self._prompt(row)
        return [
            Generated.of(self.policy, example, prompt, one, self.params.stop) for one in rollouts
        ]

    def _row(self, one: ScoredRollout) -> dict[str, Any]:
        answer, score = one.generated.answer, one.score
        row = scored_row(self.examples[one.row], answer, score.total, score.sentence_rewards)
        row["reward_components"] = score.components | dict.fromkeys(score.failures)
        return row if answer.episode else row | {"stopped": one.generated.stopped}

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
    for episode in filter(None, (one.rollout.episode for one in scored)):
        kinds = {f"failed_calls/{kind}": episode["failures"].count(kind) for kind in FAILURES}
        for name, count in (episode_counts(episode) | kinds).items():
            measured.setdefault(name, []).append(count)
    return {
        **{name: fmean(values) for name, values in measured.items() if values},
        "reward_failures": sum(score.total is None or bool(score.cause) for score in scores),
        "sample": scored[0].generated.answer.text,
    }
