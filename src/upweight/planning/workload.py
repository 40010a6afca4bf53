"""A sample of what a run trains on, as tokens."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from upweight.data.records import Example, Group
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.methods.config import TrainConfig
from upweight.rewards.encoding import encode_answer
from upweight.settings.episodes import EpisodeSettings
from upweight.sources.logs.answers import is_scored
from upweight.sources.source import Workload

SAMPLED_ITEMS = 256


def sample_of(workload: Workload, train: Sequence[Example], seed: int) -> list[Example]:
    """Some of its items, each with only the answers that it trains on."""
    drawn = random.Random(seed).sample(workload.items, min(len(workload.items), SAMPLED_ITEMS))
    return [
        replace(train[example], completions=[train[example].completions[p] for p in places])
        for example, places in drawn
    ]


def trains_on_logs(settings: TrainConfig, splits: Splits) -> bool:
    """Whether a policy trains on the tokens of the data's own answers."""
    samples_alone = settings.samples and not (settings.rounds and is_scored(splits))
    return not samples_alone and not settings.definition.source.trains_scorer


def policy_items(
    sample: Sequence[Example], codec: TextCodec, samples: int, episodes: EpisodeSettings
) -> list[list[Group]]:
    """Each item's groups. Answers that are yet to be sampled count as the longest allowed."""
    groups = [one.group for one in codec.encode(sample)]
    limit = codec.settings.completion_limit
    limit = episodes.episode_limit(limit) if episodes.has_episodes else limit
    answers = [[number] * limit for number in range(samples)]  # Equal ones would be shared.
    return [[g] if g.completions else [Group(g.prompt, [one]) for one in answers] for g in groups]


def scorer_items(sample: Sequence[Example], tokenizer: Any, max_tokens: int) -> list[list[Group]]:
    """A reward model reads each answer with its own copy of the prompt."""

    def rows(example: Example) -> list[Sequence[int]]:
        return [encode_answer(tokenizer, one, max_tokens)["input_ids"] for one in example.answers]

    return [[Group((), rows(example))] for example in sample]
