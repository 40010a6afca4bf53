"""What each pipeline is judged by: measures that it was not trained on, paired by prompt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from study.pipelines.shapes import right_share
from upweight.evaluation.intervals import change_interval, paired_changes
from upweight.evaluation.records import Output, Statistic, prompt_means
from upweight.evaluation.results import Results
from upweight.evaluation.words import extractiveness


class Comparison(NamedTuple):
    measure: str
    read: Statistic
    stages: Sequence[str]
    baselines: Sequence[str]


def _component(name: str) -> Statistic:
    return lambda output: output.components[name]


def _coverage(output: Output) -> float:
    return extractiveness(output.completion, output.knowledge or "")[0]


def _right_sentences(output: Output) -> float:
    return right_share(output.completion, output.gold[0])


_OFFLINE = ("rl", "a_lol_seq", "wbc", "r_lol"), ("sft", "more_sft")
_SFTS = ("sft", "more_sft", "all_solutions")
_STOPS = Comparison(
    "Stops", lambda one: float(bool(one.stopped)), ("ppo-1", "corrected-1"), ("sft",)
)
_ACCURACY = Comparison("Accuracy", _component("choice"), ("answers",), ("sft_answers",))

COMPARISONS = {
    "squad": [
        Comparison(
            f"F1, {how}", _component("token_f1"), [f"ppo_{how}"], [f"sft_{how}", f"more_sft_{how}"]
        )
        for how in ("greedy", "sampled")
    ],
    "wow": [Comparison("Coverage", _coverage, *_OFFLINE)],
    "sentiment": [Comparison("Positive", _component("sentiment"), *_OFFLINE)],
    "shapes": [
        Comparison("Right sentences", _right_sentences, ("corrected-1",), _SFTS),
        Comparison("Right sentences", _right_sentences, ("ppo-1",), ("sft", "whole_answers")),
        _STOPS,
        _ACCURACY,
    ],
    "scienceqa": [
        Comparison("Similarity", _component("text_sim"), ("ppo-1", "corrected-1"), ("sft",)),
        _STOPS,
        _ACCURACY,
    ],
}


def _as_asked(output: Output) -> Output:
    """Without any rationale in its prompt, so that two models' answers to a problem pair up."""
    return replace(output, prompt=str(output.prompt).partition("Solution:")[0])


def table(folder: Path, comparisons: Sequence[Comparison]) -> str:
    lines = ["| Measure | Stage | Baseline | Gain |", "|---|---|---|---|"]
    for measure, read, stages, baselines in comparisons:
        values = {
            name: prompt_means(map(_as_asked, Results.load(folder / name).after), read)
            for name in (*stages, *baselines)
        }
        for new, old in product(stages, baselines):
            gain = change_interval(paired_changes(values[old], values[new]))
            assert gain
            cells = [f"{name} {fmean(values[name].values()):.3f}" for name in (new, old)]
            cells.append(f"{gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})")
            lines.append(f"| {measure} | {' | '.join(cells)} |")
    return "\n".join(lines)
