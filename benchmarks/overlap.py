"""What --max-staleness 1 gains with a slow reward, in updates a minute.

    python benchmarks/overlap.py [--generator vllm:URL] [--model MODEL] [--steps N]

A first run, whose reward takes no time, measures an update with its sampling. The reward then
sleeps that long, as a call to a judge would, once without overlap and once with it.
"""

import argparse
import logging
import random
import tempfile
import time
from itertools import product
from pathlib import Path

import upweight

WARM_UP = 2
_WORDS = ("river", "stone", "light", "paper", "winter", "market", "garden", "engine")


def seconds_per_update(
    options: argparse.Namespace, out: Path, pause: float, staleness: int
) -> float:
    """In the steady state: without the first updates, or the last, which samples nothing ahead."""
    draws, ends = random.Random(0), []

    def judge(completions: list[str]) -> list[float]:
        time.sleep(pause)
        return [draws.random() for _ in completions]

    upweight.train(
        method="grpo",
        model=options.model,
        generator=options.generator,
        data=[{"prompt": f"The {one} and the {other}"} for one, other in product(_WORDS, _WORDS)],
        reward=judge,
        val="none",
        test="none",
        chat=False,
        kl_weight=0,
        batch_size=4,
        samples=8,
        max_completion_tokens=16,
        steps=WARM_UP + options.steps + 1,
        save_every=1000,
        lr=1e-6,  # so that all three runs have answers of about the same length
        max_staleness=staleness,
        callbacks=[lambda row: ends.append(time.perf_counter())],
        out=out,
    )
    return (ends[-2] - ends[WARM_UP - 1]) / options.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--generator", default="local")
    parser.add_argument("--steps", type=int, default=12, help="the updates that are timed")
    options = parser.parse_args()
    logging.getLogger("upweight").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        update = seconds_per_update(options, Path(folder, "instant"), 0, 0)
        print(f"An update with its sampling takes {update:.2f} s, and now so does the reward.")
        in_turn, overlapped = (
            seconds_per_update(options, Path(folder, str(staleness)), update, staleness)
            for staleness in (0, 1)
        )
    print(f"--max-staleness 0: {60 / in_turn:.1f} updates a minute")
    print(f"--max-staleness 1: {60 / overlapped:.1f}, or {in_turn / overlapped:.2f} times as many")


if __name__ == "__main__":
    main()
