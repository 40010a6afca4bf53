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
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    given = parser.parse_args()

    budget, sources = design.Budget(), {"sentiment": given.sst2, "translation": given.iwslt}
    study = Study(given.out.absolute(), sources, budget, design.VARIANTS, design.entries(budget))
    workers = ProcessPoolExecutor(given.workers, multiprocessing.get_context("spawn"), start_worker)
    try:
        outcome = study.run(workers)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        workers.shutdown(cancel_futures=True)
    write_report(outcome, study.root)


if __name__ == "__main__":
    main()
