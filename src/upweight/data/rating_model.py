"""Predicting an answer's rating from the ratings of others that are worded like it.

It is kernel ridge regression on words and word pairs, so it needs no language model.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from upweight.data.records import Example, Place, Prompt, as_messages

MOST_RATINGS = 2000
"""For one model, whose cost grows with the cube of their number."""
FEWEST_RATINGS = 40
RATING_LEVELS = 11
"""With more, rewards are scores and no ratings."""
NEAR_COSINE = 0.6
"""Answers this alike differ in only a few words."""
_FOLDS = 10
_RIDGE = 1.0
_PROMPT_WEIGHTS = (0.0, 1.0)
"""A wording may be good everywhere, or only for some prompts. The better guess is kept."""
_CHARACTERS = 2000
"""It reads this much of an answer's start, and of a prompt's end."""
SURE = 3.0
"""A z-score. Out-of-fold scores vary more by chance than independent ones would."""
_WORD = re.compile(r"[\u3040-\u9fff]|\w+|[^\w\s]")


class Exchange(NamedTuple):
    """A prompt and an answer as plain text."""

    prompt: str
    answer: str

    @classmethod
    def of(cls, prompt: Prompt, answer: str) -> Self:
        asked = (turn["content"] for turn in as_messages(prompt) if turn["role"] != "system")
        return cls("\n".join(asked), answer)


class Similarities(NamedTuple):
    """Cosines with the rated exchanges, which are the columns."""

    answers: np.ndarray
    prompts: np.ndarray

    def kernel(self, prompt_weight: float) -> np.ndarray:
        return self.answers * (1 + prompt_weight * self.prompts)


def rated_places(examples: Sequence[Example]) -> list[Place]:
    """The answers whose one rating is for their text alone, in a fixed random order."""
    places = [
        (index, place)
        for index, example in enumerate(examples)
        for place, one in enumerate(example.completions)
        if one.reward is not None and one.ranking is None
        if not (example.images or one.episode or one.sentences)
    ]
    return [places[index] for index in np.random.default_rng(0).permutation(len(places))]


def in_parts(places: Sequence[Place]) -> Iterator[Sequence[Place]]:
    """Of about equal size, and each small enough for one model."""
    parts = math.ceil(len(places) / MOST_RATINGS)
    return (places[first::parts] for first in range(parts))


def exchanges_at(examples: Sequence[Example], places: Sequence[Place]) -> list[Exchange]:
    return [Exchange.of(examples[e].prompt, examples[e].completions[c].text) for e, c in places]


class Wordings:
    """Some exchanges as tf-idf vectors, with which others can be compared."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._readers = [TfidfVectorizer(analyzer=it, binary=True) for it in (_answer, _prompt)]
        self._vectors = [reader.fit_transform(exchanges) for reader in self._readers]
        self.among = Similarities(*((one @ one.T).toarray() for one in self._vectors))
        self.terms = self._vectors[0].astype(bool).astype(int)
        """[answers, words and word pairs], sparse: 1 where the answer has it."""

    def compare(self, others: Sequence[Exchange]) -> Similarities:
        pairs = zip(self._readers, self._vectors, strict=True)
        return Similarities(*((it.transform(others) @ own.T).toarray() for it, own in pairs))

    def novelty(self, others: Sequence[Exchange]) -> np.ndarray:
        """The share of each answer's words and word pairs that no rated answer has."""
        known = self._readers[0].vocabulary_
        terms = (set(_answer(one)) for one in others)
        return np.array([sum(term not in known for term in own) / len(own) for own in terms])

    def own_novelty(self) -> np.ndarray:
        """The same for each rated answer, against all the others."""
        is_alone = np.ravel(self.terms.sum(axis=0)) == 1
        return (self.terms @ is_alone) / np.ravel(self.terms.sum(axis=1))


class RatingModel:
    """Answers to one prompt share a fold, so that a row's copy cannot predict it."""

    def __init__(self, exchanges: Sequence[Exchange], ratings: Sequence[float]) -> None:
        self.exchanges, self.ratings = exchanges, np.array(ratings, dtype=float)
        self.wordings = Wordings(exchanges)
        self.prompt_ids = np.unique([one.prompt for one in exchanges], return_inverse=True)[1]
        self._centred = self.ratings - self.ratings.mean()
        fits = {weight: self._fit(weight) for weight in _PROMPT_WEIGHTS}
        self._prompt_weight = min(fits, key=lambda it: np.var(fits[it][1] - self._centred))
        self._weights, self.out_of_fold = fits[self._prompt_weight]
        """Each answer's score from the other folds' ratings, where 0 is the mean rating."""

    def scores(self, others: Similarities) -> np.ndarray:
        return others.kernel(self._prompt_weight) @ self._weights

    def predicts(self, beyond_length: bool = False) -> bool:
        """Whether scores follow ratings by more than chance, or than length, could explain."""
        groups = self.by_length() if beyond_length else np.zeros(len(self.ratings), dtype=int)
        sizes = np.maximum(np.bincount(groups), 1)
        scores, ratings = (
            values - (np.bincount(groups, values) / sizes)[groups]
            for values in (self.out_of_fold, self.ratings)
        )
        by_prompt = np.bincount(self.prompt_ids, scores * ratings).round(12)
        return bool(by_prompt.sum() > SURE * math.sqrt(by_prompt @ by_prompt))

    def _fit(self, prompt_weight: float) -> tuple[np.ndarray, np.ndarray]:
        """The weights, and the out-of-fold scores. One inverse gives every fold's residuals."""
        kernel = self.wordings.among.kernel(prompt_weight)
        inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(kernel)))
        weights, scores = inverse @ self._centred, self._centred.copy()
        order = np.random.default_rng(0).permutation(self.prompt_ids.max() + 1)
        folds = order[self.prompt_ids] % _FOLDS
        for own in (folds == fold for fold in np.unique(folds)):
            scores[own] -= np.linalg.solve(inverse[np.ix_(own, own)], weights[own])
        return weights, scores

    def by_length(self) -> np.ndarray:
        """Groups of answers within which length says little more about the rating."""
        from sklearn.tree import DecisionTreeRegressor

        lengths = [(len(one.answer), len(one.answer.split())) for one in self.exchanges]
        tree = DecisionTreeRegressor(max_leaf_nodes=6, min_samples_leaf=5, random_state=0)
        return tree.fit(lengths, self.ratings).apply(lengths)


def _prompt(one: Exchange) -> list[str]:
    return _WORD.findall(one.prompt[-_CHARACTERS:].casefold()) or [""]


def _answer(one: Exchange) -> list[str]:
    """Long words that are copied from the prompt, such as names, all count as one word."""
    copied = {word for word in _prompt(one) if len(word) > 3}
    written = _WORD.findall(one.answer[:_CHARACTERS].casefold())
    words = ["", *("<copied>" if word in copied else word for word in written), ""]
    return [" ".join(words[at : at + n]) for n in (1, 2) for at in range(len(words) - n + 1)]
