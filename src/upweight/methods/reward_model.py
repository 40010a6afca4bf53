"""Reward models: a classifier that learns rankings, or regresses on scores."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel, get_base_model_state_dict
from torch import Tensor

from upweight.data.records import Answer, Example, Group
from upweight.data.splits import HeldOut, Splits
from upweight.engine.batching import micro_batches
from upweight.errors import UserError
from upweight.losses.preference import ranking_loss, regression_loss
from upweight.losses.records import Loss, summed
from upweight.methods.base import Job, Measured, Method, require_answers
from upweight.methods.logs import has_rewards
from upweight.methods.rankings import Ranking, agreement, distinct, rankings_of, require_rankings
from upweight.models.passes import in_batches
from upweight.models.saving import save_model
from upweight.models.scorer import build_scorer
from upweight.rewards.encoding import Encoded, classifier_logits, encode_answer
from upweight.runtime.shards import shard
from upweight.settings.stored import store_settings
from upweight.settings.train import TrainSettings
from upweight.training.method import Update
from upweight.training.order import shuffled_batch

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Lesson:
    """A ranking, best first, or one answer with its score."""

    ranking: Ranking
    answers: Sequence[Encoded]
    target: float | None

    @property
    def group(self) -> Group:
        """The longest answer stands as the prompt, so that lessons sort by their padded width."""
        answers = [answer["input_ids"] for answer in self.answers]
        return Group(max(answers, key=len), answers)


class RewardModel(Method[Lesson]):
    selects_on = "reward_loss"

    @classmethod
    def check(cls, settings: TrainSettings, splits: Splits) -> None:
        require_answers(settings, splits)
        if not regresses(settings, splits):
            require_rankings(settings, splits)
        elif not has_rewards(splits.train):
            raise UserError(
                f"{settings.data} has neither comparisons nor scores to learn from. "
                "Give chosen and rejected columns, or name the scores with --reward-column."
            )

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._regression = regresses(job.settings, job.splits)
        log.info("The reward model learns %s.", "scores" if self._regression else "rankings")
        scorer = build_scorer(job.source, job.settings, self._regression)
        self.model, self._tokenizer, self.hardware = scorer.model, scorer.tokenizer, scorer.hardware
        if self.hardware.sharded:
            shard(self.model, self.hardware.device)
        # A cache of keys would be filled twice where activations are recomputed.
        self.model.config.get_text_config().use_cache = False
        self._train = self._lessons(job.splits.train, announce=True)
        self._held_out = {name: self._lessons(part) for name, part in job.splits.held_out.items()}
        self.plan(len(self._train))

    def update(self, step: int) -> Update[Lesson]:
        rows = shuffled_batch(len(self._train), self.settings.batch_size, self.settings.seed, step)
        return Update([self._train[row] for row in rows], len(rows))

    def micro_batches(self, items: Sequence[Lesson]) -> list[list[int]]:
        groups = [item.group for item in items]
        return micro_batches(groups, _padded_size, self.hardware.micro_batch_tokens)

    def loss(self, items: Sequence[Lesson]) -> Loss:
        return summed(map(_lesson_loss, items, self._score(items)))

    @torch.no_grad()
    def measure(self, split: HeldOut) -> Measured:
        lessons, examples = self._held_out[split], self.job.splits.held_out[split]
        if not lessons:
            return Measured()
        losses, score_of = [], {}
        scored = in_batches(
            self.hardware,
            lessons,
            lambda items: [scores.tolist() for scores in self._score(items)],
            self.micro_batches,
            key=lambda lesson: lesson.ranking,
            cost=lambda same: _padded_size([lesson.group for lesson in same]),
        )
        for lesson, scores in zip(lessons, scored, strict=True):
            losses.append(_lesson_loss(lesson, torch.tensor(scores)))
            for place, score in zip(lesson.ranking.places, scores, strict=True):
                score_of[lesson.ranking.example, place] = score
        rankings = [
            r for r in rankings_of(examples) if all((r.example, p) in score_of for p in r.places)
        ]
        ranked = [[score_of[r.example, place] for place in r.places] for r in rankings]
        measured = agreement(examples, rankings, ranked) if rankings else Measured()
        measured.figures["reward_loss"] = summed(losses).total.item() / len(losses)
        return measured

    def save(self, folder: Path) -> None:
        save_model(self.model, self._tokenizer, folder)
        store_settings(self.settings, folder)
        if isinstance(self.model, PeftModel):
            # Only a configuration can say that there is one output, and where transformers finds
            # one beside an adapter, it looks there for the frozen weights too.
            base = copy.copy(self.model.get_base_model())
            base.hf_quantizer = None  # It would save every weight, in place of those given.
            base.save_pretrained(folder, state_dict=get_base_model_state_dict(self.model))

    def _score(self, items: Sequence[Lesson]) -> Sequence[Tensor]:
        with self.hardware.autocast():
            answers = [answer for item in items for answer in item.answers]
            logits = classifier_logits(self.model, answers)
        return logits[:, 0].split([len(item.answers) for item in items])

    def _lessons(self, examples: Sequence[Example], announce: bool = False) -> list[Lesson]:
        tokenizer = self._tokenizer
        encoded = [
            [
                encode_answer(tokenizer, Answer(e.prompt, one.text), tokenizer.model_max_length)
                for one in e.completions
            ]
            for e in examples
        ]
        if self._regression:
            return [
                Lesson(Ranking(index, (place,)), [encoded[index][place]], one.reward)
                for index, example in enumerate(examples)
                for place, one in enumerate(example.completions)
                if one.reward is not None
            ]
        rankings = distinct(
            rankings_of(examples), lambda e, p: encoded[e][p]["input_ids"], announce
        )
        return [Lesson(r, [encoded[r.example][p] for p in r.places], None) for r in rankings]


def regresses(settings: TrainSettings, splits: Splits) -> bool:
    if settings.reward_loss != "auto":
        return settings.reward_loss == "regression"
    return all(one.ranking is None for example in splits.train for one in example.completions)


def _lesson_loss(lesson: Lesson, scores: Tensor) -> Loss:
    if lesson.target is None:
        return ranking_loss(scores)
    return regression_loss(scores, scores.new_tensor([lesson.target]))


def _padded_size(groups: Sequence[Group]) -> int:
    return sum(len(group.completions) for group in groups) * max(len(g.prompt) for g in groups)
