"""Screen every entry on validation prompts, then put the finalists to the test prompts."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from study import design
from study.design import Budget, Entry, Variant
from study.inputs import write_logs, write_prompts
from study.trials import Trial


@dataclass(frozen=True)
class Outcome:
    """Each is by variant, and then by entry."""

    screened: dict[str, dict[str, list[Trial]]]
    """At each learning rate, the chosen one first."""
    final: dict[str, dict[str, list[Trial]]]
    """For each seed."""
    finalists: list[str]


@dataclass(frozen=True)
class Study:
    root: Path
    sources: Mapping[str, Path]
    """The download of each task."""
    budget: Budget
    variants: Sequence[Variant]
    entries: Sequence[Entry]
    seeds: Sequence[int] = design.SEEDS

    def run(self, workers: Executor) -> Outcome:
        self._write_inputs(workers)
        screened = self._screen(workers)
        finalists = self._finalists(screened)
        tested = {*finalists, *design.IN_TARGETS}
        final = {
            variant: {
                name: [replace(chosen, seed=seed) for seed in self.seeds]
                for name, (chosen, *_) in by_entry.items()
                if name in tested
            }
            for variant, by_entry in screened.items()
        }
        _measure(workers, final, "test")
        return Outcome(screened, final, finalists)

    def _write_inputs(self, workers: Executor) -> None:
        jobs = {}
        for task in {variant.task.name: variant.task for variant in self.variants}.values():
            folder = self.root / "data" / task.name
            write_prompts(task, self.sources[task.name], self.budget, folder)
            for seed in self.seeds:
                write = partial(write_logs, task, self.budget, seed, folder)
                jobs[f"{task.name}: logs, seed {seed}"] = write
        _complete(workers, jobs)

    def _screen(self, workers: Executor) -> dict[str, dict[str, list[Trial]]]:
        clean = {
            variant.name: {entry.name: self._candidates(variant, entry) for entry in self.entries}
            for variant in self.variants
            if not variant.noisy
        }
        _measure(workers, clean, "val")
        for by_entry in clean.values():
            for trials in by_entry.values():
                trials.sort(key=Trial.merit, reverse=True)
        # Noise comes unannounced, so each entry meets it with the settings that it had.
        noisy = {
            variant.name: {
                name: [replace(chosen, variant=variant)]
                for name, (chosen, *_) in clean[variant.task.name].items()
                if chosen.entry.reads != "prompts"
            }
            for variant in self.variants
            if variant.noisy
        }
        _measure(workers, noisy, "val")
        return clean | noisy

    def _candidates(self, variant: Variant, entry: Entry) -> list[Trial]:
        rates = design.LEARNING_RATES if entry.tuned else [None]
        return [Trial(self.root, self.budget, variant, entry, lr, self.seeds[0]) for lr in rates]

    def _finalists(self, screened: Mapping[str, Mapping[str, Sequence[Trial]]]) -> list[str]:
        clean = [screened[variant.name] for variant in self.variants if not variant.noisy]
        merits = {e.name: fmean(each[e.name][0].merit() for each in clean) for e in self.entries}
        return sorted(merits, key=merits.__getitem__, reverse=True)[: design.FINALISTS]


def start_worker() -> None:
    """One thread each, so that a run's time does not depend on how many there are."""
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    logging.getLogger("upweight").addHandler(logging.NullHandler())
    # Imported now, or the first run would be charged for it.
    import upweight.commands.fit  # noqa: F401


def _measure(
    workers: Executor, trials: Mapping[str, Mapping[str, Iterable[Trial]]], split: str
) -> None:
    flat = (trial for by_entry in trials.values() for some in by_entry.values() for trial in some)
    _complete(workers, {f"{trial} ({split})": partial(trial.run, split) for trial in flat})


def _complete(workers: Executor, jobs: Mapping[str, Callable[[], None]]) -> None:
    names = {workers.submit(job): name for name, job in jobs.items()}
    for number, future in enumerate(as_completed(names), start=1):
        future.result()
        print(f"[{number}/{len(names)}] {names[future]}", flush=True)
