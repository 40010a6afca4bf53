"""Rewards that need no model and no right answer: regex, length, environment and tfidf."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from upweight.data.reading.dataset import stream
from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import UNIT, Failure, Reward
from upweight.rewards.texts import bare_answer
from upweight.runtime.cache import digest
from upweight.runtime.text import read_text
from upweight.settings.data import ReadSettings
from upweight.settings.rewards import RewardSpec


def reward(spec: RewardSpec) -> Reward:
    score = {"regex": _regex, "length": _length, "environment": _environment}[spec.kind]
    bounds = UNIT if spec.pattern or spec.target else None
    return Reward(lambda answers: [score(answer, spec) for answer in answers], bounds)


def _regex(answer: Answer, spec: RewardSpec) -> bool:
    return bool(re.search(str(spec.pattern), bare_answer(answer.text)))


def _length(answer: Answer, spec: RewardSpec) -> float:
    """The count, or with a target, 1 there and falling to 0 at none and at twice as many."""
    text = bare_answer(answer.text)
    count = len(text.split() if spec.unit == "words" else text)
    return max(0.0, 1 - abs(count - spec.target) / spec.target) if spec.target else count


def _environment(answer: Answer, spec: RewardSpec) -> Any:
    """What the episode's environment gave it. Each turn's reward goes to its last token."""
    episode = answer.episode
    if not episode or episode["reward"] is None:
        return Failure("needs an episode that an --environment has scored", "prompt")
    if not (episode["turn_rewards"] and answer.token_ids):
        return episode["reward"]
    tokens = [0.0] * len(answer.token_ids)
    for end, earned in zip(answer.turn_ends, episode["turn_rewards"], strict=True):
        tokens[end - 1] = earned
    return {"tokens": tokens}


def tfidf_reward(spec: RewardSpec, training_answers: Sequence[str]) -> Reward:
    """The mean nonzero entry of the answer's unit-length TF-IDF vector."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    corpus = _read_corpus(spec.corpus) if spec.corpus else training_answers
    try:
        vectorizer = TfidfVectorizer().fit(bare_answer(text) for text in corpus)
    except ValueError:
        raise UserError(
            f"tfidf found no words to fit on in {spec.corpus or 'the training answers'}. "
            "Name a file of answers: tfidf,corpus=FILE"
        ) from None

    def score(answers: Sequence[Answer]) -> list[float]:
        vectors = vectorizer.transform(bare_answer(answer.text) for answer in answers)
        # As published: with m terms, fewer than five, the mean is scaled by m / 10.
        short = max(10, spec.min_terms)
        return [row.sum() / (short if row.nnz < spec.min_terms else row.nnz) for row in vectors]

    fitted = digest(vectorizer.get_feature_names_out().tolist(), vectorizer.idf_.tolist())
    return Reward(score, UNIT, fitted)


def _read_corpus(source: str) -> list[str]:
    """A text file's lines, or the answers in any data."""
    if source.endswith(".txt"):
        lines = read_text(Path(source).expanduser()).splitlines()
        return [line for line in lines if line.strip()]
    records = stream(source, ReadSettings())
    return [completion.text for record in records for completion in record.example.completions]
