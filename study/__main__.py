"""Run the study, or go on with one that was interrupted, and write its tables."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

from study import empty_ratings
from study.report import report
from study.rows import read
from study.tasks import TASKS, Downloads
from study.trials import DEFAULT, METHODS, Trials
from upweight.evaluation.results import Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study", description=__doc__)
    parser.add_argument("sst2", type=Path, help="SST-2's stsa.binary.train.")
    parser.add_argument("dailydialog", type=Path, help="DailyDialog's dialogues_text.txt.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3))
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    given = parser.parse_args()

    setup = MODEL, given.out.absolute(), Downloads(given.sst2, given.dailydialog)
    every = [Trials(*setup, task, seed) for seed in given.seeds for task in given.tasks]
    # One thread each, so that results do not depend on how many workers there are.
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn")) as workers:
        done = list(zip(every, workers.map(Trials.outcomes, every), strict=True))
    outcomes = {
        task: {name: [own[name] for one, own in done if one.task == task] for name in METHODS}
        for task in given.tasks
    }
    text, logs = report(outcomes), [read(one.folder / "logs.jsonl") for one in every]
    answers = [Results.load(one.folder / DEFAULT).after for one in every]
    for rater in (empty_ratings.shuffled, empty_ratings.by_length):
        claims = sum(map(empty_ratings.claims, logs, repeat(rater), answers))
        text += f"\nRated {rater.__name__}: {claims} of {len(logs) * empty_ratings.REPEATS} claim."
    (given.out / "study.md").write_text(f"{text}\n")
    print(text)


if __name__ == "__main__":
    main()
