"""From a row to its tasks, and from those to its figures."""

import math
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import inputs
from rows import BASELINE, OURS, ROWS, SHAPES, candidates, first_settings
from runner import Store, Workers
from work import Result, Task


@dataclass(frozen=True)
class Figures:
    """What is known of one side on one row."""

    task: Task
    runs: list[Result]
    count: Result | None


@dataclass
class Bench:
    """Runs the rows as the command line asked, and stores each result."""

    model: str
    seq2seq_model: str
    data: str | None
    dtype: str
    size: float
    settings: dict[str, dict[str, Any]]
    alone: bool
    baseline: str
    steps: Collection[str]
    out: Path
    store: Store
    workers: Workers
    failures: list[str] = field(default_factory=list)

    def figures(self, name: str, runs: int) -> list[Figures]:
        """The peer's and then upweight's, after running whatever is asked for and not stored."""
        row = ROWS[name]
        peer = BASELINE if self.baseline else None if self.alone else row.peer
        tasks = [self.task(name, side) for side in (peer, OURS) if side]
        counted = [replace(task, mode="count") for task in tasks]
        if "count" in self.steps and peer and not (row.cold or row.warmup):
            for task in counted:
                self._ensure(name, task, 1)
        if "time" in self.steps:
            for run in range(1 if row.vocabulary else runs):  # Only memory is read from those.
                if not all(self._ensure(name, task, run + 1) for task in tasks):
                    break
        return [
            Figures(task, self.store.results(task), next(iter(self.store.results(count)), None))
            for task, count in zip(tasks, counted, strict=True)
        ]

    def task(self, name: str, side: str) -> Task:
        row = ROWS[name]
        if side in (OURS, BASELINE, "plain"):
            settings = self.settings.get(side, {})
        elif name in self.settings:
            settings = self.settings[name]
        elif row.settings_of:
            settings = self.task(row.settings_of, side).settings
        else:
            settings = self._search(name, side)
        return self._task(name, side, settings)

    def _task(self, name: str, side: str, settings: dict[str, Any]) -> Task:
        row = ROWS[name]
        model = inputs.local(self.seq2seq_model if row.model == "seq2seq" else self.model)
        batch = row.batch if row.cold else max(1, round(row.batch * self.size))
        if row.model in SHAPES:
            pairs = inputs.full_pairs(model, batch * row.batches, row.lengths)
            model = inputs.shaped(model, SHAPES[row.model], self.out / "models")
        else:
            pairs = inputs.choose_pairs(model, self.data, batch * row.batches, row.longest_prompt)
            pairs = inputs.as_turns(model, inputs.opened(model, pairs, row.lengths), row.lengths)
        if row.model == "shallow":
            model = inputs.shallow(model, row.vocabulary, self.out / "models")
        work = row.updates, row.samples, row.lora, row.nf4, row.lengths, row.warmup
        task = Task(side, row.method, model, row.dtype or self.dtype, pairs, batch, *work, settings)
        return replace(task, checkout=self.baseline) if side == BASELINE else task

    def _search(self, name: str, side: str) -> dict[str, Any]:
        """The peer's fastest settings, on the row's own text."""
        row, task = ROWS[name], self._task(name, side, {})
        if not (rounds := candidates(row, task.batch * task.samples)):
            return {}
        model = task.model  # On a GPU memory limits the settings, so the whole model must run.
        if row.model not in SHAPES:
            model = inputs.shallow(model, None, self.out / "models")

        def seconds(settings: dict[str, Any], limit: float) -> float:
            trial = replace(task, model=model, settings=settings, mode="search")
            if "search" in self.steps:
                self._ensure(name, trial, 1, limit)
            timed = [result.seconds for result in self.store.results(trial) if not result.error]
            return min(timed, default=math.inf)

        best = first_settings(row)
        least = seconds(best, 0)
        for changes in rounds if least < math.inf else []:
            for settings in [best | change for change in changes]:
                if (taken := seconds(settings, least)) < least:
                    best, least = settings, taken
        return best

    def _ensure(self, name: str, task: Task, runs: int, limit: float = 0) -> bool:
        """Make one more run, unless `runs` are stored. False if it fails."""
        if len(self.store.results(task)) >= runs:
            return True
        result = self.workers.run(task, limit, cold=ROWS[name].cold)
        figure = f"{result.flops / 1e9:.1f} GFLOP" if result.flops else f"{result.seconds:.2f} s"
        label = f"{name}, {task.side}, {task.mode} {task.settings or ''}".strip()
        print(f"{label}: {result.error or figure}", file=sys.stderr, flush=True)
        if result.error not in ("", "slower"):
            self.failures.append(f"{label} failed: {result.error.strip().splitlines()[-1]}")
            return False
        self.store.add(name, task, result)
        return True
