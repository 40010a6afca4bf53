"""Run the study, or go on with one that was interrupted, and write its tables and plot."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from study import design
from study.report import write_report
from study.stages import Study, start_worker
from upweight import UserError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m study", description=__doc__)
    parser.add_argument("sst2", type=Path, help="The folder of SST-2's stsa.binary.* files.")
    parser.add_argument("iwslt", type=Path, help="The folder of IWSLT 2017's en-de files.")
    parser.add_argument("dailydialog", type=Path, help="DailyDialog's dialogues_text.txt.")
    parser.add_argument("--seeds", type=int, nargs="+", default=design.SEEDS)
    parser.add_argument("--only", nargs="+", default=(), help="Entries to run, such as a_topr kto.")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    given = parser.parse_args()

    sources = {"sentiment": given.sst2, "translation": given.iwslt, "chat": given.dailydialog}
    root = given.out.absolute()
    study = Study(root, sources, design.Budget(), design.TASKS, given.seeds, given.only)
    workers = ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn"), start_worker)
    try:
        curves = study.run(workers)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        workers.shutdown(cancel_futures=True)
    write_report(curves, study.root)


if __name__ == "__main__":
    main()
