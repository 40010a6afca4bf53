"""How many updates a run makes, and what a sample of them holds."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upweight.data.records import Answer, Example, Group
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.methods.base import budgeted_steps
from upweight.methods.logs import is_scored
from upweight.methods.rankings import Ranking, pairs_of, rankings_of
from upweight.methods.reward_model import regresses
from upweight.methods.rounds import answers_per_round, answers_seen
from upweight.rewards.encoding import encode_answer
from upweight.settings.train import TrainSettings

SAMPLED_ITEMS = 256


@dataclass(frozen=True)
class Workload:
    updates: int
    may_shrink: bool
    """Whether the share of answers with a positive advantage will scale the updates down."""
    batch_size: int
    sample: Sequence[Example]
    """Items of the kind that --batch-size counts, each with only the answers that it trains on."""

    @classmethod
    def of(cls, settings: TrainSettings, splits: Splits) -> "Workload":
        items = _items(settings, splits)
        count, prompts = len(items), len(splits.train)
        seen = answers_seen(settings, count, prompts)
        if settings.rounds:
            count += answers_per_round(settings, prompts)
            items += [Ranking(index, ()) for index in range(prompts)]
        drawn = random.Random(settings.seed).sample(items, min(len(items), SAMPLED_ITEMS))
        draws_again = settings.sampling not in (None, "none")
        return cls(
            budgeted_steps(settings, seen, settings.rollout_epochs or 1),
            settings.budget_shrinks,
            settings.batch_size if draws_again else min(settings.batch_size, count),
            [_narrowed(splits.train[item.example], item.places) for item in drawn],
        )


def policy_items(
    sample: Sequence[Example], codec: TextCodec, settings: TrainSettings
) -> list[list[Group]]:
    """Each item's groups. Answers that are yet to be sampled count as the longest allowed."""
    groups = [codec.cut(group) for group in codec.uncut(sample)]
    answer = [0] * codec.settings.max_completion_tokens
    count = (settings.samples or 1) if settings.family == "online" else 1
    return [[g] if g.completions else [Group(g.prompt, [answer])] * count for g in groups]


def scorer_items(sample: Sequence[Example], tokenizer: Any, max_tokens: int) -> list[list[Group]]:
    """A reward model reads each answer with its own copy of the prompt."""

    def rows(example: Example) -> list[Sequence[int]]:
        answers = (Answer(example.prompt, one.text) for one in example.completions)
        return [encode_answer(tokenizer, answer, max_tokens)["input_ids"] for answer in answers]

    return [[Group((), rows(example))] for example in sample]


def _items(settings: TrainSettings, splits: Splits) -> list[Ranking]:
    train = splits.train
    if settings.family == "online":
        return [Ranking(index, ()) for index in range(len(train))]
    if settings.rounds and not is_scored(splits):
        return []
    if settings.family == "offline":
        needs_reward = settings.weighs_by != "one" and is_scored(splits)
        return _answers(train, needs_reward, with_rejected=settings.method == "a_reg")
    if settings.family == "reward_model" and regresses(settings, splits):
        return _answers(train, needs_reward=True, with_rejected=True)
    return pairs_of(rankings_of(train)) if settings.method == "dpo" else rankings_of(train)


def _answers(train: Sequence[Example], needs_reward: bool, with_rejected: bool) -> list[Ranking]:
    return [
        Ranking(index, (place,))
        for index, example in enumerate(train)
        for place, one in enumerate(example.completions)
        if (one.reward is not None or not needs_reward) and (with_rejected or not one.rejected)
    ]


def _narrowed(example: Example, places: Sequence[int]) -> Example:
    answers = [example.completions[place] for place in places]
    return Example(example.prompt, answers, example.columns, example.images)
