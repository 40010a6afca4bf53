"""The weighted sum of several rewards."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from upweight.data.records import Answer
from upweight.data.sentences import sentence_spans
from upweight.rewards.base import Bounds, Cause, Failure, Score, SentenceScore, finite
from upweight.rewards.failures import FailureLog
from upweight.rewards.outcomes import Component, Outcome, Scored
from upweight.rewards.rivals import add_leads, set_win_rates
from upweight.rewards.worst import Ranges, with_worst
from upweight.runtime import processes
from upweight.runtime.cache import digest
from upweight.settings.rewards import RewardSpec


class Rewards:
    """Scores answers with several rewards, and sums them by weight."""

    def __init__(self, components: Sequence[Component], max_failures: float = 1.0) -> None:
        self._components = components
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
        self._seen: Ranges = {}
        self._log = FailureLog(self.trained, max_failures)

    @property
    def bounds(self) -> Bounds | None:
        """The total's range, if every trained reward has one."""
        trained = [one for one in self._components if one.spec.train]
        ends = [sorted(one.spec.weight * end for end in one.reward.bounds or ()) for one in trained]
        if not (ends and all(ends)):
            return None
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    @property
    def weights(self) -> Mapping[str, float]:
        """Of the trained rewards."""
        return self._weights

    @property
    def is_win_rate(self) -> bool:
        return [(c.spec.rank, c.spec.weight) for c in self._components if c.spec.train] == [
            (True, 1)
        ]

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
        seen = dict(self._seen)  # A copy, since a rollout may be scored meanwhile.
        return [self.calls, self.failures, self.truncated, self.truncated_rewarded, seen]

    def load_state(self, state: Sequence[Any]) -> None:
        self.calls, self.failures, self.truncated, self.truncated_rewarded, self._seen = state

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        """Where a reward failed, its score is None."""
        if not answers:
            return []
        columns = {c.name: c.outcomes(answers) for c in self._components}
        rows = [{name: columns[name][i] for name in columns} for i in range(len(answers))]
        scores = list(map(self._combine, rows, answers))
        self.calls += len(answers)
        self._count_failures(rows)
        cut = [s.total or 0 for s, answer in zip(scores, answers, strict=True) if answer.truncated]
        self.truncated += len(cut)
        self.truncated_rewarded += sum(total > 0 for total in cut)
        self._log.add_answers([score.cause for score in scores])
        return scores

    def counted(
        self, scores: Sequence[Score], afresh: bool = False, for_training: bool = False
    ) -> list[Score]:
        """With the worst score for each failure that its answer caused.

        `afresh` takes the worst from these scores alone, and not from the whole run's.
        """
        seen = {} if afresh else self._seen
        return with_worst(scores, seen, self._components, self.bounds, for_training)

    def with_leads(
        self,
        scores: Sequence[Score],
        answers: Sequence[Answer],
        start: Callable[[], Sequence[Answer]],
    ) -> list[Score]:
        """Where a reward compares answers, add each one's lead on the starting model's answer."""
        scores = list(scores)
        for one in self._components:
            if one.spec.train and one.reward.may_compare and not one.reward.reads_environments:
                add_leads(one, scores, answers, start)
        return scores

    def with_win_rates(
        self,
        scores: Sequence[Score],
        answers: Sequence[Answer],
        start: Callable[[], Sequence[Answer]],
    ) -> list[Score]:
        """Where a judge ranks answers, its score becomes a win rate against the starting model."""
        scores = list(scores)
        for one in self._components:
            if one.spec.rank:
                set_win_rates(one, scores, answers, start())
        return scores

    def require_healthy(self, excused: int = 0) -> None:
        """Raise `RewardFailure` if too many of the latest answers could not be scored."""
        self._log.require_healthy(excused)

    def _combine(self, row: dict[str, Outcome], answer: Answer) -> Score:
        scored = {name: one for name, one in row.items() if isinstance(one, Scored)}
        components = {name: scored[name].value if name in scored else None for name in row}
        # A reward that does not apply has no term. One that failed has the term None.
        terms = {name: components[name] for name in self.trained if row[name] is not None}
        per_token = [
            [self._weights[name] * reward for reward in one.by_token]
            for name, one in scored.items()
            if name in terms and one.by_token
        ]
        total, by_token = self._total(terms), tuple(map(sum, zip(*per_token, strict=True)))
        failures = {name: one.cause for name, one in row.items() if isinstance(one, Failure)}
        cause = self._cause(failures) if self.trained and total is None else None
        split = {name: one.by_sentence for name, one in scored.items() if one.by_sentence}
        if not split:
            return Score(total, components, by_token, failures=failures, cause=cause)
        sentences = [
            self._sentence(span, {name: scores[index] for name, scores in split.items()}, terms)
            for index, span in enumerate(sentence_spans(answer.text) or [(0, 0)])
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
        unscored = Failure("does not apply, and no other reward does", "prompt")
        for row, failures in zip(rows, failed, strict=True):
            if self.trained and all(row[name] is None for name in self.trained):
                failures[self.trained[0]] = unscored
        self.failures += sum(map(bool, failed))
        for name in self.names:
            if own := [failures[name] for failures in failed if name in failures]:
                self._log.add(name, own)


def by_unique_name(specs: Sequence[RewardSpec]) -> dict[str, RewardSpec]:
    """A name that is taken gets _2, _3 and so on."""
    named: dict[str, RewardSpec] = {}
    for spec in specs:
        name, count = spec.name, 1
        while name in named:
            count += 1
            name = f"{spec.name}_{count}"
        named[name] = spec
    return named
