"""What there is to learn from a data set, before any training."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from upweight.data.inspection import (
    Advantages,
    Bin,
    Counts,
    FirstAnswer,
    FirstExample,
    Images,
    Inspection,
    Lengths,
    Preferences,
    RewardSummary,
    Spread,
    TokenLengths,
    Truncation,
    advise,
)
from upweight.data.messages import message_text
from upweight.data.reading.dataset import Dataset, read_dataset
from upweight.data.records import Completion, Example, as_messages
from upweight.data.scale import RewardScale
from upweight.evaluation.summary import AdvantageStats
from upweight.settings.commands import InspectSettings

HISTOGRAM_BINS = 10
FIRST_ANSWERS = 4

log = logging.getLogger(__name__)


def inspect(settings: InspectSettings) -> Inspection:
    dataset = read_dataset(settings.data, settings, asks=not settings.reward)
    if settings.reward and not settings.model:
        log.info("Without --model, no reward is called: only the data's own scores are shown.")
    if not (settings.model or settings.tokenizer):
        return describe(dataset)
    from upweight.commands.inspect_model import measure_with_model  # imports torch

    return describe(dataset, *measure_with_model(dataset, settings))


def describe(
    dataset: Dataset,
    lengths: TokenLengths | None = None,
    advantages: Sequence[float] | None = None,
) -> Inspection:
    """Without `lengths`, words are counted in place of tokens."""
    examples = dataset.examples
    answers = [answer for example in examples for answer in example.completions]
    prompt_sizes = lengths.prompts if lengths else _prompt_words(examples)
    sizes = lengths.completions if lengths else [len(answer.text.split()) for answer in answers]
    prompt_limit = lengths.max_prompt_tokens if lengths else None
    answer_limit = lengths.max_completion_tokens if lengths else None
    sized = list(zip(answers, sizes, strict=True))
    inspection = Inspection(
        layout=dataset.layout,
        columns=dataset.columns,
        dropped=dataset.dropped,
        first_example=_first(examples[0]),
        counts=_counts(dataset, answers),
        images=_images(examples),
        length_unit="tokens" if lengths else "words",
        prompt_lengths=_lengths(prompt_sizes, prompt_limit),
        answer_lengths=_lengths(sizes, answer_limit) if answers else None,
        rewards=_rewards(dataset, sized),
        preferences=_preferences(sized),
        advantages=None if advantages is None or not len(advantages) else _advantages(advantages),
        sequences=list(lengths.sequences) if lengths else [],
    )
    return inspection.model_copy(update={"notes": advise(inspection)})


def _prompt_words(examples: Sequence[Example]) -> list[int]:
    # The scored turns of one conversation share their earlier ones.
    words = lru_cache(maxsize=1024)(lambda text: len(text.split()))
    return [sum(words(turn["content"]) for turn in as_messages(e.prompt)) for e in examples]


def _first(example: Example) -> FirstExample:
    prompt = example.prompt
    return FirstExample(
        prompt=prompt
        if isinstance(prompt, str)
        else [{"role": m["role"], "content": message_text(m)} for m in prompt],
        answers=[
            FirstAnswer(text=answer.text, reward=answer.reward, rejected=answer.rejected)
            for answer in example.completions[:FIRST_ANSWERS]
        ],
        other_columns=list(example.columns),
    )


def _counts(dataset: Dataset, answers: list[Completion]) -> Counts:
    duplicates = conflicts = 0
    for example in dataset.examples:
        first_rewards: dict[str, float | None] = {}
        for answer in example.completions:
            duplicates += answer.text in first_rewards
            conflicts += first_rewards.setdefault(answer.text, answer.reward) != answer.reward
    return Counts(
        rows=dataset.rows,
        prompts=len(dataset.examples),
        answers=len(answers),
        scored=sum(answer.reward is not None for answer in answers),
        rejected=sum(answer.rejected for answer in answers),
        empty_answers=sum(not answer.text.strip() for answer in answers),
        rankings=len({answer.ranking for answer in answers} - {None}),
        prompts_with_several_answers=sum(len(e.completions) > 1 for e in dataset.examples),
        duplicate_answers=duplicates,
        conflicting_duplicates=conflicts,
    )


def _images(examples: Sequence[Example]) -> Images | None:
    distinct = {picture.digest: picture for example in examples for picture in example.images}
    if not distinct:
        return None
    return Images(
        prompts=sum(bool(example.images) for example in examples),
        distinct=len(distinct),
        most_in_a_prompt=max(len(example.images) for example in examples),
        without_a_file=sum(not (one.path or one.content) for one in distinct.values()),
    )


def _spread(values: Sequence[float]) -> Spread:
    array = np.asarray(values, dtype=float)
    low, median, p95, high = np.percentile(array, [0, 50, 95, 100])
    return Spread(min=low, median=median, mean=array.mean(), p95=p95, max=high, std=array.std())


def _lengths(sizes: Sequence[int], limit: int | None) -> Lengths:
    if limit is None:
        return Lengths(spread=_spread(sizes), truncation=None)
    lost = [size - limit for size in sizes if size > limit]
    truncation = Truncation(
        limit=limit,
        texts_cut=len(lost),
        share_of_texts=len(lost) / len(sizes),
        share_of_tokens=sum(lost) / max(sum(sizes), 1),
    )
    return Lengths(spread=_spread(sizes), truncation=truncation)


def _rewards(dataset: Dataset, sized: list[tuple[Completion, int]]) -> RewardSummary | None:
    rewards = [answer.reward for answer, _ in sized if answer.reward is not None]
    if not rewards:
        return None
    sizes = [size for answer, size in sized if answer.reward is not None]
    varies = min(rewards) < max(rewards) and min(sizes) < max(sizes)
    components = defaultdict(list)
    for answer, _ in sized:
        for name, score in answer.components.items():
            components[name].append(score)
    levels = ({c.reward for c in example.completions} - {None} for example in dataset.examples)
    return RewardSummary(
        spread=_spread(rewards),
        histogram=_histogram(rewards),
        mapping=RewardScale.fit(
            rewards, kind="auto", logits=dataset.reward_kind == "logits"
        ).describe(),
        length_correlation=np.corrcoef(rewards, sizes)[0, 1] if varies else None,
        prompts_with_contrast=sum(len(level) > 1 for level in levels),
        component_means={name: float(np.mean(scores)) for name, scores in components.items()},
    )


def _histogram(rewards: list[float]) -> list[Bin]:
    """A bin for each value where there are few, as with stars. Otherwise bins of equal width."""
    values, counts = np.unique(rewards, return_counts=True)
    ranges = [(value, value) for value in values[:HISTOGRAM_BINS]]
    if len(values) > HISTOGRAM_BINS:
        counts, edges = np.histogram(
            rewards, np.linspace(values[0], values[-1], HISTOGRAM_BINS + 1)
        )
        ranges = list(pairwise(edges))
    return [
        Bin(low=low, high=high, count=int(n)) for (low, high), n in zip(ranges, counts, strict=True)
    ]


def _preferences(sized: list[tuple[Completion, int]]) -> Preferences | None:
    longer, agrees = [], []
    for (better, better_size), (worse, worse_size) in pairwise(sized):
        if better.ranking is not None and better.ranking == worse.ranking:
            longer.append(_wins(better_size, worse_size))
            if better.reward is not None and worse.reward is not None:
                agrees.append(_wins(better.reward, worse.reward))
    if not longer:
        return None
    return Preferences(
        pairs=len(longer),
        longer_wins=sum(longer) / len(longer),
        reward_agrees=sum(agrees) / len(agrees) if agrees else None,
    )


def _wins(first: float, second: float) -> float:
    return 0.5 if first == second else float(first > second)


def _advantages(advantages: Sequence[float]) -> Advantages:
    stats = AdvantageStats.of(advantages)
    return Advantages(
        count=stats.count,
        positive_share=stats.kept_share,
        effective_sample_size=stats.effective_size,
    )
