"""Make each task's inputs, run every trial, and gather the curves."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from study import design
from study.curves import Curve
from study.design import Budget, Entry, Task
from study.inputs import write_inputs, write_prompts
from study.trials import Trial

Curves = dict[str, dict[str, Curve]]
"""By task, and then by entry."""


@dataclass(frozen=True)
class Study:
    root: Path
    sources: Mapping[str, Path]
    """The download of each task."""
    budget: Budget
    tasks: Sequence[Task]
    seeds: Sequence[int] = design.SEEDS
    only: Sequence[str] = ()
    """The entries to run. Default: all."""

    def run(self, workers: Executor) -> Curves:
        for task in self.tasks:
            write_prompts(task, self.sources[task.name], self.root / task.name)
        inputs = {
            f"{task.name}/{seed}": partial(
                write_inputs, task, self.budget, seed, self.root / task.name
            )
            for seed, task in product(self.seeds, self.tasks)
        }
        _complete(workers, inputs)
        trials = (
            Trial(self.root, self.budget, task, entry, seed)
            for seed, task in product(self.seeds, self.tasks)
            for entry in (None, *self._entries(task))
        )
        _complete(workers, {str(trial): trial.run for trial in trials})
        return {
            task.name: {
                entry.name: Curve.of(self._trials(task, entry), self._trials(task, None))
                for entry in self._entries(task)
            }
            for task in self.tasks
        }

    def _entries(self, task: Task) -> list[Entry]:
        entries = design.entries(task, self.budget)
        return [entry for entry in entries if entry.name in self.only or not self.only]

    def _trials(self, task: Task, entry: Entry | None) -> list[Trial]:
        return [Trial(self.root, self.budget, task, entry, seed) for seed in self.seeds]


def start_worker() -> None:
    """One thread each, so that results do not depend on how many workers there are."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    logging.getLogger("upweight").addHandler(logging.NullHandler())


def _complete(workers: Executor, jobs: Mapping[str, Callable[[], None]]) -> None:
    names = {workers.submit(job): name for name, job in jobs.items()}
    for number, future in enumerate(as_completed(names), start=1):
        future.result()
        print(f"[{number}/{len(names)}] {names[future]}", flush=True)
