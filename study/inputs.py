"""The prompts of each task, and the logs that the offline methods learn from."""

import json
import random
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import upweight
from study.design import BEST_SHARE, SHUFFLED_SHARE, Budget, Task
from upweight.commands.prepare import prepare
from upweight.runtime.files import json_line, write_text

Row = dict[str, Any]

_OPENING_WORDS = 4
_SENTENCE_WORDS = range(4, 11)
_SPLITS = ("train", "val", "test")


def write_prompts(task: Task, source: Path, budget: Budget, folder: Path) -> None:
    """train.jsonl, val.jsonl and test.jsonl, of which no two share a prompt."""
    prepared = folder / "prepared"
    if not prepared.exists():
        prepare("sentiment" if task.name == "sentiment" else "iwslt", str(source), str(prepared))
    rows = [row for split in _SPLITS for row in read(prepared / f"{split}.jsonl")]
    chosen = _openings(rows) if task.name == "sentiment" else _short_sentences(rows)
    remaining = iter({row["prompt"]: row for row in chosen}.values())
    sizes = budget.train_prompts, budget.val_prompts, budget.test_prompts
    for split, size in zip(_SPLITS, sizes, strict=True):
        if len(part := list(islice(remaining, size))) < size:
            raise upweight.UserError(f"{source} has too few prompts: the study needs {sum(sizes)}.")
        write(folder / f"{split}.jsonl", part)


def write_logs(task: Task, budget: Budget, seed: int, folder: Path) -> None:
    """The starting model's scored answers, with the forms that are made from them."""
    answers, logs = folder / f"answers-{seed}.jsonl", logs_of(folder, seed)
    if not answers.exists():
        sampling = {"samples": budget.logged_per_prompt, "seed": 100 + seed}
        upweight.generate(data=folder / "train.jsonl", out=answers, **sampling, **task.settings)
    if not logs.exists():
        upweight.score(answers, reward=task.reward, out=logs)
    clean = [{k: v for k, v in row.items() if k != "reward_components"} for row in read(logs)]
    noisy = with_noise(clean, seed)
    write(logs_of(folder, seed, noisy=True), noisy)
    for rows, is_noisy in ((clean, False), (noisy, True)):
        write(logs_of(folder, seed, is_noisy, "best"), best_share(rows))
        write(logs_of(folder, seed, is_noisy, "best-of-each"), best_of_each(rows))


def logs_of(folder: Path, seed: int, noisy: bool = False, kind: str = "logs") -> Path:
    return folder / f"{'noisy-' * noisy}{kind}-{seed}.jsonl"


def with_noise(rows: Sequence[Row], seed: int) -> list[Row]:
    """Some answers trade their scores, as with raters who do not look."""
    draws = random.Random(seed)
    places = draws.sample(range(len(rows)), round(SHUFFLED_SHARE * len(rows)))
    traded = dict(zip(places, draws.sample(places, len(places)), strict=True))
    return [row | {"reward": rows[traded.get(i, i)]["reward"]} for i, row in enumerate(rows)]


def best_share(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["reward"])[: round(BEST_SHARE * len(rows))]


def best_of_each(rows: Sequence[Row]) -> list[Row]:
    return list({row["prompt"]: row for row in sorted(rows, key=lambda r: r["reward"])}.values())


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(map(json_line, rows)))


def _openings(rows: Sequence[Row]) -> list[Row]:
    words = (row["prompt"].split()[:_OPENING_WORDS] for row in rows)
    return [{"prompt": " ".join(some)} for some in words if len(some) == _OPENING_WORDS]


def _short_sentences(rows: Sequence[Row]) -> list[Row]:
    short = (row for row in rows if len(row["prompt"].split()) in _SENTENCE_WORDS)
    return [{"prompt": row["prompt"], "german": row["completion"]} for row in short]
