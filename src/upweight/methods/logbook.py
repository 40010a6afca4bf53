"""A run's logs, by split: tokenized once, and put on one scale as rounds add to them."""

import logging
from collections.abc import Callable, Sequence

from upweight.data.records import Example, Group
from upweight.data.tokenizing.codec import TextCodec
from upweight.data.tokenizing.compact import joined
from upweight.methods.base import Job
from upweight.methods.logs import LoggedAnswer, all_rewards, is_scored, logged_answers, with_rewards
from upweight.methods.scaling import Scaling, fit_scaling, widened

Tokenize = Callable[[Sequence[Example], bool], Sequence[Group]]

log = logging.getLogger(__name__)


class Logbook:
    def __init__(self, job: Job, codec: TextCodec, tokenize: Tokenize) -> None:
        self._job, self._codec = job, codec
        self._examples = _logs_of(job)
        self.scaling: Scaling | None = None
        """None where answers are not weighed, or none has been scored yet."""
        if job.settings.weighs_by != "one":
            self._examples = {k: with_rewards(part, job) for k, part in self._examples.items()}
            if self._examples["train"]:
                self.scaling = fit_scaling(self._examples["train"], job)
                log.info(self.scaling.logged.describe())
        self._groups = {k: tokenize(part, k == "train") for k, part in self._examples.items()}
        self.answers = self._logged()
        count = sum(len(example.completions) for example in self._examples["train"])
        if unscored := count - len(self.answers["train"]):
            log.warning("Left out %d answers that have no reward.", unscored)

    def include(self, sampled: Sequence[Example], groups: Sequence[Group]) -> None:
        """Have the training answers end with these: all that have been sampled so far."""
        self.scaling = widened(self.scaling, all_rewards(sampled), self._job)
        self.answers = self._logged()
        fresh = logged_answers(sampled, groups, self.scaling.live, self._codec)
        self.answers["train"] = joined(self.answers["train"], fresh)

    def _logged(self) -> dict[str, Sequence[LoggedAnswer]]:
        scale = self.scaling.logged if self.scaling else None
        return {
            split: logged_answers(examples, self._groups[split], scale, self._codec)
            for split, examples in self._examples.items()
        }


def _logs_of(job: Job) -> dict[str, Sequence[Example]]:
    splits = job.splits
    if not job.settings.rounds:
        return {"train": splits.train, "val": splits.val, "test": splits.test}
    # Answers without scores may be the right ones that the reward compares with.
    return {"train": splits.train if is_scored(splits) else [], "val": [], "test": []}
