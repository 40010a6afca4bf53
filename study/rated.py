"""`python -m study.rated`: how often the model that `train` delivers from ratings is right.

Every run is the bare command, or that with a --method. The same command continues after an
interruption.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import upweight
from study.rated_tasks import TASKS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ("auto", "sft", "a_topr")


def trial(task: str, method: str, seed: int, folder: Path) -> dict[str, Any]:
    rows, test = TASKS[task].chats(seed)
    folder.mkdir(parents=True, exist_ok=True)
    logs, answers = folder / "logs.jsonl", folder / "answers.jsonl"
    logs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = upweight.train(
        model=MODEL, data=logs, method=method, seed=seed, out=folder / "run", resume=True
    )
    if not answers.exists():
        upweight.generate(model=run, data=[{"prompt": one.prompt} for one in test], out=answers)
    written = [json.loads(line)["completion"] for line in answers.read_text().splitlines()]
    right = fmean(text.strip() == chat.right for text, chat in zip(written, test, strict=True))
    facts = {key: run.summary[key] for key in ("method", "steps", "best_step", "predicted_rating")}
    return {"task": task, "seed": seed, "right": right, **facts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/rated"))
    given = parser.parse_args()
    for seed, task, method in product(given.seeds, given.tasks, given.methods):
        folder = given.out / f"{task.replace(' ', '-')}-{method}-{seed}"
        print(json.dumps(trial(task, method, seed, folder)), flush=True)


if __name__ == "__main__":
    main()
