"""Calling one reward, on whole answers or sentence by sentence, and checking what it returns."""

import logging
from asyncio import CancelledError
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import mean
from typing import Any, NamedTuple

from upweight.data.records import Answer
from upweight.data.sentences import split_sentences
from upweight.errors import UserError
from upweight.rewards.base import Failure, Reward, checked
from upweight.settings.rewards import RewardSpec

logger = logging.getLogger(__name__)

_EMPTY_PENALTY = 0.5


class Scored(NamedTuple):
    """One reward's score for one answer."""

    value: float
    """For sentences, their mean."""
    by_token: Sequence[float] = ()
    by_sentence: Sequence[float] = ()
    """An answer without a sentence still has one score here."""


Outcome = Scored | Failure | None
"""None where an optional reward does not apply."""


class Component(NamedTuple):
    """One term of the total: a loaded reward, with its settings and its name in logs."""

    name: str
    spec: RewardSpec
    reward: Reward

    def outcomes(self, answers: Sequence[Answer]) -> list[Outcome]:
        # A judge reads all of an answer's sentences in one call.
        if not self.spec.sentences or self.spec.kind == "judge":
            return self._attempt(answers)
        split = [split_sentences(answer.text) for answer in answers]
        pieces = [
            replace(answer, text=sentence, token_ids=None, thinking_opened=False)
            for answer, sentences in zip(answers, split, strict=True)
            for sentence in sentences
        ]
        remaining = iter(self._attempt(pieces) if pieces else ())
        return [self._joined(list(islice(remaining, len(sentences)))) for sentences in split]

    def _attempt(self, answers: Sequence[Answer]) -> list[Outcome]:
        try:
            values = self.reward.score(answers)
        except UserError:
            raise
        except (Exception, SystemExit, CancelledError) as error:
            if len(answers) == 1:
                return [Failure(". ".join([f"raised {error!r}", *getattr(error, "__notes__", ())]))]
            # One bad answer must not cost the others their scores.
            logger.debug("Reward %s raised on a batch.", self.name, exc_info=True)
            return [outcome for answer in answers for outcome in self._attempt([answer])]
        return list(map(self._outcome, values, answers))

    def _outcome(self, value: Any, answer: Answer) -> Outcome:
        if value is None and self.spec.optional:
            return None
        result = checked(value, answer)
        if not isinstance(result, dict):
            return result if isinstance(result, Failure) else Scored(result)
        if tokens := result.get("tokens"):
            return Scored(sum(tokens), tokens)
        return self._of_sentences(result["sentences"])

    def _joined(self, outcomes: Sequence[Outcome]) -> Outcome:
        """One failed sentence fails the answer, since the mean of the rest would be biased."""
        if outcomes and all(outcome is None for outcome in outcomes):
            return None
        scores = []
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                return outcome
            scores.append(self.spec.neutral if outcome is None else outcome.value)
        return self._of_sentences(scores)

    def _of_sentences(self, scores: Sequence[float]) -> Scored:
        """An empty answer gets the worst score, or it would beat every answer below neutral."""
        neutral = self.spec.neutral
        low, high = self.reward.bounds or (neutral - _EMPTY_PENALTY, neutral + _EMPTY_PENALTY)
        scores = scores or [high if self.spec.weight < 0 else low]
        return Scored(mean(scores), by_sentence=scores)
