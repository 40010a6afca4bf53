"""Whether ARES's judge tells good sentences from bad. No trained model has a part in this."""

import random
from pathlib import Path
from statistics import fmean

from scipy.stats import mannwhitneyu

import upweight
from study.rows import read
from upweight.planning.recipes import load_recipe


def separation(folder: Path) -> str:
    """The sentences of each test problem's solution, against others from another problem's."""
    problems = read(folder / "problems" / "test.jsonl")
    solutions = [row["completion"].removeprefix("Solution:").strip() for row in problems]
    solutions = [text for text in solutions if text]
    others = random.Random(0).sample(solutions, len(solutions))
    rows = [
        {"prompt": "Why?", "completion": sentence, "gold": own, "is_right": sentence in own}
        for own, other in zip(solutions, others, strict=True)
        for sentence in dict.fromkeys(upweight.split_sentences(f"{own}\n{other}"))
    ]
    if not (out := folder / "judged.jsonl").exists():
        upweight.score(rows, reward=load_recipe("ares-small")["stages"][1]["reward"][0], out=out)
    right, wrong = ([r["reward"] for r in read(out) if r["is_right"] is it] for it in (True, False))
    auc = mannwhitneyu(right, wrong).statistic / len(right) / len(wrong)
    return f"Judged: right sentences {fmean(right):.2f}, wrong {fmean(wrong):.2f}, AUC {auc:.3f}."
