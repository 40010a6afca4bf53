"""One bare `train`, and the truth about the model that it delivers. Nothing is done twice."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import upweight
from study.rows import read, write
from study.tasks import ANSWER_TOKENS, TASKS, WRONG_RATINGS, Case, Downloads
from upweight.runtime.files import write_text

DEFAULT = "auto"
METHODS = (DEFAULT, "sft", "a_topr", "kto")
DECODINGS = {"greedy": 0.0, "sampled": 1.0}


class Outcome(NamedTuple):
    method: str
    """The one that trained, which for the default is its choice."""
    wrong: dict[str, list[bool]]
    """For each test prompt, by decoding."""
    logged_right: float
    true_rating: float
    """What raters would give the greedy answers on average, their mistakes included."""
    predicted: dict[str, float] | None
    claims_better: bool


@dataclass(frozen=True)
class Trials:
    """All methods on one task and seed, with the same logs and test prompts."""

    model: str
    root: Path
    downloads: Downloads
    task: str
    seed: int

    @property
    def folder(self) -> Path:
        return self.root / f"{self.task.replace(' ', '-')}-{self.seed}"

    def outcomes(self) -> dict[str, Outcome]:
        """By method. For a worker, whose runs should print nothing."""
        logging.getLogger("upweight").addHandler(logging.NullHandler())
        found = {method: self.outcome(method) for method in METHODS}
        print(f"Done: {self.folder.name}", flush=True)
        return found

    def outcome(self, method: str) -> Outcome:
        path = self.folder / f"{method}.json"
        if not path.exists():
            is_default = method != DEFAULT and self.outcome(DEFAULT).method == method
            found = self.outcome(DEFAULT) if is_default else self._run(method)
            write_text(path, json.dumps(found._asdict()))
        return Outcome(**json.loads(path.read_text()))

    def _run(self, method: str) -> Outcome:
        task, logs = TASKS[self.task], self.folder / "logs.jsonl"
        rows, logged, test = task.draw(self.seed, self.downloads, self.model, self.folder)
        write(logs, rows)
        run = upweight.train(
            model=self.model,
            data=logs,
            method=method,
            seed=self.seed,
            out=self.folder / method,
            cache_dir=self.folder / "cache",
            resume=True,
        )
        wrong = {name: self._wrong(run, test, name) for name in DECODINGS}
        liked = WRONG_RATINGS + (1 - 2 * WRONG_RATINGS) * (1 - fmean(wrong["greedy"]))
        return Outcome(
            run.summary["method"],
            wrong,
            fmean(case.is_right(case.logged) for case in logged),
            task.mean_rating(liked),
            run.summary["predicted_rating"],
            "rated higher" in run.summary["verdict"].partition(".")[0],
        )

    def _wrong(self, run: upweight.Run, test: list[Case], decoding: str) -> list[bool]:
        if not (answers := run.path.with_suffix(f".{decoding}.jsonl")).exists():
            upweight.generate(
                model=run,
                data=[case.asked for case in test],
                out=answers,
                temperature=DECODINGS[decoding],
                max_completion_tokens=ANSWER_TOKENS,
                seed=self.seed,
            )
        written = (row["completion"].strip() for row in read(answers))
        return [not case.is_right(text) for case, text in zip(test, written, strict=True)]
