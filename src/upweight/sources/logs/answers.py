"""Logged answers with their rewards, as the offline methods draw them."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise, zip_longest
from operator import sub
from statistics import fmean
from typing import NamedTuple

from upweight.data.records import Example, Group
from upweight.data.scale import RewardScale
from upweight.data.splits import Splits
from upweight.data.tokenizing.alignment import sentence_lengths
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.compact import OnDemand


class LoggedSentence(NamedTuple):
    """A scored sentence of a logged answer, or a turn of an episode with the text before it."""

    tokens: int
    reward: float


@dataclass(frozen=True, slots=True)
class LoggedAnswer:
    """One logged answer, with its reward on the run's scale.

    `weight` is the answer's own: 1, its reward or its advantage.
    """

    group: Group
    reward: float
    preferred: bool
    sentences: Sequence[LoggedSentence] = ()

    def token_weights(self, weight: float) -> list[float]:
        """Each token has its sentence's weight."""
        return [weight + (r - self.reward) for tokens, r in self._sentences for _ in range(tokens)]

    def sentence_numbers(self) -> list[int]:
        """The number of each token's sentence."""
        lengths = (one.tokens for one in self._sentences if one.tokens)
        return [number for number, tokens in enumerate(lengths) for _ in range(tokens)]

    def mean_square(self, weight: float) -> float:
        return fmean(w**2 for w in self._trained(weight)) if self.sentences else weight**2

    def priority(self, weight: float) -> float:
        """Above 0 if there is anything to imitate, as in one good sentence among bad ones."""
        if not self.sentences:
            return weight
        return fmean(max(w, 0.0) for w in self._trained(weight)) or min(weight, 0.0)

    @property
    def _sentences(self) -> Sequence[LoggedSentence]:
        return self.sentences or [LoggedSentence(len(self.group.completions[0]), self.reward)]

    def _trained(self, weight: float) -> list[float]:
        return list(compress(self.token_weights(weight), self.group.loss_mask)) or [0.0]


def has_rewards(examples: Sequence[Example]) -> bool:
    return any(one.reward is not None for example in examples for one in example.completions)


def all_rewards(examples: Sequence[Example]) -> list[float]:
    """The rewards of the answers and of their sentences."""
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


def logged_answers(
    examples: Sequence[Example],
    groups: Sequence[Group],
    scale: RewardScale | None,
    codec: TextCodec,
) -> Sequence[LoggedAnswer]:
    """With a scale, answers that have no reward are left out. Without, every reward is 1."""
    owners, places = array("q"), array("q")
    sentences: dict[int, list[LoggedSentence]] = {}
    usual = _usual_earnings(examples)
    for owner, example in enumerate(examples):
        for place, one in enumerate(example.completions):
            if scale and one.reward is None:
                continue
            if scale and one.episode and one.episode["turn_rewards"]:
                leads = map(sub, _before(one.episode["turn_rewards"]), usual)
                by_turn = [scale((one.reward or 0.0) - lead) for lead in leads]
                sentences[len(owners)] = _by_turn(groups[owner].select(place), by_turn)
            elif scale and one.sentences and not one.episode:
                ids, ends = groups[owner].completions[place], [s.end for s in one.sentences]
                lengths = sentence_lengths(codec, example, one.text, ids, ends)
                rewards = (scale(sentence.reward) for sentence in one.sentences)
                sentences[len(owners)] = list(map(LoggedSentence, lengths, rewards))
            owners.append(owner)
            places.append(place)

    def answer(row: int) -> LoggedAnswer:
        one, group = examples[owners[row]].completions[places[row]], groups[owners[row]]
        return LoggedAnswer(
            group.select(places[row]),
            scale(one.reward) if scale and one.reward is not None else 1.0,
            not one.rejected,
            sentences.get(row, ()),
        )

    return OnDemand(range(len(owners)), answer)


def _usual_earnings(examples: Sequence[Example]) -> list[float]:
    """What episodes have earned before their first turn, their second, and so on, on average.

    A turn gets no credit for earlier turns, so earnings above this average are taken off it.
    """
    episodes = (one.episode for example in examples for one in example.completions if one.episode)
    columns = zip_longest(*(_before(episode["turn_rewards"]) for episode in episodes))
    return [fmean(earned for earned in column if earned is not None) for column in columns]


def _before(turn_rewards: Sequence[float]) -> list[float]:
    return [0.0, *accumulate(turn_rewards)][:-1]


def _by_turn(group: Group, rewards: list[float]) -> list[LoggedSentence]:
    """Matches rewards to turns from the end, since a limit or --turns drops the first turns."""
    spans = list(pairwise([0, *group.turn_ends]))
    own = [*rewards[:1] * len(spans), *rewards][-len(spans) :]
    return [LoggedSentence(end - start, r) for (start, end), r in zip(spans, own, strict=True)]
