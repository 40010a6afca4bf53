"""Time upweight beside its peers: in turn, each run in a process of its own, on the same tokens."""

import json
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
import flops
import table
import torch
from bench import Bench
from meter import ON_GPU
from rows import OURS, ROWS, SHAPES
from runner import PACKAGES, Store, Workers

from upweight import UserError
from upweight.engine.hardware import Hardware
from upweight.settings.model import ModelSettings

Step = Literal["search", "count", "time", "none"]
Several = cyclopts.Parameter(consume_multiple=True, negative=())


def main(
    *rows: str,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seq2seq_model: str = "google/flan-t5-small",
    data: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    size: float = 1.0,
    runs: int = 3,
    steps: Annotated[Sequence[Step], Several] = ("search", "count", "time"),
    settings: str = "{}",
    alone: bool = False,
    baseline: Path | None = None,
    redo: Annotated[Sequence[str], Several] = (),
    profile: Literal["operators", "shapes"] | None = None,
    out: Path = Path("runs/bench"),
) -> None:
    """Run what is not yet stored in --out, and print the tables.

    Args:
        rows: Any of sft, a_lol, dpo, grpo, grpo_short, opening, turns, ppo, sample, t5, full, nf4,
            fp32, startup, vocabulary and tokens; and gpu, or a part of it such as gpu_1.5b or
            gpu_8b_grpo. Default: all that can run here.
        model: A causal language model: a hub id or a folder.
        seq2seq_model: The model of the t5 row.
        data: Any file that upweight reads. Default: made-up text.
        dtype: auto is what upweight picks on this machine.
        size: Multiplies the examples in an update, and the prompts in a rollout.
        runs: How often to time each side.
        steps: search finds each peer's fastest settings; count counts FLOPs, and may share the
            machine; time takes the timings; none only prints.
        settings: JSON. Under a row's name, its peer's settings, in place of the search. Under
            upweight, baseline or plain, more keywords for that side.
        alone: Time only upweight's side.
        baseline: Another checkout of upweight, to time in place of the peers.
        redo: Sides whose stored results on these rows are dropped, such as upweight and plain.
        profile: Only profile upweight's side, by operator or also by the shapes of its inputs.
        out: The folder of results.
    """
    names = _named(rows)
    if baseline and not (baseline / "src" / "upweight").is_dir():
        sys.exit(f"{baseline} is no checkout of upweight. `git worktree add` makes one.")
    dtype = str(Hardware.choose(ModelSettings(model=model, dtype=dtype)).dtype).split(".")[1]
    if dtype == "float32" and not rows:
        names.remove("fp32")
    out.mkdir(parents=True, exist_ok=True)
    store = Store(out / "results.jsonl", _machine())
    store.forget(names, redo)
    with closing(Workers(out.resolve() / "workers.log")) as workers:
        given = model, seq2seq_model, data, dtype, size, json.loads(settings)
        checkout = str(baseline.resolve()) if baseline else ""
        bench = Bench(*given, alone, checkout, steps, out, store, workers)
        if profile:
            for name in names:
                result = workers.run(replace(bench.task(name, OURS), mode=profile))
                print(result.error or f"{name}: {result.seconds:.2f} s, profiled\n{result.note}")
            return
        if "time" in steps:
            for precision in {ROWS[name].dtype or dtype for name in names}:
                store.add_rate(precision, flops.matmul_rate(precision))
        figures = {name: bench.figures(name, runs) for name in names}
    print(table.report(figures, store.rate))
    print(f"\n{model} in {dtype}, on {Path(data).name if data else 'made-up text'}. {_machine()}.")
    if rate := store.rate(dtype):
        print(f"Matrix products reach {rate / 1e9:,.0f} GFLOP/s.")
    differences = filter(None, (table.disagreement(*row) for row in figures.items()))
    sys.exit("\n".join([*bench.failures, *differences]) or None)


def _named(rows: Sequence[str]) -> list[str]:
    def matching(word: str) -> list[str]:
        if word in ROWS:
            return [word]
        if found := [name for name in ROWS if name.startswith(f"{word}_")]:
            return found
        sys.exit(f"Unknown row {word!r}. Choose from {', '.join(ROWS)}.")

    here = [name for name, row in ROWS.items() if ON_GPU or row.model not in SHAPES]
    names = [name for word in rows for name in matching(word)] or here
    if PACKAGES["unsloth"].exists():
        return names
    if any(ROWS[name].peer == "unsloth" for name in names):
        print(
            f"Unsloth is not in {PACKAGES['unsloth']}, so its rows are left out.", file=sys.stderr
        )
    return [name for name in names if ROWS[name].peer != "unsloth"]


def _machine() -> str:
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    parts = [
        *([torch.cuda.get_device_name()] if ON_GPU else []),
        named[1] if named else platform.machine(),
        f"{torch.get_num_threads()} threads",
        *(f"{package} {version(package)}" for package in ("torch", "transformers", "peft")),
    ]
    return ", ".join(parts)


if __name__ == "__main__":
    try:
        cyclopts.run(main)
    except UserError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command continues, without --redo.")
