"""Sampling and scoring rollouts, with --max-staleness ahead of the updates on them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

from upweight.engine.sampler import Rollout
from upweight.runtime.background import Worker
from upweight.training.collector import Collector, ScoredRollout

Samples = list[list[Rollout]]


class RolloutPipeline:
    """Gives each numbered rollout when it is asked for, and keeps its samples until it is used."""

    def __init__(self, collector: Collector, rows: Callable[[int], Sequence[int]]) -> None:
        self._collector, self._rows = collector, rows
        self._samples: dict[int, Samples] = {}

    def scored(self, number: int, is_last: bool) -> list[ScoredRollout]:
        if number not in self._samples:
            self._collector.generator.sync_weights()
            self._sample(number)
        return self._score(number)

    def wait(self) -> None:
        """Wait until nothing runs in the background, so that the generator and rewards are free."""

    def drop_before(self, number: int) -> None:
        self._samples = {n: samples for n, samples in self._samples.items() if n >= number}

    def stored(self, number: int) -> list[list[dict[str, Any]]]:
        """A rollout's samples, if it has been sampled. A resumed run scores them."""
        return [[asdict(one) for one in group] for group in self._samples.get(number, [])]

    def restore(self, number: int, stored: Sequence[Sequence[dict[str, Any]]]) -> None:
        groups = [[Rollout(**one) for one in group] for group in stored]
        self._samples = {number: groups} if groups else {}

    def _sample(self, number: int) -> None:
        self._samples[number] = self._collector.sample(self._rows(number), number + 1)

    def _score(self, number: int) -> list[ScoredRollout]:
        return self._collector.score(self._rows(number), self._samples[number], number + 1)


class OverlappedPipeline(RolloutPipeline):
    """Starts on the next rollout before it waits for this one's scores.

    So a rollout is scored while the one before it trains and the one after it is sampled. A
    generator with its own weights also samples in the background.
    Which weights sample which rollout never depends on timing.
    """

    def __init__(self, collector: Collector, rows: Callable[[int], Sequence[int]]) -> None:
        super().__init__(collector, rows)
        self._sampler, self._scorer = Worker(), Worker()
        self._sampling: Future[None] | None = None
        self._newest = -1
        self._scores: dict[int, Future[list[ScoredRollout]]] = {}

    def scored(self, number: int, is_last: bool) -> list[ScoredRollout]:
        self._start(number)
        if not is_last:
            self._start(number + 1)
        elif not self._collector.episodes:  # In case the run is extended: it needs these weights.
            self._start_sampling(number + 1)
        return self._scores[number].result()

    def wait(self) -> None:
        self._sampler.wait()
        self._scorer.wait()

    def stored(self, number: int) -> list[list[dict[str, Any]]]:
        self._sampler.wait()
        return super().stored(number)

    def drop_before(self, number: int) -> None:
        for used in [n for n in self._scores if n < number]:
            del self._scores[used], self._samples[used]  # In place: a worker may be adding one.

    def _start_sampling(self, number: int) -> None:
        if number in self._samples or number <= self._newest:
            return
        if self._sampling:  # The generator holds one set of weights.
            self._sampling.result()
        self._collector.generator.sync_weights()
        if self._collector.generator.has_own_weights:
            self._sampling = self._sampler.submit(lambda: self._sample(number))
        else:
            self._sample(number)
        self._newest = number

    def _start(self, number: int) -> None:
        if number in self._scores:
            return
        self._start_sampling(number)
        sampling = self._sampling

        def score() -> list[ScoredRollout]:
            if sampling:
                sampling.result()
            # After a failure the run ends, and further scores would be paid for in vain.
            if earlier and (error := earlier.exception()):
                raise error
            return self._score(number)

        earlier = self._scores.get(number - 1)
        self._scores[number] = self._scorer.submit(score)
