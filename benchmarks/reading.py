"""Time and memory of reading and preparing a log, by its number of rows.

    python benchmarks/reading.py [ROWS...]

Preparing is all that `train` does to the data before its first update: checks, splits, the plan,
tokenizing, and ordering the draws. Every row has a prompt of its own, which costs the most memory.
The tokenizer is real. The model is a stand-in that never runs, and its memory is not counted.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_WORDS, ANSWER_WORDS = (15, 45), (15, 45)
ALLOWED_GROWTH = 1.2
"""Of the time per row, from the fewest rows to the most."""
ALLOWED_BYTES = 2e9


def write_inputs(folder: Path, rows: int) -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    pieces = tokenizer.batch_decode([[token] for token in range(8000)])
    words = [piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    draws = random.Random(0)

    def text(length: tuple[int, int]) -> str:
        return "".join(draws.choices(words, k=draws.randint(*length)))

    with (folder / "logs.jsonl").open("w", encoding="utf-8") as file:
        for _ in range(rows):
            row = {"prompt": text(PROMPT_WORDS), "completion": text(ANSWER_WORDS)}
            file.write(json.dumps(row | {"reward": round(draws.random(), 3)}) + "\n")


def prepare(folder: Path) -> dict[str, float]:
    import upweight.commands.trainer  # noqa: F401 (imported before timing)
    from upweight.commands.inputs import rewards_for
    from upweight.models.build import build_policy
    from upweight.models.storage.source import ModelSource
    from upweight.planning.plan import store_plan
    from upweight.planning.request import Request
    from upweight.planning.resolve import resolve
    from upweight.runtime.cache import Cache
    from upweight.sources.source import RunInputs

    places = {"model": folder / "model", "data": folder / "logs.jsonl", "out": folder / "run"}
    request = Request.of({"method": "wbc", "device": "cpu", "chat": False, "epochs": 1, **places})
    settings = request.settings
    source, cache = ModelSource.find(settings), Cache(None)
    build_policy(source, settings, settings, training=settings)
    rewards = rewards_for(settings, [], cache, "cpu")
    metrics, with_model = {}, peak_bytes()

    def timed(stage: str, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        metrics[stage] = time.perf_counter() - started
        return result

    cpu_started = time.process_time()
    plan = timed("read and split", lambda: resolve(request))
    timed("store the plan", lambda: store_plan(plan))
    inputs = RunInputs(plan.settings, source, plan.splits, rewards, cache)
    loader = timed("tokenize", lambda: settings.definition.source.open(inputs))
    timed("draws", lambda: (loader.prepare(0), loader.update(0)))
    return metrics | {
        "seconds": sum(metrics.values()),
        "CPU seconds": time.process_time() - cpu_started,
        "file MB": (folder / "logs.jsonl").stat().st_size / 1e6,
        "peak MB": (peak_bytes() - with_model) / 1e6,
    }


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that no measurement inherits another's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    sizes, results = sorted(parser.parse_args().rows), []
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_inputs, Path(folder), rows)
            results.append(in_new_process(prepare, Path(folder)))
        listed = ", ".join(f"{name} {value:,.1f}" for name, value in results[-1].items())
        print(f"{rows:,} rows: {listed}", flush=True)
    ratio, peak = results[-1]["seconds"] / results[0]["seconds"], results[-1]["peak MB"] * 1e6
    allowed = ALLOWED_GROWTH * sizes[-1] / sizes[0]
    print(f"{ratio:.1f} times as long (at most {allowed:.1f}), {peak / 1e9:.2f} GB (under 2).")
    sys.exit(ratio > allowed or peak >= ALLOWED_BYTES)


if __name__ == "__main__":
    main()
