"""Statistics of lowercased, whitespace-separated words."""

from collections import Counter, defaultdict
from collections.abc import Iterable


def ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    words = text.lower().split()
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]


def distinct(texts: Iterable[str], n: int) -> float | None:
    """Unique n-grams over all n-grams, across the texts. None if there are none."""
    grams = [gram for text in texts for gram in ngrams(text, n)]
    return len(set(grams)) / len(grams) if grams else None


def repetition(text: str) -> float:
    """The share of a text's word pairs that occurred earlier in it."""
    unique = distinct([text], 2)
    return 0.0 if unique is None else 1 - unique


def repeats(text: str) -> Counter[str]:
    """How often each word occurs after its first time."""
    counts = Counter(text.lower().split())
    return counts - Counter(counts.keys())


def fragments(text: str, source: str) -> list[int]:
    """The lengths of the runs copied from `source`, taking the longest from left to right."""
    words, source_words = text.lower().split(), source.lower().split()
    places = defaultdict(list)
    for place, word in enumerate(source_words):
        places[word].append(place)

    lengths, start = [], 0
    while start < len(words):
        runs = (_shared_run(words[start:], source_words[p:]) for p in places[words[start]])
        if longest := max(runs, default=0):
            lengths.append(longest)
        start += max(longest, 1)
    return lengths


def extractiveness(text: str, source: str) -> tuple[float, float]:
    """Coverage Σ|f|/n and density Σ|f|²/n, for fragments f of a text of n words."""
    lengths, count = fragments(text, source), max(len(text.split()), 1)
    return sum(lengths) / count, sum(length**2 for length in lengths) / count


def _shared_run(left: list[str], right: list[str]) -> int:
    mismatches = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(mismatches, min(len(left), len(right)))
