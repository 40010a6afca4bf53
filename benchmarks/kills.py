"""Kill runs at random moments, resume them, and compare them with runs that were left alone.

    python benchmarks/kills.py [METHOD...]

Every other kill waits until a checkpoint is half written.
"""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import upweight

MODEL = "distilbert/distilgpt2"
KILLS, STEPS = 20, 30
SHARED = {"steps": STEPS, "batch_size": 4, "lr": 2e-4, "save_every": 2, "max_completion_tokens": 8}
METHODS: dict[str, dict[str, Any]] = {
    "a_lol": {"value_epochs": 1},
    "dpo": {},
    "ppo": {"reward": "length", "rollout_size": 8, "rollout_epochs": 2, "adaptive_kl": 1.0},
}
_WORDS = ("river", "stone", "light", "paper", "the", "and", "under", "green")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["upweight.commands.trainer", "peft.tuners.lora.bnb"])


def write_logs(path: Path) -> None:
    draw = random.Random(0)

    def text() -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(3, 7)))

    prompts = [text() for _ in range(40)]
    rows = [{"prompt": p, "completion": text(), "reward": draw.random()} for p in prompts * 3]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(out: Path, method: str) -> None:
    data = out.parent / "logs.jsonl"
    upweight.train(
        model=MODEL, data=data, out=out, method=method, resume=True, **SHARED | METHODS[method]
    )


def run_until(is_due: Callable[[], bool], out: Path, method: str) -> bool:
    """Whether the run was killed before it ended."""
    process = _forks.Process(target=train, args=(out, method))
    process.start()
    while process.is_alive() and not is_due():
        time.sleep(0.002)
    process.kill()
    process.join()
    if process.exitcode > 0:
        sys.exit(f"{method} failed.")
    return process.exitcode < 0


def moment(out: Path, step: int, delay: float, mid_save: bool) -> Callable[[], bool]:
    """So long after a run has reached `step`, or after its start if it had before."""
    reached: list[float] = []

    def is_due() -> bool:
        if not reached and updates_made(out) >= step:
            reached.append(time.monotonic())
        is_late = bool(reached) and time.monotonic() > reached[0] + delay
        return is_late and (not mid_save or bool(half_written(out) - stale))

    stale = half_written(out)
    return is_due


def half_written(out: Path) -> set[Path]:
    return set(out.glob("checkpoints/.*.partial"))


def updates_made(out: Path) -> int:
    metrics = out / "metrics.jsonl"
    return metrics.read_bytes().count(b'"loss":') if metrics.exists() else 0


def outcome(out: Path) -> tuple[object, ...]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    weights = {file.name: file.read_bytes() for file in out.glob("model/*.safetensors")}
    return weights, [row | {"seconds": 0} for row in rows]


def survives(folder: Path, method: str) -> bool:
    whole, killed, draw = folder / f"{method}-whole", folder / method, random.Random(method)
    run_until(lambda: False, whole, method)
    kills = torn = 0
    for number, step in enumerate(sorted(draw.randrange(STEPS - 6) for _ in range(KILLS))):
        stale, is_due = half_written(killed), moment(killed, step, draw.random(), number % 2 == 1)
        kills += run_until(is_due, killed, method)
        torn += bool(half_written(killed) - stale)
    run_until(lambda: False, killed, method)
    is_same = outcome(killed) == outcome(whole)
    verdict = "the same" if is_same else "DIFFERENT"
    print(
        f"{method}: {kills} kills, {torn} mid-save. Weights and metrics are {verdict}.", flush=True
    )
    return is_same and kills == KILLS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_logs(Path(scratch, "logs.jsonl"))
        passed = [survives(Path(scratch), method) for method in sys.argv[1:] or METHODS]
    sys.exit(not all(passed))
