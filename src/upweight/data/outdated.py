"""Leaving out the ratings that newer ones contradict, as after a price has changed.

A rating goes if its answer was rated again the other way, if its wording is now rated the other
way, or if another answer has replaced it. The last two apply a G-test to each word and word pair,
before and after each candidate date. Large logs are compared in parts, so a fact must recur
within one part to be found.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, takewhile

import numpy as np

from upweight.data.dates import order_of
from upweight.data.rating_model import NEAR_COSINE, Wordings, exchanges_at, in_parts, rated_places
from upweight.data.records import Example, Place
from upweight.runtime.progress import progress
from upweight.runtime.terminal import counted

_PERIODS = 16
_SURE = 12.0
"""Twice the log of a likelihood ratio. Four dislikes in a row reach it, after 21 likes in 25."""
_FEWEST = 3
_SAME_QUESTIONS = 0.7
"""How near the newer prompts are to the older, as a share of how near those are to each other."""

log = logging.getLogger(__name__)


def without_outdated(examples: Sequence[Example], date_column: str | None) -> list[Example]:
    """The same prompts, less each answer whose rating no longer holds."""
    if date_column in (None, "none") or not (places := rated_places(examples)):
        return list(examples)
    every = [(e, c) for e, one in enumerate(examples) for c in range(len(one.completions))]
    order = order_of([examples[e].completions[c] for e, c in every], str(date_column))
    times = dict(zip(every, order.tolist(), strict=True))
    outdated = set(_rated_again(examples, places, times))
    with progress("Comparing old ratings with new", len(places)) as advance:
        for part in in_parts(places):
            liked = np.array([examples[e].completions[c].is_good for e, c in part])
            wordings, dates = Wordings(exchanges_at(examples, part)), [times[at] for at in part]
            outdated.update(compress(part, _before_a_change(wordings, liked, np.array(dates))))
            advance(len(part))
    if outdated:
        count = counted(len(outdated), "rating")
        log.info("Left out %s that newer ones contradict, going by %r.", count, date_column)
    found = list(examples)
    for e in {e for e, _ in outdated}:
        kept = [one for c, one in enumerate(examples[e].completions) if (e, c) not in outdated]
        found[e] = replace(examples[e], completions=kept)
    return found


def _rated_again(
    examples: Sequence[Example], places: Sequence[Place], times: Mapping[Place, int]
) -> Iterator[Place]:
    """Ratings of one answer to one prompt, once at least as many later ones all disagree."""
    copies = defaultdict(list)
    for e, c in sorted(places, key=times.__getitem__, reverse=True):
        copies[e, examples[e].completions[c].text].append((e, c))
    for own in copies.values():
        liked = [examples[e].completions[c].is_good for e, c in own]
        newer = len([*takewhile(liked[0].__eq__, liked)])
        if len(own) > newer >= len(own) / 2 and times[own[newer]] < times[own[newer - 1]]:
            yield from own[newer:]


def _before_a_change(wordings: Wordings, liked: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Whether each answer has a term, such as a price, that fared otherwise from some date on."""
    terms, found = wordings.terms.tocsc(), np.zeros(len(liked), dtype=bool)
    for end in np.unique(np.quantile(times, np.arange(1, _PERIODS) / _PERIODS, method="lower")):
        sides = older, newer = times <= end, times > end
        uses = np.array([side @ terms for side in sides])
        likes = np.array([(side & liked) @ terms for side in sides])
        all_likes = np.array([[(side & liked).sum()] for side in sides])
        for rated, hits in ((liked, likes), (~liked, uses - likes)):
            has_turned = terms @ (_fell(hits, uses) & (3 * hits[0] >= 2 * uses[0])) > 0
            for row in np.flatnonzero(has_turned & older & rated & ~found).tolist():
                found[row] = _is_overruled(wordings, row, rated, newer)
        for term in np.flatnonzero(_fell(likes, all_likes)):
            has = terms[:, [term]].toarray().ravel() > 0
            found |= _replaced(wordings, liked, has & older, newer & ~has)
    return found


def _fell(hits: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Whether each term's share of hits fell to a third, beyond chance. Older counts come first."""
    apart = _log_likelihood(hits, among).sum(axis=0)
    is_sure = 2 * (apart - _log_likelihood(hits.sum(axis=0), among.sum(axis=0))) >= _SURE
    return is_sure & (3 * hits[1] * among[0] <= hits[0] * among[1])


def _is_overruled(wordings: Wordings, row: int, agree: np.ndarray, newer: np.ndarray) -> bool:
    """Whether the same words, for like questions, are now mostly rated the other way.

    A term alone may also turn because a bad week wrote it into wrong answers.
    """
    own = wordings.terms[[row]].toarray().ravel()
    same, prompts = wordings.terms @ own == own.sum(), wordings.among.prompts[row]
    peers = np.sort(prompts[same & agree & ~newer])[-1 - _FEWEST : -1]  # The last is the row's own.
    later = agree[same & newer & (prompts >= _SAME_QUESTIONS * (peers.mean() if len(peers) else 1))]
    return len(later) >= _FEWEST and 3 * later.sum() <= len(later)


def _replaced(
    wordings: Wordings, liked: np.ndarray, old: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """Those of `old` whose questions now get another answer, which is well rated.

    Otherwise the answers only got worse, or people began to ask about something else.
    """
    is_near, prompts = wordings.among.answers >= NEAR_COSINE, wordings.among.prompts
    good, new = old & liked, new & is_near[:, old & liked].any(axis=1)
    likes, uses = (new & liked) @ wordings.terms, new @ wordings.terms
    is_fresh = 3 * (good @ wordings.terms) <= good.sum()
    is_usual = 2 * likes >= max((new & liked).sum(), 2 * _FEWEST)
    heirs = new & liked & (wordings.terms @ (is_fresh & is_usual & (3 * likes >= 2 * uses)) > 0)
    if good.sum() < _FEWEST or not heirs.any():
        return np.zeros_like(old)
    within = np.sort(prompts[np.ix_(good, good)])[:, -2].mean()
    are_same = prompts[np.ix_(heirs, good)].max(axis=1).mean() >= _SAME_QUESTIONS * within
    return old & are_same & is_near[:, heirs].any(axis=1)


def _log_likelihood(hits: np.ndarray, count: np.ndarray) -> np.ndarray:
    """At their own share of hits."""
    from scipy.special import xlogy

    return xlogy(hits, hits) + xlogy(count - hits, count - hits) - xlogy(count, count)
