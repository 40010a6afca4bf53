"""The weighted sum of several rewards, with an account of their failures."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from upweight.data.records import Answer, Sentence
from upweight.data.sentences import sentence_spans
from upweight.errors import UserError
from upweight.rewards.base import Bounds, Cause, Failure, finite
from upweight.rewards.catalog import build, check_rewards, loads_model, with_logits
from upweight.rewards.outcomes import Component, Outcome, Scored
from upweight.rewards.rivals import leads
from upweight.rewards.worst import Worst
from upweight.runtime import processes
from upweight.runtime.cache import Cache, digest
from upweight.settings.rewards import RewardSettings, RewardSpec
from upweight.trainer_state import TrainerState

logger = logging.getLogger(__name__)

RECENT_ANSWERS = 200
_TOTAL, _RETURN = ",total", ",return"
"""Beside the rewards' names. The return is the total with each sentence's credit in it."""


class RewardFailure(UserError):
    """Too many answers could not be scored."""


@dataclass(frozen=True, slots=True)
class SentenceScore:
    """What the rewards gave one sentence of an answer."""

    start: int
    end: int
    """Equal to `start` for an answer that has no sentence."""
    components: dict[str, float]
    """The score of each reward that scores sentences, unweighted."""
    credit: float
    """Score minus neutral, as a weighted sum of the trained ones."""
    reward: float | None
    """The answer's total if all its sentences scored like this one. None if none is trained."""


@dataclass(frozen=True, slots=True)
class Score:
    """What the rewards gave one answer."""

    total: float | None
    """The weighted sum of the trained rewards that apply. None if one failed, or none applies."""
    components: dict[str, float | None]
    """Every reward's own score, unweighted. For one that scores sentences, their mean."""
    by_token: Sequence[float] = ()
    """The part of the total that trained rewards gave to single tokens, if any did."""
    sentences: Sequence[SentenceScore] = ()
    sentence_part: float = 0.0
    """The part of the total from sentence rewards. Online, each sentence's credit replaces it."""
    failures: dict[str, Cause] = field(default_factory=dict)
    """Why each reward that failed did so."""
    cause: Cause | None = None
    """Why the trained rewards gave no total. It stays when `counted` puts in the worst one."""

    @property
    def had_outage(self) -> bool:
        """Whether scoring it again may give what is missing."""
        return "outage" in self.failures.values()

    @property
    def sentence_rewards(self) -> list[Sentence]:
        """What a log keeps of the sentences. The mean of their rewards is the total."""
        return [
            Sentence(one.start, one.end, one.reward)
            for one in self.sentences
            if one.reward is not None and one.start < one.end
        ]


