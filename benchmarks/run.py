"""Time upweight beside a baseline: in turn, each run in a new process, on the same tokens."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

import cyclopts
from work import Result, make_pairs

BASELINES = {"a_lol": "published.py", "dpo": "peer_trl.py", "grpo": "peer_trl.py"}


def main(*works: str, data: str | None = None, runs: int = 3, trl_micro_batch: int = 1) -> None:
    """Print a table of medians, with the range of the times.

    Args:
        works: a_lol, dpo or grpo. Default: all.
        data: A file with two answers to each prompt. Default: made-up text.
        runs: How often to run each side.
        trl_micro_batch: Pairs or answers in each of TRL's forward passes.
    """
    if unknown := set(works) - set(BASELINES):
        sys.exit(f"Unknown work {unknown.pop()!r}. Choose from {', '.join(BASELINES)}.")
    print("| Work | Baseline | upweight | Times faster | Baseline's memory | upweight's |")
    print("|---|---|---|---|---|---|")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as pairs:
        json.dump([asdict(pair) for pair in make_pairs(data)], pairs)
        pairs.flush()
        for work in works or BASELINES:
            options = [] if work == "a_lol" else [str(trl_micro_batch)]
            theirs, ours = [], []
            for _ in range(runs):
                theirs.append(_run(BASELINES[work], work, pairs.name, *options))
                ours.append(_run("ours.py", work, pairs.name))
            if work != "grpo":  # There each side draws its own samples.
                _require_same_loss(theirs[0], ours[0])
            print(_row(work, theirs, ours), flush=True)


def _run(script: str, work: str, pairs: str, *options: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        command = [sys.executable, Path(__file__).with_name(script), work, pairs, result, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{script} failed on {work}:\n{done.stderr}")
        return Result(**json.loads(result.read_text()))


def _require_same_loss(theirs: Result, ours: Result) -> None:
    """Within what bf16 allows."""
    if not math.isclose(theirs.first_loss, ours.first_loss, rel_tol=0.02):
        sys.exit(f"The first losses differ: {theirs.first_loss} and {ours.first_loss}.")


def _row(work: str, theirs: list[Result], ours: list[Result]) -> str:
    times = [[run.seconds for run in side] for side in (theirs, ours)]
    cells = [
        work,
        *(f"{median(side):.1f} s ({min(side):.1f} to {max(side):.1f})" for side in times),
        f"{median(times[0]) / median(times[1]):.1f}",
        *(f"{median(run.peak_gigabytes for run in side):.1f} GB" for side in (theirs, ours)),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    cyclopts.run(main)
