"""Rewards computed from the answer's text alone."""

import re
from collections.abc import Sequence
from pathlib import Path

from upweight.data.reading.dataset import stream
from upweight.data.records import Answer
from upweight.errors import UserError
from upweight.rewards.base import UNIT, Reward
from upweight.rewards.texts import bare_answer
from upweight.runtime.cache import digest
from upweight.runtime.text import read_text
from upweight.settings.data import ReadSettings
from upweight.settings.rewards import RewardSpec


def regex_reward(spec: RewardSpec) -> Reward:
    pattern = re.compile(str(spec.pattern))
    return Reward(
        lambda answers: [bool(pattern.search(bare_answer(a.text))) for a in answers], UNIT
    )


def length_reward(spec: RewardSpec) -> Reward:
    """The count, or with a target, 1 there and falling to 0 at none and at twice as many."""

    def score(answer: Answer) -> float:
        text = bare_answer(answer.text)
        count = len(text.split() if spec.unit == "words" else text)
        return max(0.0, 1 - abs(count - spec.target) / spec.target) if spec.target else count

    return Reward(lambda answers: [score(a) for a in answers], UNIT if spec.target else None)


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