class Rewards:
    """Scores answers with several rewards, sums them by weight, and counts their failures."""

    def __init__(self, components: Sequence[Component], max_failures: float = 1.0) -> None:
        self._components, self._max_failures = components, max_failures
        self._weights = {c.name: c.spec.weight for c in components if c.spec.train}
        self._neutrals = {c.name: c.spec.neutral for c in components}
        self.names = [component.name for component in components]
        self.trained = list(self._weights)
        self.calls = 0
        """Answers given to `score`."""
        self.failures = 0
        """Answers on which a reward failed, or to which no trained reward applies."""
        self.truncated = 0
        """Answers that were cut off at the token limit."""
        self.truncated_rewarded = 0
        """Those of them whose total was above 0."""
        self.failures_by_name: Counter[str] = Counter()
        self._recent: list[Cause | None] = []
        self._has_scored = False
        self._worst = Worst()
        self._reasons: dict[str, str] = {}
        self._last_reason = ""

    @property
    def bounds(self) -> Bounds | None:
        """The total's range, if every trained reward has one."""
        low = high = 0.0
        for one in self._components:
            if one.spec.train:
                if one.reward.bounds is None:
                    return None
                ends = [one.spec.weight * end for end in one.reward.bounds]
                low, high = low + min(ends), high + max(ends)
        return (low, high) if self.trained else None

    @property
    def fingerprint(self) -> str:
        """A key for everything that the scores depend on."""
        return digest([(c.spec.model_dump(), c.reward.fingerprint) for c in self._components])

    def usage(self) -> dict[str, dict[str, int]]:
        """What each reward that counts it has spent so far, such as calls and tokens."""
        totals: dict[str, Counter[str]] = {}
        for own in processes.gather({c.name: dict(c.reward.usage()) for c in self._components}):
            for name, spent in own.items():
                totals.setdefault(name, Counter()).update(spent)
        return {name: dict(spent) for name, spent in totals.items() if spent}

    def state(self) -> list[Any]:
        """The counts to checkpoint. Recent failures are dropped: the reward may be mended since."""
        seen = dict(self._worst.seen)  # A copy, since a rollout may be scored meanwhile.
        return [self.calls, self.failures, self.truncated, self.truncated_rewarded, seen]

    def load_state(self, state: Sequence[Any]) -> None:
        """Older checkpoints have only the first two or four entries."""
        whole: list[Any] = [*state, *(0, 0, 0, 0, {})[len(state) :]]
        self.calls, self.failures, self.truncated, self.truncated_rewarded, self._worst.seen = whole

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """What the rewards gave, and nothing where they failed."""
        if not answers:
            return []
        columns = {c.name: _outcomes(c, answers) for c in self._components}
        rows = [{name: columns[name][i] for name in columns} for i in range(len(answers))]
        scores = list(map(self._combine, rows, answers))
        self.calls += len(answers)
        self._count_failures(rows)
        cut = [s.total or 0 for s, answer in zip(scores, answers, strict=True) if answer.truncated]
        self.truncated += len(cut)
        self.truncated_rewarded += sum(total > 0 for total in cut)
        self._recent += [score.cause for score in scores]
        self._has_scored |= None in self._recent
        del self._recent[: -max(RECENT_ANSWERS, len(answers))]
        return scores

    def counted(
        self, scores: Sequence[Score], afresh: bool = False, for_training: bool = False
    ) -> list[Score]:
        """With the worst score for each failure that its answer caused.

        That is the bad end of the reward's range, or else of all the scores counted so far.
        `afresh` goes by these scores alone, as a verdict does.
        """
        worst = Worst() if afresh else self._worst
        for score in scores:
            for name, value in {**score.components, _TOTAL: score.total}.items():
                worst.note(name, value)
            if score.total is not None:
                credit = sum(sentence.credit for sentence in score.sentences)
                worst.note(_RETURN, score.total - score.sentence_part + credit)
        total, lowest_return = worst.of(_TOTAL, self.bounds), worst.of(_RETURN, None)
        if for_training and not self.bounds and worst.seen.get(_TOTAL) == [0, 0]:
            total = -1.0  # Zero may be the best score, and a tie would discourage nothing.
        own = {
            c.name: worst.of(c.name, c.reward.bounds, c.spec.weight < 0) for c in self._components
        }

        def count(score: Score) -> Score:
            caused = {name: own[name] for name, why in score.failures.items() if why == "answer"}
            score = replace(score, components=score.components | caused)
            if score.cause != "answer" or total is None or lowest_return is None:
                return score
            # Poor sentences earn less than nothing online, and a failure must not beat them.
            part = max(total - lowest_return, 0.0)
            return replace(score, total=total, by_token=(), sentences=(), sentence_part=part)

        return [count(score) if score.failures else score for score in scores]

    def with_leads(
        self,
        scores: Sequence[Score],
        answers: Sequence[Answer],
        start: Callable[[], Sequence[Answer]],
    ) -> list[Score]:
        """Where a reward compares answers, add each one's lead on the starting model's answer."""
        scores = list(scores)
        for one in self._components:
            if not (one.spec.train and one.reward.may_compare) or one.reward.reads_environments:
                continue
            values = [score.components[one.name] for score in scores]
            for at, lead in enumerate(leads(partial(_values, one), answers, values, start)):
                if lead and (value := values[at]) is not None:
                    own = scores[at].components | {one.name: value + lead}
                    total = scores[at].total
                    total = None if total is None else total + one.spec.weight * lead
                    scores[at] = replace(scores[at], total=total, components=own)
        return scores

    def require_healthy(self, excused: int = 0) -> None:
        """Raise if a trained reward failed on too large a share of the latest answers.

        `excused` failures are forgotten. They tell of a model under test, and not of the reward.
        """
        for _ in range(min(excused, self._recent.count("answer"))):
            self._recent.remove("answer")
        # Prompts that no reward can score are no fault of it, unless it never gets another kind.
        causes: list[Cause | None] = [one for one in self._recent if one != "prompt"]
        if not (causes or self._has_scored) and len(self._recent) >= RECENT_ANSWERS:
            causes = self._recent
        failed, recent = sum(map(bool, causes)), len(causes)
        if failed > self._max_failures * recent:
            raise RewardFailure(
                f"{failed} of the last {recent} answers could not be scored, more than the "
                f"{self._max_failures:.0%} allowed. Last failure: {self._last_reason}. "
                "Mend the reward, or raise --max-reward-failures."
            )

    def _combine(self, row: dict[str, Outcome], answer: Answer) -> Score:
        scored = {name: one for name, one in row.items() if isinstance(one, Scored)}
        components = {name: scored[name].value if name in scored else None for name in row}
        # A reward that does not apply has no term. One that failed has the term None.
        terms = {name: components[name] for name in self.trained if row[name] is not None}
        placed = [
            [self._weights[name] * reward for reward in one.by_token]
            for name, one in scored.items()
            if name in terms and one.by_token
        ]
        total, by_token = self._total(terms), tuple(map(sum, zip(*placed, strict=True)))
        failures = {name: one.cause for name, one in row.items() if isinstance(one, Failure)}
        cause = self._cause(failures) if self.trained and total is None else None
        split = {name: one.by_sentence for name, one in scored.items() if one.by_sentence}
        if not split:
            return Score(total, components, by_token, failures=failures, cause=cause)
        sentences = [
            self._sentence(span, {name: scores[place] for name, scores in split.items()}, terms)
            for place, span in enumerate(sentence_spans(answer.text) or [(0, 0)])
        ]
        part = self._total({name: term for name, term in terms.items() if name in split})
        return Score(total, components, by_token, sentences, part or 0.0, failures, cause)

    def _cause(self, failures: dict[str, Cause]) -> Cause:
        causes = {failures.get(name) for name in self.trained}
        return "answer" if "answer" in causes else "outage" if "outage" in causes else "prompt"

    def _sentence(
        self, span: tuple[int, int], scores: dict[str, float], terms: dict[str, float | None]
    ) -> SentenceScore:
        trained = {name: score for name, score in scores.items() if name in terms}
        credit = sum(
            self._weights[name] * (score - self._neutrals[name]) for name, score in trained.items()
        )
        reward = self._total({**terms, **trained}) if trained else None
        return SentenceScore(*span, scores, credit, reward)

    def _total(self, terms: dict[str, float | None]) -> float | None:
        total = 0.0
        for name, value in terms.items():
            if value is None:
                return None
            total += self._weights[name] * value
        return finite(total) if terms else None

    def _count_failures(self, rows: Sequence[dict[str, Outcome]]) -> None:
        failed = [{n: one for n, one in row.items() if isinstance(one, Failure)} for row in rows]
        for row, failures in zip(rows, failed, strict=True):
            if self.trained and all(row[name] is None for name in self.trained):
                failures[self.trained[0]] = Failure(
                    "does not apply, and no other reward does", "prompt"
                )
        self.failures += sum(map(bool, failed))
        for name in self.names:
            if reasons := [failures[name].reason for failures in failed if name in failures]:
                self._record(name, reasons)

    def _record(self, name: str, reasons: list[str]) -> None:
        before = self.failures_by_name[name]
        self.failures_by_name[name] = count = before + len(reasons)
        reason = reasons[-1]
        # A reason that keeps recurring is repeated only as its count doubles.
        if reason != self._reasons.get(name) or count.bit_length() > before.bit_length():
            logger.warning("Reward %s %s. Failures so far: %d.", name, reason, count)
        self._reasons[name] = reason
        if name in self.trained:
            self._last_reason = f"{name} {reason}"


