"""Logged answers with their rewards, on the scale that the offline objectives need."""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

from upweight.data.alignment import sentence_lengths
from upweight.data.compact import OnDemand
from upweight.data.records import Completion, Example, Group
from upweight.data.scale import RewardScale
from upweight.data.tokens import TextCodec
from upweight.methods.base import Job
from upweight.rewards.total import Score

_RESCORED = 32
_DISAGREE = "--reward gives other scores than the logs hold"

Row = TypeVar("Row")

log = logging.getLogger(__name__)


class LoggedSentence(NamedTuple):
    tokens: int
    reward: float


@dataclass(frozen=True, slots=True)
class LoggedAnswer:
    group: Group
    """The prompt with this one answer."""
    reward: float
    preferred: bool
    sentences: Sequence[LoggedSentence] = ()

    def token_weights(self, weight: float) -> list[float]:
        """From the answer's reward or advantage, that of each token's sentence. None is below 0."""
        sentences = self.sentences or [LoggedSentence(len(self.group.completions[0]), self.reward)]
        return [
            max(weight + (reward - self.reward), 0.0)
            for tokens, reward in sentences
            for _ in range(tokens)
        ]

    def worth(self, weight: float) -> float:
        """Above 0 if there is anything to learn, as from one good sentence among bad ones."""
        if not self.sentences:
            return weight
        return fmean(self.token_weights(weight)) or min(weight, 0.0)


@dataclass(frozen=True)
class Scaling:
    logged: RewardScale
    live: RewardScale | None
    """The same mapping for the reward at hand, if that is what scored the logs."""


def has_rewards(examples: Sequence[Example]) -> bool:
    return any(one.reward is not None for example in examples for one in example.completions)


def all_rewards(examples: Sequence[Example]) -> list[float]:
    """Those of the answers and of their sentences."""
    return [
        reward
        for example in examples
        for one in example.completions
        if one.reward is not None
        for reward in (one.reward, *(sentence.reward for sentence in one.sentences))
    ]


def with_rewards(examples: Sequence[Example], job: Job) -> Sequence[Example]:
    """The examples, scored by the reward at hand if the training answers came without rewards.

    Those decide for every split, so that all share one scale.
    """
    if not _scored_here(job):
        return examples
    answers = [answer for example in examples for answer in example.answers]
    scores = iter(job.rewards.score(answers))
    job.rewards.require_healthy(job.settings.max_reward_failures)
    return [
        replace(e, completions=[_rewarded(one, next(scores)) for one in e.completions])
        for e in examples
    ]


def fit_scaling(train: Sequence[Example], job: Job, compare: bool) -> Scaling:
    """With `compare`, find out whether the logs share a scale with the reward at hand."""
    settings, bounds = job.settings, job.rewards.bounds
    logged = [
        (example, place, one.reward)
        for example in train
        for place, one in enumerate(example.completions)
        if one.reward is not None
    ]
    rewards = all_rewards(train)
    from_file = not _scored_here(job)
    logits = job.splits.reward_kind == "logits" and from_file

    def fit(max_value: float | None) -> RewardScale:
        return RewardScale.fit(rewards, settings.reward_scale, logits, max_value)

    scale = fit(settings.max_value)
    if not compare or not job.rewards.trained or settings.value_source == "logs":
        return Scaling(scale, None)
    # Logs of logits meet a reward of probabilities only after their sigmoid.
    squashed = scale.kind == "sigmoid" and bounds == (0.0, 1.0)
    if from_file:
        some = _spread(sorted(logged, key=lambda row: row[2]))
        stored = [scale(reward) if squashed else reward for _, _, reward in some]
        scores = job.rewards.score([example.answers[place] for example, place, _ in some])
        if not _agree(stored, [score.total for score in scores]):
            if settings.value_source == "auto":
                log.info("%s, so it only judges the run.", _DISAGREE)
                return Scaling(scale, None)
            log.warning("%s, so advantages mix two scales. Try --value-source logs.", _DISAGREE)
    if squashed:
        return Scaling(scale, RewardScale("none", 0.0, 1.0))
    if settings.max_value is None and bounds and bounds[0] >= 0 and scale.high <= bounds[1]:
        scale = fit(bounds[1])
    return Scaling(scale, scale)


def logged_answers(
    examples: Sequence[Example],
    groups: Sequence[Group],
    scale: RewardScale | None,
    codec: TextCodec,
) -> Sequence[LoggedAnswer]:
    """With a scale, answers that have no reward are left out. Without, every reward is 1."""
    owners, places = array("q"), array("q")
    sentences: dict[int, list[LoggedSentence]] = {}
    for owner, example in enumerate(examples):
        for place, one in enumerate(example.completions):
            if scale and one.reward is None:
                continue
            if scale and one.sentences:
                ids, ends = groups[owner].completions[place], [s.end for s in one.sentences]
                lengths = sentence_lengths(codec, example, one.text, ids, ends)
                rewards = (scale(sentence.reward) for sentence in one.sentences)
                sentences[len(owners)] = list(map(LoggedSentence, lengths, rewards))
            owners.append(owner)
            places.append(place)

    def answer(row: int) -> LoggedAnswer:
        one, group = examples[owners[row]].completions[places[row]], groups[owners[row]]
        return LoggedAnswer(
            Group(group.prompt, [group.completions[places[row]]]),
            scale(one.reward) if scale and one.reward is not None else 1.0,
            not one.rejected,
            sentences.get(row, ()),
        )

    return OnDemand(range(len(owners)), answer)


def _rewarded(completion: Completion, score: Score) -> Completion:
    return replace(completion, reward=score.total, sentences=score.sentence_rewards)


def _scored_here(job: Job) -> bool:
    unscored = job.splits.reward_kind == "implied" or not has_rewards(job.splits.train)
    return unscored and bool(job.rewards.trained)


def _spread(rows: Sequence[Row]) -> list[Row]:
    """A few rows, evenly spaced from the first to the last."""
    places = {turn * (len(rows) - 1) // (_RESCORED - 1) for turn in range(_RESCORED)}
    return [rows[place] for place in sorted(places)]


def _agree(stored: Sequence[float], fresh: Sequence[float | None]) -> bool:
    gaps = [abs(old - new) for old, new in zip(stored, fresh, strict=True) if new is not None]
    return bool(gaps) and fmean(gaps) <= 0.03 * (max(stored) - min(stored)) + 1e-3
