"""Run one pipeline beside its baselines, or go on with an interrupted one, and print its table."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from study.pipelines import judges
from study.pipelines.comparisons import COMPARISONS, table
from study.pipelines.running import run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study.pipelines", description=__doc__)
    parser.add_argument("name", choices=COMPARISONS)
    parser.add_argument("source", type=Path, nargs="?", help="The data set. shapes needs none.")
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2))
    parser.add_argument("--out", type=Path, default=Path("runs/pipelines"))
    given = parser.parse_args()
    if (given.source is None) != (given.name == "shapes"):
        parser.error("Give a source for every pipeline but shapes.")

    # One thread each, so that results do not depend on how many seeds run at once.
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with ProcessPoolExecutor(len(given.seeds), multiprocessing.get_context("spawn")) as workers:
        one = partial(run, given.name, given.source, given.out.absolute())
        folders = list(workers.map(one, given.seeds))
    for folder in folders:
        print(f"\n{folder}\n\n{table(folder, COMPARISONS[given.name])}")
        if (folder / "problems").exists():
            print(f"\n{judges.separation(folder)}")


if __name__ == "__main__":
    main()
