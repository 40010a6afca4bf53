"""Logged answers with their rewards, as the offline methods draw them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from upweight.data.records import Completion, Example, Group
from upweight.data.scale import RewardScale
from upweight.data.splits import Splits
from upweight.data.tokenizing.alignment import sentence_lengths
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.compact import OnDemand
from upweight.methods.base import Job
from upweight.rewards.total import Score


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

    def signed_weights(self, weight: float) -> list[float]:
        """From the answer's reward or advantage, that of each token's sentence."""
        sentences = self.sentences or [LoggedSentence(len(self.group.completions[0]), self.reward)]
        return [weight + (r - self.reward) for tokens, r in sentences for _ in range(tokens)]

    def sentence_numbers(self) -> list[int]:
        """For each token."""
        lengths = [one.tokens for one in self.sentences if one.tokens]
        lengths = lengths or [len(self.group.completions[0])]
        return [number for number, tokens in enumerate(lengths) for _ in range(tokens)]

    def positive_weights(self, weight: float) -> list[float]:
        return [max(each, 0.0) for each in self.signed_weights(weight)]

    def mean_square(self, weight: float) -> float:
        return fmean(w**2 for w in self.signed_weights(weight)) if self.sentences else weight**2

    def worth(self, weight: float) -> float:
        """Above 0 if there is anything to learn, as from one good sentence among bad ones."""
        if not self.sentences:
            return weight
        return fmean(self.positive_weights(weight)) or min(weight, 0.0)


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


def is_scored(splits: Splits) -> bool:
    """Whether the file itself gives scores, and not only an order."""
    return splits.reward_kind != "implied" and has_rewards(splits.train)


def is_scored_here(job: Job) -> bool:
    return bool(job.rewards.trained) and not is_scored(job.splits)


def with_rewards(examples: Sequence[Example], job: Job) -> Sequence[Example]:
    """The examples, scored by the reward at hand if the training answers came without rewards.

    Those decide for every split, so that all share one scale.
    """
    if not is_scored_here(job):
        return examples
    answers = [answer for example in examples for answer in example.answers]
    scores = iter(job.rewards.score(answers))
    job.rewards.require_healthy()
    return [
        replace(e, completions=[_rewarded(one, next(scores)) for one in e.completions])
        for e in examples
    ]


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
