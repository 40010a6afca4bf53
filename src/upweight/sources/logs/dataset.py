"""A run's logs, by split: tokenized once, put on one scale, and weighed."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import islice

from upweight.data.records import Example, Group
from upweight.data.splits import Splits
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.compact import joined
from upweight.sampling.generator import Generator
from upweight.sources.logs.answers import LoggedAnswer, all_rewards, is_scored, logged_answers
from upweight.sources.logs.baseline import Baseline
from upweight.sources.logs.scaling import Scaler, Scaling
from upweight.sources.offline import tokenized
from upweight.sources.source import warn_of_unscored

log = logging.getLogger(__name__)


class LogDataset:
    """Without a `scaler` every answer weighs 1, and without a `baseline` its reward."""

    def __init__(
        self,
        codec: TextCodec,
        splits: Splits,
        scaler: Scaler | None,
        baseline: Baseline | None,
        in_rounds: bool,
    ) -> None:
        self._codec, self._scaler, self._baseline = codec, scaler, baseline
        # In rounds, unscored answers are no logs: they may be the reward's gold answers.
        logs = Splits(splits.train if is_scored(splits) else []) if in_rounds else splits
        self._examples = logs.by_name
        self._scaling: Scaling | None = None
        if scaler:
            self._examples = {k: scaler.with_rewards(part) for k, part in self._examples.items()}
            if self._examples["train"]:
                self._scaling = scaler.fit(self._examples["train"])
                log.info(self._scaling.logged.describe())
        self._scaling_of_logs = self._scaling
        self._groups = tokenized(codec, self._examples)
        self.answers = self._logged()
        warn_of_unscored(self._examples["train"], len(self.answers["train"]))

    def include(self, sampled: Sequence[Example], groups: Sequence[Group]) -> None:
        """Put all the answers sampled so far after the logged ones, on a scale that fits both."""
        assert self._scaler
        self._scaling = self._scaler.widened(self._scaling_of_logs, all_rewards(sampled))
        self.answers = self._logged()
        fresh = logged_answers(sampled, groups, self._scaling.live, self._codec)
        self.answers["train"] = joined(self.answers["train"], fresh)

    def weights(self, reference: AbstractContextManager[Generator]) -> dict[str, list[float]]:
        """Each answer's signed weight. `reference` gives the model that sets the baseline."""
        answers = self.answers
        if not (self._baseline and self._scaling):
            return {split: [row.reward for row in rows] for split, rows in answers.items()}
        with reference as model:
            held_out = [*answers["val"], *answers["test"]]
            flat = iter(self._baseline.advantages(model, answers["train"], held_out, self._scaling))
        return {split: list(islice(flat, len(rows))) for split, rows in answers.items()}

    def _logged(self) -> dict[str, Sequence[LoggedAnswer]]:
        scale = self._scaling.logged if self._scaling else None
        return {
            split: logged_answers(examples, self._groups[split], scale, self._codec)
            for split, examples in self._examples.items()
        }
