"""The prompts of each task, and the logs that the offline methods learn from."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import upweight
from study.design import Budget, Task
from upweight.commands.prepare import prepare
from upweight.runtime.files import json_line, write_text

Row = dict[str, Any]

_OPENING_WORDS = 4
_SENTENCE_WORDS = range(4, 11)
_TURN_WORDS = range(3, 9)
_SYSTEM = {"role": "system", "content": "Reply briefly."}


def write_prompts(task: Task, source: Path, folder: Path) -> None:
    """All that the download has, each once."""
    if not (folder / "all.jsonl").exists():
        rows = _READERS[task.name](source, folder / "prepared")
        write(folder / "all.jsonl", {str(row["prompt"]).lower(): row for row in rows}.values())


def write_inputs(task: Task, budget: Budget, seed: int, folder: Path) -> None:
    """In a folder of the seed's own: test, prompts, logs and liked. No prompt is on both sides."""
    own, rows = folder / str(seed), read(folder / "all.jsonl")
    if (own / "liked.jsonl").exists():
        return
    if len(rows) < (needed := budget.test_prompts + task.train_prompts(budget)):
        raise upweight.UserError(f"The {task.name} task needs {needed} prompts, not {len(rows)}.")
    rows = random.Random(seed).sample(rows, needed)
    write(own / "test.jsonl", rows[: budget.test_prompts])
    write(own / "prompts.jsonl", rows[budget.test_prompts :])

    answers, scored = own / "prompts.jsonl", own / "scored.jsonl"
    if task.own_answers and not (answers := own / "answers.jsonl").exists():
        sampling = {"samples": task.own_answers, "seed": 100 + seed}
        upweight.generate(data=own / "prompts.jsonl", out=answers, **sampling, **task.settings)
    if not scored.exists():
        upweight.score(answers, reward=task.reward, out=scored)
    logs = [{k: v for k, v in row.items() if k != "reward_components"} for row in read(scored)]
    if not task.own_answers:
        logs = [row | {"reward": round(row["reward"])} for row in logs]
    mean = fmean(row["reward"] for row in logs)
    write(own / "logs.jsonl", logs)
    write(own / "liked.jsonl", (row | {"reward": 1} for row in logs if row["reward"] > mean))


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(map(json_line, rows)))


def _prepared(task: str, source: Path, folder: Path) -> list[Row]:
    if not folder.exists():
        prepare(task, str(source), str(folder))
    return [row for split in ("train", "val", "test") for row in read(folder / f"{split}.jsonl")]


def _openings(source: Path, folder: Path) -> Iterator[Row]:
    for row in _prepared("sentiment", source, folder):
        if len(words := row["prompt"].split()[:_OPENING_WORDS]) == _OPENING_WORDS:
            yield {"prompt": " ".join(words)}


def _short_sentences(source: Path, folder: Path) -> Iterator[Row]:
    for row in _prepared("iwslt", source, folder):
        if len(row["prompt"].split()) in _SENTENCE_WORDS:
            yield {"prompt": row["prompt"], "german": row["completion"]}


def _short_exchanges(source: Path, _: Path) -> Iterator[Row]:
    for dialogue in source.read_text(encoding="utf-8").splitlines():
        # DailyDialog sets its punctuation apart, which no one would type.
        typed = re.sub(r" (?=[.,!?])", "", dialogue.replace(" \u2019 ", "'"))
        for said, reply in pairwise(turn.strip() for turn in typed.split("__eou__")):
            if all(len(turn.split()) in _TURN_WORDS for turn in (said, reply)):
                yield {"prompt": [_SYSTEM, {"role": "user", "content": said}], "completion": reply}


_READERS = {"sentiment": _openings, "translation": _short_sentences, "chat": _short_exchanges}
