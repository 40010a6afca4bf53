"""One training run, and its measurement. Whatever has finished is never done again."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import pstdev

import upweight
from study.design import KL_PRICE, Budget, Entry, Variant
from study.inputs import logs_of, read
from upweight.evaluation.records import prompt_means, prompt_scores
from upweight.evaluation.results import Results
from upweight.runtime.files import json_line, write_text


@dataclass(frozen=True)
class Measurement:
    gains: list[float]
    """Over the starting model, for each prompt in the file's order."""
    kls: list[float]
    reward: float
    untrained_gain: float
    distinct_2: float
    distinct_2_before: float
    reward_calls: int
    seconds: float


@dataclass(frozen=True)
class Trial:
    root: Path
    budget: Budget
    variant: Variant
    entry: Entry
    lr: float | None
    seed: int

    def __str__(self) -> str:
        return f"{self.variant.name}: {self.entry.name}, lr {self.lr}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        name = f"{self.entry.name.replace(',', '')}-{self.lr}-{self.seed}"
        return self.root / "trials" / f"{self.variant.name}/{name}".replace(" ", "-")

    @property
    def data(self) -> Path:
        return self.root / "data" / self.variant.task.name

    def run(self, split: str) -> None:
        if not (self.folder / "cost.json").exists():
            self._train()
        if not (self.folder / split).exists():
            self._evaluate(split)

    def measurement(self, split: str) -> Measurement:
        results = Results.load(self.folder / split)
        before, after = prompt_scores(results.before), prompt_scores(results.after)
        old, new = results.summary.before, results.summary.after
        return Measurement(
            gains=[after[prompt] - before[prompt] for prompt in before],
            kls=list(prompt_means(results.after, lambda output: output.kl).values()),
            reward=new["reward"],
            untrained_gain=new["reward/untrained"] - old["reward/untrained"],
            distinct_2=new.get("distinct_2", 0.0),
            distinct_2_before=old.get("distinct_2", 0.0),
            **json.loads((self.folder / "cost.json").read_bytes()),
        )

    def merit(self) -> float:
        """On validation prompts: the gain, in the logged rewards' spread, less the price of KL."""
        found = self.measurement("val")
        spread = pstdev(row["reward"] for row in read(logs_of(self.data, self.seed)))
        return (sum(found.gains) / spread - KL_PRICE * sum(found.kls)) / len(found.gains)

    def _train(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # A resumed run's time would be a part.
        task, reads, budget = self.variant.task, self.entry.reads, self.budget
        logs = logs_of(self.data, self.seed, self.variant.noisy, reads)
        began = time.process_time()
        run = upweight.train(
            data=self.data / "train.jsonl" if reads == "prompts" else logs,
            reward=None if self.variant.noisy else task.reward,  # It would give the truth away.
            val="none",
            test="none",
            eval_temperature=1.0,  # A-LoL's baseline is fitted on answers like the logged ones.
            steps=budget.updates,
            lr=self.lr,
            seed=self.seed,
            out=self.folder / "run",
            **task.settings,
            **self.entry.settings,
        )
        logged = 0 if reads == "prompts" else budget.train_prompts * budget.logged_per_prompt
        cost = {
            "reward_calls": logged + run.summary["reward_calls"],
            "seconds": time.process_time() - began,
        }
        shutil.rmtree(run.path / "checkpoints")
        write_text(self.folder / "cost.json", json_line(cost))

    def _evaluate(self, split: str) -> None:
        task = self.variant.task
        upweight.evaluate(
            model=self.folder / "run",
            data=self.data / f"{split}.jsonl",
            reward=[task.reward, {**task.untrained, "name": "untrained", "train": False}],
            temperature=1.0,
            seed=self.seed,
            cache_dir=self.data / "cache",  # for the starting model's answers
            out=self.folder / split,
        )