def _values(component: Component, answers: Sequence[Answer]) -> list[float | None]:
    return [one.value if isinstance(one, Scored) else None for one in _outcomes(component, answers)]


def _outcomes(component: Component, answers: Sequence[Answer]) -> list[Outcome]:
    """An episode whose environment failed is shown to no reward."""
    failures = list(map(_failed_episode, answers))
    sound = [answer for answer, failure in zip(answers, failures, strict=True) if not failure]
    scored = iter(_score_in_processes(component, sound) if sound else ())
    return [failure or next(scored) for failure in failures]


def _failed_episode(answer: Answer) -> Failure | None:
    if not (answer.episode and (error := answer.episode["error"])):
        return None
    cause: Cause = "answer" if answer.episode.get("caused_error") else "outage"
    return Failure(f"got no episode: {error}", cause)


def _score_in_processes(component: Component, answers: Sequence[Answer]) -> list[Outcome]:
    """One process gets all of a prompt's answers, since a function may compare them."""
    # Environments live in the first process.
    if component.reward.central or (component.spec.kind == "function" and answers[0].episode):
        return processes.on_first(lambda: component.outcomes(answers))
    return processes.spread(
        answers,
        lambda own: component.outcomes(own) if own else [],
        key=lambda answer: repr(answer.prompt),
        cost=lambda group: sum(len(str(one.prompt)) + len(one.text) for one in group),
    )


def load_rewards(
    specs: Sequence[RewardSpec],
    *,
    corpus: Sequence[str] = (),
    cache: Cache,
    device: str = "auto",
    settings: RewardSettings | None = None,
    max_failures: float = 1.0,
    trainer_state: TrainerState | None = None,
) -> Rewards:
    """Load the rewards. `corpus` holds the training answers, on which tfidf is fitted."""
    check_rewards(specs)
    # A run has settled this already, and keeps it in its settings.
    named = by_unique_name(specs if trainer_state else with_logits(specs))
    # Models come last, so that a mistake in another reward shows at once.
    order = sorted(named, key=lambda name: loads_model(named[name]))
    built = {
        name: build(named[name], corpus, cache, device, settings, trainer_state) for name in order
    }
    return Rewards(
        [Component(name, spec, built[name]) for name, spec in named.items()], max_failures
    )


def by_unique_name(specs: Sequence[RewardSpec]) -> dict[str, RewardSpec]:
    named: dict[str, RewardSpec] = {}
    for spec in specs:
        name, count = spec.name, 1
        while name in named:
            count += 1
            name = f"{spec.name}_{count}"
        named[name] = spec
    return named
