"""One training run, and the measurement of its checkpoints. What has finished is not done again."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import upweight
from study.design import TRAINING, Budget, Entry, Task
from study.inputs import Row, read, write
from study.measuring import tester


@dataclass(frozen=True)
class Trial:
    root: Path
    budget: Budget
    task: Task
    entry: Entry | None
    """None for the starting model."""
    seed: int

    def __str__(self) -> str:
        return f"{self.task.name}/{self.seed}/{self.entry.name if self.entry else 'start'}"

    @property
    def folder(self) -> Path:
        return self.root / str(self)

    @property
    def answers(self) -> list[list[Row]]:
        """To the test prompts, at each checkpoint."""
        return [read(self._answers_at(step)) for step in self.budget.checkpoints]

    def run(self) -> None:
        steps = [step for step in self.budget.checkpoints if not self._answers_at(step).exists()]
        run = self.folder / "run"
        if steps and self.entry and not upweight.Run.at(run).finished:
            self._train(self.entry, run)
        for step in steps:
            model = run / "checkpoints" / f"model-{step}" if self.entry else None
            test = tester(self.task, self.folder.parent / "test.jsonl")
            write(self._answers_at(step), test.answers(model, (self.seed, step)))

    def _answers_at(self, step: int) -> Path:
        return self.folder / f"answers-{step}.jsonl"

    def _train(self, entry: Entry, out: Path) -> None:
        shutil.rmtree(out, ignore_errors=True)
        upweight.train(
            data=self.folder.parent / f"{entry.reads}.jsonl",
            reward=self.task.reward if self.task.own_answers else None,
            eval_temperature=1.0,  # A-LoL's baseline is fitted on answers like the logged ones.
            steps=self.budget.updates,
            save_every=self.budget.checkpoints.step,
            keep_models=True,
            seed=self.seed,
            cache_dir=self.folder.parent / "cache",
            out=out,
            **TRAINING,
            **self.task.settings,
            **entry.settings,
        )
