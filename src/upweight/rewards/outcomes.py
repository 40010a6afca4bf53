"""Calling one reward, on whole answers or sentence by sentence, and checking what it returns."""

import logging
from asyncio import CancelledError
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import mean
from typing import Any, NamedTuple

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.base import Cause, Failure, Reward, by_prompt, checked
from upweight.runtime import processes
from upweight.runtime.keys import redacted
from upweight.runtime.outages import is_outage
from upweight.settings.rewards import RewardSpec

log = logging.getLogger(__name__)

_EMPTY_PENALTY = 0.5
"""How far from neutral an empty answer scores, if its reward has no bounds."""


class Scored(NamedTuple):
    """One reward's score for one answer."""

    value: float
    """For sentences, their mean."""
    by_token: Sequence[float] = ()
    by_sentence: Sequence[float] = ()
    """An answer without a sentence still has one score here."""


Outcome = Scored | Failure | None
"""None where an optional reward does not apply."""


@dataclass
class Component:
    """One term of the total: a loaded reward, with its settings and its name in logs."""

    name: str
    spec: RewardSpec
    reward: Reward
    _scored_before: Sequence[Answer] = field(default=(), init=False)
    """Answers that it has scored. If it now fails on those too, the reward itself is down."""

    def outcomes(self, answers: Sequence[Answer]) -> list[Outcome]:
        """An episode whose environment failed is shown to no reward."""
        failures = list(map(_failed_episode, answers))
        sound = [answer for answer, failure in zip(answers, failures, strict=True) if not failure]
        scored = iter(self._in_processes(sound) if sound else ())
        return [failure or next(scored) for failure in failures]

    def _in_processes(self, answers: Sequence[Answer]) -> list[Outcome]:
        """One process gets all of a prompt's answers, since a function may compare them."""
        # Environments live in the first process.
        if self.reward.central or (self.spec.kind == "function" and answers[0].episode):
            return processes.on_first(lambda: self._whole_or_by_sentence(answers))
        return processes.spread(
            answers,
            self._whole_or_by_sentence,
            key=lambda answer: repr(answer.prompt),
            cost=lambda group: sum(len(str(one.prompt)) + len(one.text) for one in group),
        )

    def _whole_or_by_sentence(self, answers: Sequence[Answer]) -> list[Outcome]:
        # A judge reads all of an answer's sentences in one call.
        if not self.spec.sentences or self.spec.kind == "judge":
            return self._attempt(answers)
        split = [split_sentences(answer.text) for answer in answers]
        pieces = [
            replace(answer, text=sentence, token_ids=None, thinking_opened=False)
            for answer, sentences in zip(answers, split, strict=True)
            for sentence in sentences
        ]
        remaining = iter(self._attempt(pieces))
        return [self._joined(own, list(islice(remaining, len(own)))) for own in split]

    def _attempt(self, answers: Sequence[Answer]) -> list[Outcome]:
        """One call for all. If that raises, one for each prompt, and then for each answer."""
        if not answers:
            return []
        groups, outcomes = by_prompt(answers), self._call(answers)
        if isinstance(outcomes, Failure):
            outcomes = self._by_group(answers, groups) if len(answers) > 1 else [outcomes]
        # An episode cannot be scored again later, since its environment is reset for the next.
        if not self.reward.may_compare or answers[0].episode:
            return outcomes
        for group in groups:
            if all(isinstance(outcomes[place], Scored) for place in group):
                self._scored_before = [answers[place] for place in group]
                break
        blames_all = all(isinstance(one, Failure) and one.cause == "answer" for one in outcomes)
        if blames_all and self._scored_before and self._fails_on(self._scored_before):
            return [replace(o, cause="outage") if isinstance(o, Failure) else o for o in outcomes]
        return outcomes

    def _fails_on(self, answers: Sequence[Answer]) -> bool:
        found = self._call(answers)
        return isinstance(found, Failure) or not any(isinstance(one, Scored) for one in found)

    def _by_group(self, answers: Sequence[Answer], groups: list[list[int]]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        for group in groups:
            own = [answers[place] for place in group]
            found = self._call(own)
            if isinstance(found, Failure) and found.cause == "outage":
                found = self._call(own)
            if isinstance(found, Failure):
                found = self._without_culprits(own) if len(own) > 1 else [found]
            outcomes.update(zip(group, found, strict=True))
        return [outcomes[place] for place in range(len(answers))]

    def _without_culprits(self, answers: Sequence[Answer]) -> list[Outcome]:
        """Find the answers that make the reward raise, and score the others together again."""
        alone = [self._call([answer]) for answer in answers]
        outcomes = [one if isinstance(one, Failure) else one[0] for one in alone]
        sound = [place for place, one in enumerate(alone) if not isinstance(one, Failure)]
        if self.reward.may_compare and len(sound) > 1:
            again = self._call([answers[place] for place in sound])
            if isinstance(again, Failure):
                again = [replace(again, cause="outage")] * len(sound)
            for place, outcome in zip(sound, again, strict=True):
                outcomes[place] = outcome
        return outcomes

    def _call(self, answers: Sequence[Answer]) -> list[Outcome] | Failure:
        """One failure for all, if the reward raised."""
        try:
            values = self.reward.score(answers)
        except UserError:
            raise
        except (Exception, SystemExit, CancelledError) as error:
            log.debug("Reward %s raised.", self.name, exc_info=True)
            reason = ". ".join([f"raised {error!r}", *getattr(error, "__notes__", ())])
            return Failure(redacted(reason), self._cause(error))
        return list(map(self._outcome, values, answers))

    def _cause(self, error: BaseException) -> Cause:
        if isinstance(error, LookupError) and self.spec.kind != "function":
            return "prompt"  # A built-in lacks a column of this row.
        return "outage" if is_outage(error) else "answer"

    def _outcome(self, value: Any, answer: Answer) -> Outcome:
        if value is None and self.spec.optional:
            return None
        result = checked(value, answer)
        if not isinstance(result, dict):
            return result if isinstance(result, Failure) else Scored(result)
        if tokens := result.get("tokens"):
            return Scored(sum(tokens), tokens)
        return self._of_sentences(result["sentences"])

    def _joined(self, sentences: Sequence[str], outcomes: Sequence[Outcome]) -> Outcome:
        """One failed sentence fails the answer, since the mean of the rest would be biased."""
        if outcomes and all(outcome is None for outcome in outcomes):
            return None
        scores, neutral, seen = [], self.spec.neutral, set()
        worse = max if self.spec.weight < 0 else min
        for sentence, outcome in zip(sentences, outcomes, strict=True):
            if isinstance(outcome, Failure):
                return outcome
            score = neutral if outcome is None else outcome.value
            # Read alone, a good sentence would earn again each time that it is repeated.
            scores.append(worse(score, neutral) if sentence in seen else score)
            seen.add(sentence)
        return self._of_sentences(scores)

    def _of_sentences(self, scores: Sequence[float]) -> Scored:
        """An empty answer gets the worst score, or it would beat every answer below neutral."""
        neutral = self.spec.neutral
        low, high = self.reward.bounds or (neutral - _EMPTY_PENALTY, neutral + _EMPTY_PENALTY)
        scores = scores or [high if self.spec.weight < 0 else low]
        return Scored(mean(scores), by_sentence=scores)


def _failed_episode(answer: Answer) -> Failure | None:
    if not (answer.episode and (error := answer.episode["error"])):
        return None
    cause: Cause = "answer" if answer.episode.get("caused_error") else "outage"
    return Failure(f"got no episode: {error}", cause)
